#include "kernels/channelwise.h"

#include "runtime/require.h"
#include "runtime/scratch.h"
#include "runtime/thread_pool.h"

namespace popxl {
namespace {

constexpr int64_t kStripElements = 4096;
constexpr int64_t kLeastPixelsAhead = 4, kBytesAhead = 1024;
constexpr int64_t kTaskWork = 1 << 17;      // elements read or written
constexpr int64_t kMostNumberedTaps = 256;  // every vector float holds these numbers exactly

thread_local Scratch strip_scratch, list_scratch;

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
    const int64_t strip_pixels = walk_.whole_pieces(ceil_div(kStripElements, stride));
    parallel_for(ceil_div(pixels, walk_.task_pixels()), [&](int64_t index) {
      const Range task = nth_range(index, walk_.task_pixels(), pixels);
      if (const auto target = writer_.in_place(slots, {task.first, task.count, 0, result_.channels}))
        return walk_.run(slots, second, task, *target);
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
    : loop_(channelwise_loop(op, source.dtype)),
      source_(source),
      own_(own),
      sizes_(sizes),
      taps_(window.taps) {
  if (op == ChannelwiseOp::FirstTap || op == ChannelwiseOp::TapGrad) {
    require(std::ranges::max(taps_) <= kMostNumberedTaps && volume(taps_) <= kMostNumberedTaps,
            "the window has too many taps to number");
  }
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
  period_ = forward ? 1 : window.stride[2];
  run_step_ = forward ? window.stride[2] : 1;
  alike_.resize(sizes[2], 1);
  for (int64_t at = sizes[2] - 1 - period_; at >= 0; --at) {
    const TapRange &here = tap_ranges_[2][at], &next = tap_ranges_[2][at + period_];
    if (here.tap == next.tap && here.count == next.count && here.position + run_step_ == next.position)
      alike_[at] += alike_[at + period_];
  }
  new_taps_ = forward ? window.stride[1] * window.stride[2] : 1;
  pixels_ahead_ = std::max(kLeastPixelsAhead, kBytesAhead / (source.channels * source.element_size()));
  task_pixels_ =
      whole_pieces(ceil_div(kTaskWork, (most_taps + 2) * round_up(source.channels, kWidestVector)));
}

int64_t ChannelwiseWalk::whole_pieces(int64_t pixels) const {
  constexpr int64_t kPiece = 8;
  return round_up(pixels, sizes_[2] <= 2 * pixels ? sizes_[2] : pixels >= kPiece / 2 ? kPiece : 1);
}

const Tap* ChannelwiseWalk::list_taps(const SecondOperand& source, const SecondOperand& second,
                                      const Triple& counts) const {
  Tap* const taps = list_scratch.reserve<Tap>(volume(counts) + 1);
  taps[0] = {};
  int64_t listed = 1;
  float pitch = 1;
  for (int axis = 2; axis >= 0 && volume(counts) > 0; pitch *= taps_[axis], listed *= counts[axis--]) {
    const int64_t position = position_steps_[axis], tap = tap_steps_[axis];
    const Tap step{position * source.position_strides[axis],
                   position * second.position_strides[axis] + tap * second.tap_strides[axis], tap * pitch};
    for (int64_t i = listed; i < listed * counts[axis]; ++i) {
      const Tap& before = taps[i - listed];
      taps[i] = {before.source + step.source, before.second + step.second, before.number + step.number};
    }
  }
  return taps;
}

void ChannelwiseWalk::run(Slots slots, const SecondOperand& second, Range pixels, FloatRows result) const {
  const SecondOperand source = second_operand(source_, slots),
                      own = own_ ? second_operand(*own_, slots) : SecondOperand{};
  ChannelwiseRun run{};
  run.channels = source_.channels;
  run.pixels_ahead = pixels_ahead_;
  run.source.step = run_step_ * source.position_strides[2];
  run.second.step = run_step_ * second.position_strides[2];
  run.own.step = period_ * own.position_strides[2];
  Triple listed{-1, -1, -1};
  for_each_line(sizes_, pixels.first, pixels.count, [&](const Line& line, int64_t done) {
    for (int64_t phase = 0; phase < std::min(period_, line.length); ++phase) {
      for (int64_t pixel = phase; pixel < line.length; pixel += run.pixels * period_) {
        const Triple at{line.first[0], line.first[1], line.first[2] + pixel};
        run.pixels = alike_[at[2]];
        if (pixel + (run.pixels - 1) * period_ >= line.length)
          run.pixels = ceil_div(line.length - pixel, period_);
        run.source.data = source.data + line.image * source.image_stride;
        run.second.data = second.data + line.image * second.image_stride;
        run.own.data = own.data + line.image * own.image_stride;
        run.first_number = 0;
        bool is_listed = true;
        for (int axis = 0; axis < 3; ++axis) {
          const TapRange& range = tap_ranges_[axis][at[axis]];
          run.source.data += range.position * source.position_strides[axis];
          run.second.data +=
              range.position * second.position_strides[axis] + range.tap * second.tap_strides[axis];
          run.own.data += at[axis] * own.position_strides[axis];
          run.first_number = run.first_number * taps_[axis] + range.tap;
          is_listed &= std::exchange(listed[axis], range.count) == range.count;
        }
        if (!is_listed) run.taps = list_taps(source, second, listed);
        run.tap_count = volume(listed);
        run.new_taps = std::min(new_taps_, run.tap_count);
        loop_(run, {result.data + (done + pixel) * result.stride, period_ * result.stride});
      }
    }
  });
}

std::unique_ptr<Kernel> make_channelwise(ChannelwiseWalk walk, const MapSpec& result,
                                         FindSecond find_second) {
  return std::make_unique<Channelwise>(std::move(walk), result, std::move(find_second));
}

}  // namespace popxl
