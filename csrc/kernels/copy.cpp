// The `copy` kernel.
#include "kernels/arity.h"
#include "kernels/elements.h"
#include "kernels/simd/transpose.h"
#include "kernels/tiles.h"

namespace popxl {
namespace {

enum { kTarget, kSource, kOperands };

// A transposing tile fits in the second-level cache, with rows long enough for the prefetcher to follow.
constexpr int64_t kTransposeSide = 128;

// A strided row shorter than this is not worth a loop of its own.
constexpr int64_t kShortRow = 8;
constexpr int64_t kShortRowsPerTile = 512;

template <int Size>
void copy_rows(char* target, const char* source, int64_t rows, int64_t columns, const CopyStrides& strides) {
  const auto [target_row, target_column, source_row, source_column] = strides;
  for (int64_t row = 0; row < rows; ++row) {
    copy_run<Size>(target + row * target_row * Size, target_column, source + row * source_row * Size,
                   source_column, columns);
  }
}

// Takes the axis that the source runs along, if that is not `columns`, and otherwise the next one out.
Axis take_rows(Axes& axes, const Axis& columns) {
  auto closest = axes.end();
  int64_t smallest = std::abs(columns.strides[kSource]);
  for (auto axis = axes.begin(); axis != axes.end(); ++axis) {
    const int64_t stride = std::abs(axis->strides[kSource]);
    if (stride == 0 || stride >= smallest) continue;
    closest = axis;
    smallest = stride;
  }
  if (closest != axes.end()) std::rotate(closest, closest + 1, axes.end());
  return take_last_axis(axes, kOperands);
}

class Copy : public Kernel {
 public:
  Copy(const Operand& x, const Operand& y) : x_(x), y_(y), size_(size_of(x.dtype)) {
    Axes outer = merge_axes(in_memory_order(axes_of({&y, &x}), kTarget));
    TiledAxis columns{take_last_axis(outer, kOperands), kTaskElements};
    TiledAxis rows{take_rows(outer, columns.axis), 1};
    const int64_t source_row = rows.axis.strides[kSource], source_column = columns.axis.strides[kSource];
    const bool unit_target = columns.axis.strides[kTarget] == 1, distinct = has_distinct_elements(y);
    const bool transposing = source_row != 0 && std::abs(source_row) < std::abs(source_column);
    const bool short_rows = columns.axis.extent < kShortRow && !(unit_target && source_column == 1);

    int64_t area = kTaskElements;
    if (transposing || short_rows) {
      area = transposing ? kTransposeSide * kTransposeSide : kShortRow * kShortRowsPerTile;
      columns.per_tile = area / std::clamp<int64_t>(rows.axis.extent, 1, kTransposeSide);
    }
    rows.per_tile = area / std::clamp<int64_t>(columns.axis.extent, 1, columns.per_tile);

    const bool adjacent = unit_target && source_row == 1;
    copy_tile_ = transposing && adjacent && distinct ? transpose_loop(size_) : nullptr;
    if (!copy_tile_) {
      copy_tile_ = visit_size(size_, []<int Size>() -> CopyTile { return copy_rows<Size>; });
      if (short_rows && rows.axis.extent > columns.axis.extent) std::swap(rows, columns);
    }
    strides_ = {rows.axis.strides[kTarget], columns.axis.strides[kTarget], rows.axis.strides[kSource],
                columns.axis.strides[kSource]};
    tiles_ = Tiles<kOperands>(outer, rows, columns, 1, distinct);
  }

  void run(Slots slots) const override {
    char* target = y_.data(slots);
    const char* source = x_.data(slots);
    tiles_.for_each([=, this](const Tile<kOperands>& tile) {
      copy_tile_(target + tile.offsets[kTarget] * size_, source + tile.offsets[kSource] * size_, tile.rows,
                 tile.columns, strides_);
    });
  }

 private:
  Operand x_;
  Operand y_;
  int64_t size_;
  CopyTile copy_tile_;
  CopyStrides strides_;
  Tiles<kOperands> tiles_;
};

std::unique_ptr<Kernel> make_copy(const KernelSpec& spec) {
  require_reads(spec, 1);
  const Operand &x = spec.reads[0], &y = spec.writes[0];
  require(x.shape == y.shape && x.dtype == y.dtype, "x and y must have one shape and dtype");
  return std::make_unique<Copy>(x, y);
}

const KernelRegistration registration("copy", make_copy);

}  // namespace
}  // namespace popxl
