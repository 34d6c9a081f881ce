// The `channel_moments` kernel: all the sums that a batch norm or its gradient needs, in one pass.
//
// A block of pixels is summed in float32 about an origin of its own, so a large mean costs no accuracy.
// Blocks are merged in float64, in an order that follows from the shape.
#include "kernels/moments_loops.h"
#include "kernels/patches.h"
#include "runtime/cancellation.h"
#include "runtime/require.h"
#include "runtime/scratch.h"
#include "runtime/thread_pool.h"

namespace popxl {
namespace {

using Totals = MomentSums<double>;

constexpr int64_t kBlockPixels = 128, kTaskElements = 1 << 14, kMaxParts = 16;

thread_local Scratch total_scratch, x_scratch, dy_scratch;

// Adds the sums of `count` pixels to totals that have another origin. The first ones set that origin.
template <class T>
void merge(const MomentSums<T>& __restrict sums, double count, int64_t channels, bool is_first,
           Totals& __restrict totals) {
  if (is_first) {
    std::copy_n(sums.origin, channels, totals.origin);
    for (double* each : {totals.d, totals.dd, totals.dy, totals.dyd}) std::fill_n(each, channels, 0.0);
  }
  for (int64_t i = 0; i < channels; ++i) {
    const double shift = sums.origin[i] - totals.origin[i], d = sums.d[i] + count * shift;
    totals.d[i] += d;
    totals.dd[i] += sums.dd[i] + shift * (d + sums.d[i]);
    totals.dy[i] += sums.dy[i];
    totals.dyd[i] += sums.dyd[i] + shift * sums.dy[i];
  }
}

class ChannelMoments final : public Kernel {
 public:
  explicit ChannelMoments(const KernelSpec& spec) : image_(spec.reads[0]), x_(image_), writes_(spec.writes) {
    if (spec.reads.size() > 1) dy_.emplace(Image(spec.reads[1]));
    in_place_ = x_.is_matrix() && (!dy_ || dy_->is_matrix());
    loop_ = moments_loop(in_place_ ? image_.dtype : DType::Float32);
    width_ = channels_per_step(image_.channels, 1, Totals::kChannels);
    columns_ = ceil_div(image_.channels, width_);
    part_pixels_ =
        ceil_div(x_.rows(), parts_for(x_.rows() * width_ / kTaskElements, ceil_div(kMaxParts, columns_)));
    parts_ = ceil_div(x_.rows(), part_pixels_);
  }

  void run(Slots slots) const override {
    Totals* const totals = total_scratch.reserve<Totals>(parts_ * columns_);
    parallel_for(parts_ * columns_, [&](int64_t task) {
      add_up(slots, pixels_of(task / columns_), channels_of(task % columns_), totals[task]);
    });
    for (int64_t column = 0; column < columns_; ++column) {
      const Range channels = channels_of(column);
      for (int64_t part = 1; part < parts_; ++part)
        merge(totals[part * columns_ + column], pixels_of(part).count, channels.count, false, totals[column]);
      store(slots, totals[column], channels);
    }
  }

 private:
  Range pixels_of(int64_t part) const { return nth_range(part, part_pixels_, x_.rows()); }
  Range channels_of(int64_t column) const { return nth_range(column, width_, image_.channels); }

  void add_up(Slots slots, Range pixels, Range channels, Totals& totals) const {
    MomentSums<float> sums;
    WorkMeter meter(kPollElements);
    for (int64_t done = 0; done < pixels.count; done += kBlockPixels) {
      const ImageRegion block{pixels.first + done, std::min(kBlockPixels, pixels.count - done),
                              channels.first, channels.count};
      const auto rows_of = [&](const Patches& image, Scratch& scratch) {
        if (in_place_) return image.matrix(slots, block);
        const int64_t stride = image.target_stride(channels.count);
        return image.view(slots, block, {scratch.reserve<float>(kBlockPixels * stride), stride});
      };
      loop_(rows_of(x_, x_scratch), dy_ ? rows_of(*dy_, dy_scratch) : Matrix{}, block.pixels, channels.count,
            sums);
      merge(sums, block.pixels, channels.count, done == 0, totals);
      meter.add(block.pixels * channels.count);
    }
  }

  void store(Slots slots, const Totals& totals, Range channels) const {
    const double share = 1.0 / x_.rows();
    for (int64_t i = 0; i < channels.count; ++i) {
      const double offset = totals.d[i] * share, mean = static_cast<float>(totals.origin[i] + offset);
      const double results[] = {mean, totals.origin[i] - mean + offset,
                                std::max(totals.dd[i] * share - offset * offset, 0.0), totals.dy[i],
                                totals.dyd[i] - offset * totals.dy[i]};
      for (size_t k = 0; k < writes_.size(); ++k)
        reinterpret_cast<float*>(writes_[k].data(slots))[(channels.first + i) * writes_[k].strides[0]] =
            results[k];
    }
  }

  Image image_;
  Patches x_;
  std::optional<Patches> dy_;
  std::vector<Operand> writes_;
  bool in_place_;
  MomentsLoop loop_;
  int64_t width_, columns_;  // of the runs of channels
  int64_t part_pixels_, parts_;
};

const KernelRegistration registration(
    "channel_moments", [](const KernelSpec& spec) -> std::unique_ptr<Kernel> {
      const size_t reads = spec.reads.size();
      require((reads == 1 || reads == 2) && spec.writes.size() == 1 + 2 * reads && !spec.map,
              "wrong number of operands");
      const Operand &x = spec.reads[0], &dy = spec.reads.back();
      require(dy.shape == x.shape && dy.dtype == x.dtype, "dy must have x's shape and dtype");
      for (const Operand& result : spec.writes) {
        require(result.dtype == DType::Float32 && result.shape == Dims{Image(x).channels},
                "a result must be a float32 for each channel");
      }
      return std::make_unique<ChannelMoments>(spec);
    });

}  // namespace
}  // namespace popxl
