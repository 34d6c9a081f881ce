// Convolution with one channel in each group, and its gradients.
#include "kernels/channelwise.h"
#include "runtime/cancellation.h"
#include "runtime/scratch.h"
#include "runtime/thread_pool.h"

namespace popxl {
namespace {

constexpr int64_t kMaxParts = 16;

thread_local Scratch tap_scratch;

// A weight as float32, with a row of channels per tap.
class TapRows {
 public:
  explicit TapRows(const Image& weight) : weight_(weight), stride_(round_up(weight.count, kWidestVector)) {}

  int64_t size() const { return volume(weight_.sizes) * stride_; }

  SecondOperand as_operand(float* rows) const {
    const int64_t bytes = stride_ * sizeof(float);
    const Triple& taps = weight_.sizes;
    return {reinterpret_cast<char*>(rows), 0, {}, {taps[1] * taps[2] * bytes, taps[2] * bytes, bytes}};
  }

  void read(Slots slots, float* rows) const {
    for_each_run(slots, rows, [&](const Matrix& run, FloatRows values) {
      packs_.read(run, weight_.sizes[2], weight_.count, values);
    });
  }

  void write(Slots slots, float* rows) const {
    for_each_run(slots, rows, [&](const Matrix& run, FloatRows values) {
      packs_.write(values, weight_.sizes[2], weight_.count, run);
    });
  }

 private:
  template <class Use>
  void for_each_run(Slots slots, float* rows, const Use& use) const {
    const Triple& strides = weight_.strides;
    for_each_line(weight_.sizes, 0, volume(weight_.sizes), [&](const Line& line, int64_t tap) {
      char* first = weight_.at(slots, line.first[0] * strides[0] + line.first[1] * strides[1]);
      use(Matrix{first, strides[2], weight_.image_stride, weight_.dtype},
          FloatRows{rows + tap * stride_, stride_});
    });
  }

  Image weight_;
  int64_t stride_;
  const PackLoops& packs_ = pack_loops();
};

// The pixels are cut into parts by their number alone, and the parts' sums are added in order.
class DepthwiseGradient final : public Kernel {
 public:
  DepthwiseGradient(const Image& x, const Image& dy, const Window& window, const Image& weight)
      : walk_(ChannelwiseOp::WeightGrad, x, window, Direction::Forward, dy.sizes, dy),
        weight_(weight),
        pixels_(dy.pixels()),
        part_pixels_(
            walk_.whole_pieces(ceil_div(pixels_, parts_for(pixels_ / walk_.task_pixels(), kMaxParts)))) {}

  void run(Slots slots) const override {
    const int64_t parts = ceil_div(pixels_, part_pixels_), size = weight_.size();
    float* partials = tap_scratch.reserve<float>(parts * size);
    parallel_for(parts, [&](int64_t index) {
      const Range part = nth_range(index, part_pixels_, pixels_);
      std::fill_n(partials + index * size, size, 0.0f);
      for (int64_t done = 0; done < part.count; done += walk_.task_pixels()) {
        if (done > 0) poll_cancellation();
        const Range piece{part.first + done, std::min(walk_.task_pixels(), part.count - done)};
        walk_.run(slots, weight_.as_operand(partials + index * size), piece, {});
      }
    });
    packs_.add_up(partials, size, parts, size);
    weight_.write(slots, partials);
  }

 private:
  ChannelwiseWalk walk_;
  TapRows weight_;
  int64_t pixels_, part_pixels_;
  const PackLoops& packs_ = pack_loops();
};

}  // namespace

std::unique_ptr<Kernel> make_depthwise(const Image& source, const Image& weight, const Window& window,
                                       Direction direction, const MapSpec& result) {
  const ChannelwiseWalk walk(ChannelwiseOp::Convolve, source, window, direction,
                             Image(result.inputs[0]).sizes);
  return make_channelwise(walk, result, [taps = TapRows(weight)](Slots slots) {
    float* rows = tap_scratch.reserve<float>(taps.size());
    taps.read(slots, rows);
    return taps.as_operand(rows);
  });
}

std::unique_ptr<Kernel> make_depthwise_gradient(const Image& x, const Image& dy, const Window& window,
                                                const Image& weight) {
  return std::make_unique<DepthwiseGradient>(x, dy, window, weight);
}

}  // namespace popxl
