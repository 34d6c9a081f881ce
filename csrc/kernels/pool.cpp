// Max and average pooling, and their gradients.
#include "kernels/channelwise.h"
#include "runtime/require.h"

namespace popxl {
namespace {

class Pool final : public Kernel {
 public:
  Pool(ChannelwiseWalk walk, const MapSpec& result) : walk_(std::move(walk)), writer_(result) {}

  void run(Slots slots) const override { walk_.run(slots, {}, writer_); }

 private:
  ChannelwiseWalk walk_;
  ImageWriter writer_;
};

class MaxPoolGrad final : public Kernel {
 public:
  MaxPoolGrad(const Image& x, const Image& y, const Image& dy, const Window& window, const MapSpec& result)
      : walk_(ChannelwiseOp::MaxGrad, dy, window, Direction::Backward, x.sizes, x), y_(y), writer_(result) {
    require_adjacent_channels(y);
  }

  void run(Slots slots) const override { walk_.run(slots, second_operand(y_, slots), writer_); }

 private:
  ChannelwiseWalk walk_;
  Image y_;
  ImageWriter writer_;
};

class AveragePoolGrad final : public Kernel {
 public:
  AveragePoolGrad(const Image& dy, const Window& window, const Triple& sizes, const MapSpec& result)
      : walk_(ChannelwiseOp::MeanGrad, dy, window, Direction::Backward, sizes),
        places_(dy.sizes),
        writer_(result) {
    for_each_line(places_, 0, volume(places_), [&](const Line& line, int64_t) {
      const auto count = [&](int axis, int64_t place) {
        return taps_of_place(window, axis, place, sizes[axis]).count;
      };
      const int64_t outer = count(0, line.first[0]) * count(1, line.first[1]);
      for (int64_t place = 0; place < line.length; ++place) {
        shares_.push_back(1.0f / std::max<int64_t>(outer * count(2, place), 1));
      }
    });
  }

  void run(Slots slots) const override {
    constexpr int64_t kBytes = sizeof(float);
    char* shares = reinterpret_cast<char*>(const_cast<float*>(shares_.data()));
    walk_.run(slots, {shares, 0, {places_[1] * places_[2] * kBytes, places_[2] * kBytes, kBytes}, {}},
              writer_);
  }

 private:
  ChannelwiseWalk walk_;
  Triple places_;
  std::vector<float> shares_;  // of each element in the mean at each place
  ImageWriter writer_;
};

std::unique_ptr<Kernel> make_pool(const KernelSpec& spec) {
  const bool routes = spec.name == "max_pool_grad";
  require(spec.reads.size() == (routes ? 3 : 1), "wrong number of operands");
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
  if (routes) {
    require(spec.reads[0].shape == result.shape && spec.reads[1].shape == spec.reads[2].shape,
            "each gradient must have its tensor's shape");
    return std::make_unique<MaxPoolGrad>(Image(spec.reads[0]), Image(spec.reads[1]), source, window, map);
  }
  if (spec.name == "average_pool_grad") return std::make_unique<AveragePoolGrad>(source, window, sizes, map);
  const ChannelwiseOp op = spec.name == "max_pool" ? ChannelwiseOp::Max : ChannelwiseOp::Mean;
  return std::make_unique<Pool>(ChannelwiseWalk(op, source, window, Direction::Forward, sizes), map);
}

const KernelRegistration registrations[] = {{"max_pool", make_pool},
                                            {"average_pool", make_pool},
                                            {"max_pool_grad", make_pool},
                                            {"average_pool_grad", make_pool}};

}  // namespace
}  // namespace popxl
