#include "kernels/half_partials.h"

#include "kernels/strided.h"
#include "runtime/require.h"

namespace popxl {
namespace {

constexpr uint32_t kLevels = HalfSums::kLevels, kRowStep = 1237, kInverseRowStep = 1149;
static_assert(kRowStep * kInverseRowStep % kLevels == 1);

// Evenly spaced numbers between -1/2 and 1/2, shuffled. Entry i is that of position i * step.
struct NoiseTable {
  explicit NoiseTable(uint32_t step) {
    for (uint32_t i = 0; i < std::size(values); ++i) {
      uint32_t level = i * step % kLevels;
      for (const uint32_t factor : {2897, 1373, 3499}) level = (level ^ level >> 6) * factor % kLevels;
      values[i] = ((level + 0.5f) / kLevels - 0.5f) * HalfSums::kNoiseScale;
    }
  }

  float values[kLevels + 4 * kWidestVector];  // a tile's row may run past the end
};

const NoiseTable along_columns(1), along_rows(kRowStep);

int64_t blocks_in(int64_t depth, int64_t share) {
  return ceil_div(depth, share) * ceil_div(share, HalfSums::kBlock);
}

}  // namespace

std::optional<HalfPartials> HalfPartials::of(const KernelSpec& spec, int64_t depth) {
  if (!spec.attributes.contains("share")) {
    require(spec.reads.size() == 2, "it reads two operands");
    return std::nullopt;
  }
  HalfPartials partials;
  partials.share_ = spec.attribute<int64_t>("share");
  partials.saturate_ = spec.attribute<int64_t>("saturate");
  require(partials.share_ >= 1 && partials.share_ <= INT32_MAX, "the share is out of range");
  require(is_in(spec.reads[0].dtype, kVectorFloat) && spec.reads.size() <= 3, "it multiplies two floats");
  if (spec.reads.size() == 3) {
    const Operand& offsets = partials.offsets_.emplace(spec.reads[2]);
    require(offsets.dtype == DType::UInt32 && offsets.rank() == 1 &&
                offsets.shape[0] >= blocks_in(depth, partials.share_) &&
                (offsets.shape[0] == 1 || offsets.strides[0] == 1),
            "the offsets must be a contiguous uint32 for each block");
  }
  return partials;
}

HalfSums HalfPartials::at(Slots slots, int64_t row, int64_t column, bool transposed) const {
  const auto* offsets = offsets_ ? reinterpret_cast<const uint32_t*>(offsets_->data(slots)) : nullptr;
  const uint32_t position = row * kRowStep + column;
  if (!transposed) return {share_, saturate_, offsets, along_columns.values, position, 1, kRowStep};
  return {share_,          saturate_,      offsets, along_rows.values, position * kInverseRowStep,
          kInverseRowStep, kInverseRowStep};
}

HalfSums from(HalfSums sums, int64_t row, int64_t depth, int64_t column) {
  if (!sums.offsets) return sums;
  sums.offsets += blocks_in(depth, sums.share);
  sums.position += row * sums.row_step + column;
  return sums;
}

}  // namespace popxl
