// Windows that keep channels apart: pooling and depthwise convolution.
#pragma once

#include <functional>
#include <memory>

#include "kernels/image_writer.h"

namespace popxl {

// Forward, the pixels are the window's places and the source is its input. Backward, they trade roles.
enum class Direction { Forward, Backward };

// What a ChannelwiseOp reads beside the source. Strides count bytes.
struct SecondOperand {
  char* data = nullptr;
  int64_t image_stride = 0;
  Triple position_strides{};  // it is laid out like the source,
  Triple tap_strides{};       // or like the window
};

// An image as the second operand. Its channels must be adjacent.
SecondOperand second_operand(const Image& image, Slots slots);

// Applies one op at each pixel of images of `sizes`, to the taps that lie inside the source.
class ChannelwiseWalk {
 public:
  // `own` has the pixels' shape. It and `source` must have adjacent channels.
  ChannelwiseWalk(ChannelwiseOp op, const Image& source, const Window& window, Direction direction,
                  const Triple& sizes, const std::optional<Image>& own = {});

  // Runs some pixels on the calling thread.
  void run(Slots slots, const SecondOperand& second, Range pixels, FloatRows result) const;

  // How many pixels make a short piece of work.
  int64_t task_pixels() const { return task_pixels_; }

  // About so many pixels, rounded up so that few blocks of pixels are cut.
  int64_t whole_pieces(int64_t pixels) const;

 private:
  // For so many taps on each axis, in row-major order.
  const Tap* list_taps(const SecondOperand& source, const SecondOperand& second, const Triple& counts) const;

  ChannelwiseLoop loop_;
  Image source_;
  std::optional<Image> own_;
  Triple sizes_;
  std::array<std::vector<TapRange>, 3> tap_ranges_;
  Triple taps_, position_steps_, tap_steps_;
  // From each pixel of a line, so many that lie `period_` apart have the same taps, `run_step_` positions
  // apart.
  std::vector<int64_t> alike_;
  int64_t period_, run_step_;
  int64_t new_taps_, pixels_ahead_;
  int64_t task_pixels_;
};

using FindSecond = std::function<SecondOperand(Slots)>;

// Runs all the pixels of a walk in parallel, and writes them through `result`.
std::unique_ptr<Kernel> make_channelwise(ChannelwiseWalk walk, const MapSpec& result, FindSecond find_second);

void require_adjacent_channels(const Image& image);

std::unique_ptr<Kernel> make_depthwise(const Image& source, const Image& weight, const Window& window,
                                       Direction direction, const MapSpec& result);

std::unique_ptr<Kernel> make_depthwise_gradient(const Image& x, const Image& dy, const Window& window,
                                                const Image& weight);

}  // namespace popxl
