// Checks a convolution or one of its gradients, and picks its implementation.
#include "kernels/conv.h"

#include "kernels/arity.h"
#include "kernels/channelwise.h"
#include "kernels/filter_writer.h"
#include "runtime/cancellation.h"
#include "runtime/require.h"

namespace popxl {
namespace {

// The sides of Winograd's tiles. Only in the small ones does a result depend on no pixel outside its window,
// which keeps flat regions exactly flat for a `relu` or a `max_pool`. Gradients meet no such comparison.
constexpr int kSmallTile = 2, kLargeTile = 4;

// y is the convolution of x, whichever of the three is being computed.
struct Convolution {
  Convolution(const KernelSpec& spec, const Operand& input, const Operand& weight, const Operand& output)
      : x(input),
        w(weight),
        y(output),
        window(window_of(spec, input, w.sizes)),
        groups(spec.attribute<int64_t>("groups")),
        cache(&weight == &spec.reads[1] ? spec.cache_for(1) : nullptr) {
    require(weight.rank() == input.rank() && output.rank() == input.rank(), "operands need one rank");
    require(spec.reads[0].dtype == spec.reads[1].dtype, "the two factors must share a dtype");
    require(x.count == y.count, "the batch sizes must be equal");
    require(groups >= 1 && x.channels % groups == 0 && y.channels % groups == 0,
            "groups must divide the channels");
    require(w.count == y.channels && w.channels == x.channels / groups, "the weight has the wrong shape");
  }

  bool is_depthwise() const { return groups > 1 && groups == x.channels && groups == y.channels; }

  // Checks the input of a depthwise convolution with half partials.
  void require_float16_runs() const {
    require(x.dtype == DType::Float16, "half partials need a float16 image");
    require_adjacent_channels(x);
  }

  Filters filters() const {
    const int64_t outputs = w.count / groups;
    return {w,    groups, w.channels, outputs, outputs * w.image_stride, w.channel_stride, w.image_stride,
            cache};
  }

  // Whether it is a plain product of the pixels and the weight.
  bool is_pointwise() const { return groups == 1 && Patches(x, window, y.sizes).is_matrix(); }

  // The weight of such a one, with a row for each filter.
  Operand weight_matrix() const {
    return {w.slot, w.offset, w.dtype, {w.count, w.channels}, {w.image_stride, w.channel_stride}};
  }

  Image x, w, y;
  Window window;
  int64_t groups;
  WeightCache* cache;
};

Operand transposed(Operand matrix) {
  std::swap(matrix.shape[0], matrix.shape[1]);
  std::swap(matrix.strides[0], matrix.strides[1]);
  return matrix;
}

std::unique_ptr<Kernel> make_matmul(KernelSpec spec, const Operand& a, const Operand& b,
                                    const MapSpec& result) {
  spec.name = "matmul";
  spec.reads = {a, b};
  if (spec.map) {
    spec.map = result;
  } else {
    spec.writes = result.outputs;
  }
  return make_kernel(spec);
}

// The pixels times a matrix. It is null unless they, and those of the result, are evenly spaced.
std::unique_ptr<Kernel> try_matmul(const KernelSpec& spec, const Patches& pixels, const Operand& matrix,
                                   const MapSpec& result) {
  const MapSpec merged = with_merged_pixels(result);
  return pixels.is_matrix() && merged.inputs[0].rank() == 2
             ? make_matmul(spec, pixels.operand(), matrix, merged)
             : nullptr;
}

std::unique_ptr<Kernel> make_product(const Image& image, const Window& window, const Filters& filters,
                                     const MapSpec& result, int largest_tile) {
  if (auto kernel = try_winograd(image, window, filters, result, largest_tile)) return kernel;
  return make_patch_product({image, window, Image(result.inputs[0]).sizes}, filters, result);
}

std::unique_ptr<Kernel> make_conv(const KernelSpec& spec) {
  require(spec.reads.size() >= 2, "it reads two operands");
  const MapSpec result = result_map(spec);
  const Convolution conv(spec, spec.reads[0], spec.reads[1], result.inputs[0]);
  if (const auto half = HalfPartials::of(spec, conv.w.channels * volume(conv.w.sizes))) {
    const Patches patches(conv.x, conv.window, conv.y.sizes);
    if (conv.is_depthwise()) conv.require_float16_runs();
    return conv.is_depthwise() ? make_depthwise_in_half(patches, conv.filters(), result, *half)
                               : make_patch_product(patches, conv.filters(), result, half);
  }
  if (conv.is_depthwise()) return make_depthwise(conv.x, conv.w, conv.window, Direction::Forward, result);
  if (conv.is_pointwise()) {
    if (auto kernel = try_matmul(spec, Patches(conv.x), transposed(conv.weight_matrix()), result))
      return kernel;
  }
  // No two windows on three padded pixels are alike, so there is nothing to keep flat.
  const bool is_tiny = conv.x.sizes == Triple{1, 3, 3} && conv.y.sizes == conv.x.sizes;
  return make_product(conv.x, conv.window, conv.filters(), result, is_tiny ? kLargeTile : kSmallTile);
}

// Positions of x that are a multiple of the stride apart are read by the same taps. So their gradient is a
// convolution of y's, with a stride of 1 and those taps in reverse.
std::unique_ptr<Kernel> make_phase(const Convolution& conv, const Triple& phase, const MapSpec& whole) {
  Filters filters = conv.filters();
  std::swap(filters.inputs, filters.outputs);
  std::swap(filters.input_stride, filters.output_stride);
  Window window{{}, {1, 1, 1}, {}, {}};
  Image& w = filters.storage;
  for (int axis = 0; axis < 3; ++axis) {
    // `shift` strides further on, the position is clear of the edge, so every tap of its phase is in use.
    const int64_t margin = w.sizes[axis] * conv.window.dilation[axis] + std::abs(conv.window.start[axis]);
    const int64_t shift = ceil_div(margin, conv.window.stride[axis]);
    const TapRange range =
        taps_of_position(conv.window, axis, phase[axis] + shift * conv.window.stride[axis], INT64_MAX);
    const BackwardSteps steps = backward_steps(conv.window, axis);
    window.taps[axis] = w.sizes[axis] = range.count;
    window.dilation[axis] = steps.place;
    window.start[axis] = shift - range.position;
    w.offset += range.tap * w.strides[axis] * w.element_size();
    w.strides[axis] *= range.count > 1 ? -steps.tap : 0;
  }
  const MapSpec result = subsampled(whole, phase, conv.window.stride);
  return make_product(conv.y, window, filters, result, kLargeTile);
}

struct Phases final : Kernel {
  void run(Slots slots) const override {
    for (const auto& phase : kernels) {
      phase->run(slots);
      poll_cancellation();
    }
  }

  std::vector<std::unique_ptr<Kernel>> kernels;
};

std::unique_ptr<Kernel> make_input_grad(const KernelSpec& spec) {
  require(spec.reads.size() == 2 && !spec.attributes.contains("share"),
          "it reads two operands, and adds in float32");
  const MapSpec result = result_map(spec);
  const Convolution conv(spec, result.inputs[0], spec.reads[1], spec.reads[0]);
  if (conv.is_depthwise()) return make_depthwise(conv.y, conv.w, conv.window, Direction::Backward, result);
  if (conv.is_pointwise()) {
    if (auto kernel = try_matmul(spec, Patches(conv.y), conv.weight_matrix(), result)) return kernel;
  }
  Triple counts;
  for (int axis = 0; axis < 3; ++axis) counts[axis] = std::min(conv.window.stride[axis], conv.x.sizes[axis]);
  auto phases = std::make_unique<Phases>();
  for (int64_t i = 0; i < volume(counts); ++i) {
    const Triple phase{i / counts[2] / counts[1], i / counts[2] % counts[1], i % counts[2]};
    phases->kernels.push_back(make_phase(conv, phase, result));
  }
  return phases;
}

std::unique_ptr<Kernel> make_weight_grad(const KernelSpec& spec) {
  require(spec.reads.size() == 2 || spec.reads.size() == 3, "it reads two operands");
  const MapSpec result = result_map(spec);
  const Convolution conv(spec, spec.reads[0], result_of(spec), spec.reads[1]);
  const std::optional<MapSpec> rows = with_filter_rows(result);
  require(!spec.map || (rows && !conv.is_depthwise()),
          "an epilogue needs a row for each filter, and no depthwise ones");
  const auto half = HalfPartials::of(spec, conv.y.pixels());
  const Patches patches(conv.x, conv.window, conv.y.sizes), dy(conv.y);
  if (!half) {
    if (conv.is_pointwise() && dy.is_matrix())
      return make_matmul(spec, transposed(dy.operand()), patches.operand(), *rows);
    if (auto kernel = try_winograd_gradient(conv.x, conv.y, conv.window, conv.filters(), result, kLargeTile))
      return kernel;
  }
  if (!conv.is_depthwise()) return make_filter_gradient(patches, conv.y, conv.filters(), result, half);
  if (half) conv.require_float16_runs();
  return half ? make_depthwise_gradient_in_half(patches, conv.y, conv.filters(), *half)
              : make_depthwise_gradient(conv.x, conv.y, conv.window, conv.w);
}

const KernelRegistration forward("conv", make_conv);
const KernelRegistration input_grad("conv_input_grad", make_input_grad);
const KernelRegistration weight_grad("conv_weight_grad", make_weight_grad);

}  // namespace
}  // namespace popxl
