// The `reduce` kernel. Blocks of elements are folded directly, and their totals are combined pairwise. A long
// reduction is first cut into chunks for the threads. Every cut depends on shapes alone.
#include "kernels/arity.h"
#include "kernels/reduce_loops.h"
#include "kernels/tiles.h"
#include "runtime/scratch.h"

namespace popxl {
namespace {

// The last is no operand: it counts the reduced elements that come before a chunk.
enum { kX, kY, kFirst, kOffsets };

constexpr int64_t kTotalsBytes = 4096;  // of one tile
constexpr int64_t kColumnBlock = 64;    // the most values that are added one after another
constexpr int64_t kVectorRowBlock = 1024;
constexpr int64_t kStridedRowBlock = 256;
constexpr int64_t kShortRow = 8;

// Enough chunks to balance many threads, each short enough to keep cancellation prompt.
constexpr int64_t kWantedTasks = 32;
constexpr int64_t kLongestTask = 1024 * 1024;

int64_t positions(const Axes& axes) {
  int64_t count = 1;
  for (const Axis& axis : axes) count *= axis.extent;
  return count;
}

// Whether the order of combining affects the result.
bool rounds(const std::string& op, DType dtype) {
  return is_in(dtype, kFloat | kComplex) && (op == "sum" || op == "prod");
}

// What a pass reduces, and how. Axes have strides for kX, kY and kFirst.
struct Layout {
  Axes kept;
  Axes reduced;
  Axis across;  // the innermost kept axis, which is not in `kept`
  Axis along;   // likewise of the reduced axes
  bool by_rows;

  // With `ascending`, each total takes its elements in row-major order.
  Layout(const Axes& all_kept, const Axes& all_reduced, bool ascending)
      : kept(merge_axes(in_memory_order(all_kept, kX))),
        reduced(merge_axes(ascending ? all_reduced : in_memory_order(all_reduced, kX))),
        across(take_last_axis(kept, kOffsets)),
        along(take_last_axis(reduced, kOffsets)) {
    const bool closer = std::abs(along.strides[kX]) < std::abs(across.strides[kX]);
    by_rows = !ascending && (across.extent == 1 || (closer && along.extent >= kShortRow));
  }

  int64_t length() const { return positions(reduced) * along.extent; }
};

// Folds any range of the reduced elements, for one tile of totals.
class Reducer {
 public:
  Reducer(const Layout& layout, const std::string& op, DType dtype)
      : runs_(layout.reduced),
        run_length_(layout.along.extent),
        step_(layout.along.strides[kX]),
        stride_(layout.across.strides[kX]),
        size_(size_of(dtype)) {
    const ReduceLoops loops = reduce_loops(op, dtype), of_totals = reduce_loops(op, compute_dtype(dtype));
    start_ = loops.start;
    merge_ = of_totals.strided.columns;
    const bool vector = loops.vector.rows && (layout.by_rows ? step_ : stride_) == 1;
    const Folds& folds = vector ? loops.vector : loops.strided;
    fold_ = layout.by_rows ? folds.rows : folds.columns;
    const int64_t row_block =
        std::min(vector ? kVectorRowBlock : kStridedRowBlock, kColumnBlock * run_length_);
    block_ = !rounds(op, dtype) ? kLongestTask : layout.by_rows ? row_block : kColumnBlock;
  }

  void fold(void* totals, int64_t count, const char* x, int64_t begin, int64_t end) const {
    if (end - begin > block_) return fold_halves(totals, count, x, begin, end);
    start_(totals, count);
    if (begin == end) return;
    int64_t remaining = end - begin;
    const int64_t first_run = begin < run_length_ ? 0 : begin / run_length_;
    const int64_t last_run = end <= run_length_ ? 0 : (end - 1) / run_length_;
    int64_t skipped = begin - first_run * run_length_;
    runs_.for_each(first_run, last_run + 1, [&](const auto& run) {
      const int64_t length = std::min(run_length_ - skipped, remaining);
      fold_(totals, x + (run[kX] + skipped * step_) * size_, {count, stride_, length, step_});
      remaining -= length;
      skipped = 0;
    });
  }

 private:
  [[gnu::noinline]] void fold_halves(void* totals, int64_t count, const char* x, int64_t begin,
                                     int64_t end) const {
    const int64_t middle = begin + ceil_div(end - begin, 2 * block_) * block_;
    alignas(64) char others[kTotalsBytes];
    fold(totals, count, x, begin, middle);
    fold(others, count, x, middle, end);
    merge_(totals, others, {count, 1, 1, 0});
  }

  Walk<1> runs_;
  int64_t run_length_;
  int64_t step_;
  int64_t stride_;
  int64_t size_;
  int64_t block_;
  decltype(ReduceLoops::start) start_;
  Fold fold_;
  Fold merge_;
};

// How many totals one tile holds.
int64_t tile_width(const Layout& layout, DType total_dtype) {
  int64_t width = kTotalsBytes / size_of(total_dtype);
  if (layout.by_rows) width = std::min(width, kTaskElements / std::max<int64_t>(layout.along.extent, 1));
  return std::max<int64_t>(std::min(width, layout.across.extent), 1);
}

// How many reduced elements one task takes for each of its totals.
int64_t chunk_length(const Layout& layout, DType total_dtype) {
  const int64_t elements = positions(layout.kept) * layout.across.extent * layout.length();
  const int64_t per_task = std::clamp(elements / kWantedTasks, 2 * kTaskElements, kLongestTask);
  return round_up(per_task / tile_width(layout, total_dtype), kColumnBlock);
}

// Reduces each chunk of x to an element of y.
class Pass {
 public:
  // The layout's kept axes include that of the chunks, if there are several.
  Pass(const Layout& layout, int64_t chunk, const std::string& op, DType x_dtype, DType y_dtype,
       bool distinct)
      : reducer_(layout, op, x_dtype),
        length_(layout.length()),
        chunk_(std::min(chunk, length_)),
        x_size_(size_of(x_dtype)),
        y_size_(size_of(y_dtype)),
        y_stride_(layout.across.strides[kY]) {
    finish_ = reduce_loops(op, y_dtype).finish;
    const TiledAxis columns{layout.across, tile_width(layout, compute_dtype(y_dtype))};
    tiles_ = Tiles<kOffsets>(layout.kept, Tiles<kOffsets>::single_row(), columns, chunk_, distinct);
  }

  void run(const char* x, char* y) const {
    tiles_.for_each([=, this](const Tile<kOffsets>& tile) {
      alignas(64) char totals[kTotalsBytes];
      const int64_t first = tile.offsets[kFirst];
      reducer_.fold(totals, tile.columns, x + tile.offsets[kX] * x_size_, first,
                    std::min(first + chunk_, length_));
      finish_(y + tile.offsets[kY] * y_size_, y_stride_, totals, tile.columns);
    });
  }

 private:
  Reducer reducer_;
  int64_t length_;
  int64_t chunk_;
  int64_t x_size_;
  int64_t y_size_;
  int64_t y_stride_;
  decltype(ReduceLoops::finish) finish_;
  Tiles<kOffsets> tiles_;
};

Layout layout_of(const Operand& x, const Operand& y, const std::string& op) {
  Axes kept, reduced;
  const bool empty = x.elements() == 0;  // then its strides need not lead anywhere
  for (int axis = 0; axis < x.rank(); ++axis) {
    Axes& group = x.shape[axis] == y.shape[axis] ? kept : reduced;
    group.push_back({x.shape[axis], {empty ? 0 : x.strides[axis], &group == &kept ? y.strides[axis] : 0, 0}});
  }
  // Replicas add in rank order by reducing a short outer axis, however few elements each contributes.
  const bool outer = x.rank() <= 1 || x.shape.back() == y.shape.back();
  return Layout(kept, reduced, rounds(op, x.dtype) && outer && positions(reduced) <= kColumnBlock);
}

class Reduce : public Kernel {
 public:
  Reduce(const Operand& x, const Operand& y, const std::string& op) : x_(x), y_(y) {
    Layout layout = layout_of(x, y, op);
    const DType total_dtype = compute_dtype(x.dtype);
    const int64_t chunk = chunk_length(layout, total_dtype), chunks = ceil_div(layout.length(), chunk);
    if (chunks <= 1 || y.elements() == 0) {
      first_.emplace(layout, chunk, op, x.dtype, y.dtype, has_distinct_elements(y));
      return;
    }
    // The chunks' totals lie in scratch memory, as one dense copy of the kept axes per chunk.
    Axes from_partials;
    int64_t dense = 1;
    const auto redirect = [&](Axis& axis) {
      from_partials.push_back({axis.extent, {dense, axis.strides[kY], 0}});
      axis.strides[kY] = dense;
      dense *= axis.extent;
    };
    redirect(layout.across);
    std::for_each(layout.kept.rbegin(), layout.kept.rend(), redirect);
    layout.kept.insert(layout.kept.begin(), {chunks, {0, dense, chunk}});
    partial_bytes_ = chunks * dense * size_of(total_dtype);
    first_.emplace(layout, chunk, op, x.dtype, total_dtype, true);
    second_.emplace(Layout(from_partials, {{chunks, {dense, 0, 0}}}, false), chunks, op, total_dtype, y.dtype,
                    has_distinct_elements(y));
  }

  void run(Slots slots) const override {
    if (!second_) return first_->run(x_.data(slots), y_.data(slots));
    thread_local Scratch scratch;
    char* partials = scratch.reserve<char>(partial_bytes_);
    first_->run(x_.data(slots), partials);
    second_->run(partials, y_.data(slots));
  }

 private:
  Operand x_;
  Operand y_;
  std::optional<Pass> first_;
  std::optional<Pass> second_;
  int64_t partial_bytes_ = 0;
};

std::unique_ptr<Kernel> make_reduce(const KernelSpec& spec) {
  require_reads(spec, 1);
  const Operand &x = spec.reads[0], &y = spec.writes[0];
  require(x.rank() == y.rank() && x.dtype == y.dtype, "x and y must have one rank and dtype");
  for (int axis = 0; axis < x.rank(); ++axis) {
    require(y.shape[axis] == x.shape[axis] || y.shape[axis] == 1, "each axis of y must have x's size or 1");
  }
  return std::make_unique<Reduce>(x, y, spec.attribute<std::string>("op"));
}

const KernelRegistration registration("reduce", make_reduce);

}  // namespace
}  // namespace popxl
