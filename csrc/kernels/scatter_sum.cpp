// The axis is cut into chunks. The values of a chunk that meet are totalled in double precision, so the table
// is rounded once per chunk. The working memory does not depend on the table's size.
#include <bit>
#include <span>

#include "kernels/lookup.h"
#include "runtime/scratch.h"

namespace popxl::lookup {
namespace {

constexpr int64_t kChunk = 1 << 15, kWidestTile = 512;
constexpr int32_t kNone = -1;

// The values of one chunk, linked in order by the position that they go to.
struct Chains {
  int64_t positions[kChunk];
  int32_t next[kChunk];
  int32_t first[2 * kChunk];  // a hash table, by position

  // Returns how much of `first` is in use.
  int64_t link(int64_t count) {
    const int bits = std::bit_width(static_cast<uint64_t>(2 * count - 1));
    const int64_t size = int64_t{1} << bits;
    std::fill_n(first, size, kNone);
    for (auto i = static_cast<int32_t>(count) - 1; i >= 0; --i) {
      if (positions[i] == kOutOfRange) continue;
      int64_t at = static_cast<uint64_t>(positions[i]) * 0x9E3779B97F4A7C15 >> (64 - bits);
      while (first[at] != kNone && positions[first[at]] != positions[i]) at = (at + 1) & (size - 1);
      next[i] = std::exchange(first[at], i);
    }
    return size;
  }
};

class LongSum : public Kernel {
 public:
  explicit LongSum(const Operands& operands)
      : operands_(operands), read_(index_reader(operands.indices.dtype)) {
    Axes outer = operands.checked_axes();
    axis_ = outer[operands.axis];
    outer.erase(outer.begin() + operands.axis);
    outer = merge_axes(in_memory_order(outer, kDense));
    columns_ = take_columns(outer);
    tiles_ = Tiles<kOperands>(outer, Tiles<kOperands>::single_row(), {columns_, kWidestTile}, axis_.extent,
                              has_distinct_elements(operands.table));
  }

  void run(Slots slots) const override {
    tiles_.for_each([=, this](const Tile<kOperands>& tile) { go_along_axis(slots, tile); });
  }

 private:
  void go_along_axis(Slots slots, const Tile<kOperands>& tile) const {
    const auto& [dense, indices, table, axis] = operands_;
    thread_local Scratch scratch;
    Chains& chains = *scratch.reserve<Chains>(1);
    for (int64_t begin = 0; begin < axis_.extent; begin += kChunk) {
      if (begin > 0) poll_cancellation();
      const auto offset = [&](int operand) { return tile.offsets[operand] + begin * axis_.strides[operand]; };
      const int64_t count = std::min(kChunk, axis_.extent - begin);
      read_(chains.positions, indices.data(slots) + offset(kIndices) * size_of(indices.dtype),
            axis_.strides[kIndices], count, table.shape[axis]);
      const float* values = reinterpret_cast<const float*>(dense.data(slots)) + offset(kDense);
      float* y = reinterpret_cast<float*>(table.data(slots)) + tile.offsets[kTable];
      for (int32_t first : std::span(chains.first, chains.link(count))) {
        if (first == kNone) continue;
        add_chain(y + chains.positions[first] * table.strides[axis], values, tile.columns, chains, first);
      }
    }
  }

  void add_chain(float* y, const float* values, int64_t width, const Chains& chains, int32_t first) const {
    const int64_t y_stride = columns_.strides[kTable], stride = columns_.strides[kDense];
    double totals[kWidestTile];
    for (int64_t j = 0; j < width; ++j) totals[j] = y[j * y_stride];
    for (int32_t i = first; i != kNone; i = chains.next[i]) {
      const float* run = values + i * axis_.strides[kDense];
      for (int64_t j = 0; j < width; ++j) totals[j] += run[j * stride];
    }
    for (int64_t j = 0; j < width; ++j) y[j * y_stride] = static_cast<float>(totals[j]);
  }

  Operands operands_;
  ReadIndices read_;
  Axis axis_;
  Axis columns_;
  Tiles<kOperands> tiles_;
};

}  // namespace

std::unique_ptr<Kernel> make_long_sum(const Operands& operands) {
  return std::make_unique<LongSum>(operands);
}

}  // namespace popxl::lookup
