#include "kernels/channelwise.h"

#include "runtime/require.h"
#include "runtime/scratch.h"
#include "runtime/thread_pool.h"

namespace popxl {
namespace {

constexpr int64_t kStripElements = 2048;
constexpr int64_t kTaskWork = 1 << 17;  // elements read or written

thread_local Scratch strip_scratch;

class Channelwise final : public Kernel {
 public:
  Channelwise(ChannelwiseWalk walk, const MapSpec& result, FindSecond find_second)
      : walk_(std::move(walk)),
        result_(result.inputs[0]),
        writer_(result),
        find_second_(std::move(find_second)) {}

  void run(Slots slots) const override {
    const SecondOperand second = find_second_(slots);
    const int64_t pixels = result_.pixels(), stride = round_up(result_.channels, kWidestVector);
    const int64_t strip_pixels = ceil_div(kStripElements, stride);
    parallel_for(ceil_div(pixels, walk_.task_pixels()), [&](int64_t index) {
      const Range task = nth_range(index, walk_.task_pixels(), pixels);
      const FloatRows values{strip_scratch.reserve<float>(strip_pixels * stride), stride};
      for (int64_t done = 0; done < task.count; done += strip_pixels) {
        const Range strip{task.first + done, std::min(strip_pixels, task.count - done)};
        walk_.run(slots, second, strip, values);
        writer_.write(slots, {strip.first, strip.count, 0, result_.channels}, values);
      }
    });
  }

 private:
  ChannelwiseWalk walk_;
  Image result_;
  ImageWriter writer_;
  FindSecond find_second_;
};

}  // namespace

void require_adjacent_channels(const Image& image) {
  require(image.channel_stride == 1, "the channels of an image that is read must be adjacent");
}

SecondOperand second_operand(const Image& image, Slots slots) {
  const int64_t size = image.element_size();
  const Triple& strides = image.strides;
  return {image.at(slots, 0),
          image.image_stride * size,
          {strides[0] * size, strides[1] * size, strides[2] * size},
          {}};
}

ChannelwiseWalk::ChannelwiseWalk(ChannelwiseOp op, const Image& source, const Window& window,
                                 Direction direction, const Triple& sizes, const std::optional<Image>& own)
    : loop_(channelwise_loop(op, source.dtype)), source_(source), own_(own), sizes_(sizes) {
  require_adjacent_channels(source);
  if (own) require_adjacent_channels(*own);
  const bool forward = direction == Direction::Forward;
  int64_t most_taps = 1;
  for (int axis = 0; axis < 3; ++axis) {
    const BackwardSteps steps = backward_steps(window, axis);
    position_steps_[axis] = forward ? window.dilation[axis] : steps.place;
    tap_steps_[axis] = forward ? 1 : -steps.tap;
    tap_ranges_[axis].resize(sizes[axis]);
    for (int64_t at = 0; at < sizes[axis]; ++at) {
      tap_ranges_[axis][at] =
          (forward ? taps_of_place : taps_of_position)(window, axis, at, source.sizes[axis]);
    }
    most_taps *= std::ranges::max(tap_ranges_[axis], {}, &TapRange::count).count;
  }
  task_pixels_ = ceil_div(kTaskWork, (most_taps + 2) * round_up(source.channels, kWidestVector));
}

TapOperand ChannelwiseWalk::tap_operand(const SecondOperand& operand, const Line& line) const {
  const Triple &by_position = operand.position_strides, &by_tap = operand.tap_strides;
  TapOperand tap_operand{operand.data + line.image * operand.image_stride, by_position[2], by_tap[2], {}};
  for (int axis = 0; axis < 3; ++axis) {
    tap_operand.steps[axis] = position_steps_[axis] * by_position[axis] + tap_steps_[axis] * by_tap[axis];
    const TapRange& range = tap_ranges_[axis][line.first[axis]];
    if (axis < 2) tap_operand.data += range.position * by_position[axis] + range.tap * by_tap[axis];
  }
  return tap_operand;
}

void ChannelwiseWalk::run(Slots slots, const SecondOperand& second, Range pixels, FloatRows result) const {
  const SecondOperand source = second_operand(source_, slots),
                      own = own_ ? second_operand(*own_, slots) : SecondOperand{};
  for_each_line(sizes_, pixels.first, pixels.count, [&](const Line& line, int64_t done) {
    const char* own_data = own.data + line.image * own.image_stride;
    for (int axis = 0; axis < 3; ++axis) own_data += line.first[axis] * own.position_strides[axis];
    loop_({line.length,
           source_.channels,
           {tap_ranges_[0][line.first[0]].count, tap_ranges_[1][line.first[1]].count},
           &tap_ranges_[2][line.first[2]],
           tap_operand(source, line),
           tap_operand(second, line),
           own_data,
           own.position_strides[2]},
          {result.data + done * result.stride, result.stride});
  });
}

std::unique_ptr<Kernel> make_channelwise(ChannelwiseWalk walk, const MapSpec& result,
                                         FindSecond find_second) {
  return std::make_unique<Channelwise>(std::move(walk), result, std::move(find_second));
}

}  // namespace popxl
