#include "kernels/window.h"

#include <numeric>

#include "runtime/require.h"

namespace popxl {
namespace {

// These keep every coordinate far from overflow.
constexpr int64_t kLargestAttribute = 1 << 20, kLargestSize = int64_t{1} << 40;

int64_t floor_div(int64_t a, int64_t b) { return b == 1 ? a : a / b - (a % b < 0); }

}  // namespace

Image::Image(const Operand& operand) : slot(operand.slot), offset(operand.offset), dtype(operand.dtype) {
  const int rank = operand.rank();
  require_vector_float(operand.dtype);
  require(rank >= 3 && rank <= 5, "expected one to three spatial axes");
  require(operand.elements() > 0 && operand.elements() <= kLargestSize, "an operand is empty or too large");
  count = operand.shape[0];
  image_stride = operand.strides[0];
  channels = operand.shape.back();
  channel_stride = channels == 1 ? 1 : operand.strides.back();
  std::copy_backward(operand.shape.begin() + 1, operand.shape.end() - 1, sizes.end());
  std::copy_backward(operand.strides.begin() + 1, operand.strides.end() - 1, strides.end());
}

Triple spatial_attribute(const KernelSpec& spec, const char* name, const Operand& image, int64_t least) {
  const Dims& values = spec.attribute<Dims>(name);
  require(std::ssize(values) == image.rank() - 2 && values.size() <= 3,
          "an attribute needs an entry per spatial axis");
  for (int64_t value : values)
    require(value >= least && value <= kLargestAttribute, "an attribute is out of range");
  Triple triple;
  triple.fill(std::max<int64_t>(least, 0));
  std::ranges::copy_backward(values, triple.end());
  return triple;
}

Window window_of(const KernelSpec& spec, const Operand& image, const Triple& taps) {
  return {taps, spatial_attribute(spec, "stride", image, 1), spatial_attribute(spec, "dilation", image, 1),
          spatial_attribute(spec, "start", image, -kLargestAttribute)};
}

TapRange taps_of_place(const Window& window, int axis, int64_t place, int64_t size) {
  const int64_t origin = place * window.stride[axis] - window.start[axis], dilation = window.dilation[axis];
  const int64_t first = std::max<int64_t>(-floor_div(origin, dilation), 0);
  const int64_t end = std::min(floor_div(size - 1 - origin, dilation) + 1, window.taps[axis]);
  return first < end ? TapRange{origin + first * dilation, first, end - first} : TapRange{};
}

BackwardSteps backward_steps(const Window& window, int axis) {
  const int64_t common = std::gcd(window.stride[axis], window.dilation[axis]);
  return {window.dilation[axis] / common, window.stride[axis] / common};
}

TapRange taps_of_position(const Window& window, int axis, int64_t position, int64_t places) {
  const int64_t padded = position + window.start[axis], stride = window.stride[axis];
  const int64_t dilation = window.dilation[axis];
  const BackwardSteps steps = backward_steps(window, axis);
  const int64_t last = std::min(window.taps[axis] - 1, floor_div(padded, dilation));
  for (int64_t tap = last; tap >= 0 && tap > last - steps.tap; --tap) {
    if ((padded - tap * dilation) % stride != 0) continue;
    const int64_t place = (padded - tap * dilation) / stride;
    if (place >= places) break;
    return {place, tap, std::min(tap / steps.tap, (places - 1 - place) / steps.place) + 1};
  }
  return {};
}

}  // namespace popxl
