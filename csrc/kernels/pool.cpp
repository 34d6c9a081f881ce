// Max and average pooling, and their gradients.
#include "kernels/channelwise.h"
#include "runtime/require.h"

namespace popxl {
namespace {

SecondOperand nothing(Slots) { return {}; }

FindSecond reading(const Image& image) {
  require_adjacent_channels(image);
  return [image](Slots slots) { return second_operand(image, slots); };
}

std::unique_ptr<Kernel> make_average_grad(const Image& dy, const Window& window, const Triple& sizes,
                                          const MapSpec& result) {
  const Triple places = dy.sizes;
  const auto count = [&](int axis, int64_t place) {
    return taps_of_place(window, axis, place, sizes[axis]).count;
  };
  std::vector<float> shares;  // of each element in the mean at each place
  for_each_line(places, 0, volume(places), [&](const Line& line, int64_t) {
    const int64_t outer = count(0, line.first[0]) * count(1, line.first[1]);
    for (int64_t place = 0; place < line.length; ++place) {
      shares.push_back(1.0f / std::max<int64_t>(outer * count(2, place), 1));
    }
  });
  constexpr int64_t kBytes = sizeof(float);
  const Triple strides{places[1] * places[2] * kBytes, places[2] * kBytes, kBytes};
  const auto find_shares = [shares, strides](Slots) {
    return SecondOperand{reinterpret_cast<char*>(const_cast<float*>(shares.data())), 0, strides, {}};
  };
  return make_channelwise({ChannelwiseOp::MeanGrad, dy, window, Direction::Backward, sizes}, result,
                          find_shares);
}

std::unique_ptr<Kernel> make_pool(const KernelSpec& spec) {
  const bool is_max_grad = spec.name == "max_pool_grad";
  const bool has_taps = spec.name.starts_with("max_pool_taps");
  require(spec.reads.size() == (is_max_grad ? 3 : has_taps ? 2 : 1), "wrong number of operands");
  const MapSpec map = result_map(spec);
  const Operand& result = map.inputs[0];
  const Triple sizes = Image(result).sizes;
  for (const Operand& read : spec.reads) {
    require(read.dtype == result.dtype && read.rank() == result.rank(), "operands need one dtype and rank");
    require(read.shape[0] == result.shape[0] && read.shape.back() == result.shape.back(),
            "the batch sizes and the channels must be equal");
  }
  const Image source(spec.reads.back());
  const Window window = window_of(spec, result, spatial_attribute(spec, "kernel", result, 1));
  if (is_max_grad) {
    require(spec.reads[0].shape == result.shape && spec.reads[1].shape == spec.reads[2].shape,
            "each gradient must have its tensor's shape");
    return make_channelwise(
        {ChannelwiseOp::MaxGrad, source, window, Direction::Backward, sizes, Image(spec.reads[0])}, map,
        reading(Image(spec.reads[1])));
  }
  if (spec.name == "max_pool_taps") {
    require(spec.reads[1].shape == result.shape, "the maxima must have the result's shape");
    return make_channelwise(
        {ChannelwiseOp::FirstTap, Image(spec.reads[0]), window, Direction::Forward, sizes, source}, map,
        nothing);
  }
  if (has_taps) {
    require(spec.reads[0].shape == spec.reads[1].shape, "each gradient must have its tensor's shape");
    return make_channelwise({ChannelwiseOp::TapGrad, source, window, Direction::Backward, sizes}, map,
                            reading(Image(spec.reads[0])));
  }
  if (spec.name == "average_pool_grad") return make_average_grad(source, window, sizes, map);
  const ChannelwiseOp op = spec.name == "max_pool" ? ChannelwiseOp::Max : ChannelwiseOp::Mean;
  return make_channelwise({op, source, window, Direction::Forward, sizes}, map, nothing);
}

const KernelRegistration registrations[] = {
    {"max_pool", make_pool},      {"average_pool", make_pool},       {"max_pool_grad", make_pool},
    {"max_pool_taps", make_pool}, {"max_pool_taps_grad", make_pool}, {"average_pool_grad", make_pool}};

}  // namespace
}  // namespace popxl
