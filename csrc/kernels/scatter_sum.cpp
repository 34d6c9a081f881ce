// The axis is cut into chunks. The values of a chunk that meet are totalled in double precision, so the table
// is rounded once per chunk. The working memory does not depend on the table's size.
#include <bit>
#include <span>

#include "kernels/lookup.h"
#include "runtime/scratch.h"

namespace popxl::lookup {
namespace {

constexpr int64_t kChunk = 1 << 15, kWidestTile = 4096;
constexpr int64_t kTaskValues = 4 * kTaskElements, kShortestRun = 16;  // a shorter run costs as much

// The values of one chunk, in groups by the position that they go to. Each group keeps their order.
struct Groups {
  struct Bucket {
    int32_t member;  // any one
    int32_t end;     // in `order`
  };

  int64_t positions[kChunk];
  int32_t order[kChunk];
  int32_t bucket_of[kChunk];
  Bucket buckets[2 * kChunk];  // a hash table, by position

  // A counting sort. It returns how many of the values are in range.
  int64_t sort(int64_t count, int64_t limit) {
    const int bits = std::bit_width(static_cast<uint64_t>(2 * count - 1));
    const int64_t size = std::min(int64_t{1} << bits, limit);
    std::fill_n(buckets, size, Bucket{});
    for (int32_t i = 0; i < count; ++i) {
      int64_t at = positions[i];
      if (at == kOutOfRange) continue;
      if (size < limit) {
        at = static_cast<uint64_t>(at) * 0x9E3779B97F4A7C15 >> (64 - bits);
        while (buckets[at].end && positions[buckets[at].member] != positions[i]) at = (at + 1) & (size - 1);
      }
      buckets[at] = {i, buckets[at].end + 1};
      bucket_of[i] = static_cast<int32_t>(at);
    }
    int32_t total = 0;
    for (Bucket& bucket : std::span(buckets, size)) total += std::exchange(bucket.end, total);
    for (int32_t i = 0; i < count; ++i) {
      if (positions[i] != kOutOfRange) order[buckets[bucket_of[i]].end++] = i;
    }
    return total;
  }

  // The first boundary between groups, from a place in `order` on.
  int64_t boundary_from(int64_t place) const { return place ? buckets[bucket_of[order[place - 1]]].end : 0; }
};

class LongSum : public Kernel {
 public:
  explicit LongSum(const Operands& operands)
      : operands_(operands),
        read_(index_reader(operands.indices.dtype)),
        independent_(has_distinct_elements(operands.table)) {
    Axes outer = operands.checked_axes();
    axis_ = outer[operands.axis];
    outer.erase(outer.begin() + operands.axis);
    outer = merge_axes(in_memory_order(outer, kDense));
    columns_ = take_columns(outer);
    tiles_ = Tiles<kOperands>(outer, Tiles<kOperands>::single_row(), {columns_, kWidestTile}, axis_.extent,
                              independent_);
  }

  void run(Slots slots) const override {
    tiles_.for_each([=, this](const Tile<kOperands>& tile) { go_along_axis(slots, tile); });
  }

 private:
  void go_along_axis(Slots slots, const Tile<kOperands>& tile) const {
    const auto& [dense, indices, table, axis] = operands_;
    thread_local Scratch scratch;
    Groups& groups = *scratch.reserve<Groups>(1);
    for (int64_t begin = 0; begin < axis_.extent; begin += kChunk) {
      if (begin > 0) poll_cancellation();
      const auto offset = [&](int operand) { return tile.offsets[operand] + begin * axis_.strides[operand]; };
      const int64_t count = std::min(kChunk, axis_.extent - begin);
      read_(groups.positions, indices.data(slots) + offset(kIndices) * size_of(indices.dtype),
            axis_.strides[kIndices], count, table.shape[axis]);
      const float* values = reinterpret_cast<const float*>(dense.data(slots)) + offset(kDense);
      float* y = reinterpret_cast<float*>(table.data(slots)) + tile.offsets[kTable];
      const LookupStrides strides{axis_.strides[kDense], 0, columns_.strides[kDense],
                                  columns_.strides[kTable], table.strides[axis]};
      const int64_t total = groups.sort(count, table.shape[axis]);
      const int64_t share =
          independent_ ? ceil_div(kTaskValues, std::max(tile.columns, kShortestRun)) : kChunk;
      parallel_for(ceil_div(total, share), [&](int64_t task) {
        const int64_t first = groups.boundary_from(task * share);
        const int64_t end = groups.boundary_from(std::min(total, (task + 1) * share));
        add_({y, values, groups.positions, groups.order + first, end - first, tile.columns}, strides);
      });
    }
  }

  Operands operands_;
  ReadIndices read_;
  AddGroups add_ = group_adder();
  bool independent_;
  Axis axis_;
  Axis columns_;
  Tiles<kOperands> tiles_;
};

}  // namespace

std::unique_ptr<Kernel> make_long_sum(const Operands& operands) {
  return std::make_unique<LongSum>(operands);
}

}  // namespace popxl::lookup
