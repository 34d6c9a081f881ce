#include "kernels/gemm_plan.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <limits>

namespace popxl {
namespace {

// Costs are in units of the time that the micro-kernel takes for one scalar multiply-add.
constexpr double kCopyCost = 2, kTransposeCost = 8, kGatherCost = 30, kFetchCost = 8;  // per element
constexpr double kBlockCost = 2000;
constexpr double kSerialCost = 600e3;   // a product that costs less gains nothing from a second thread
constexpr double kTaskCost = 4e6;       // smaller blocks are grouped up to this
constexpr int64_t kTasksPerThread = 8;  // with this many, uneven shares matter little

// Blocking for the micro-kernel.
constexpr int64_t kStepFloats = 64 * 1024;     // a step of b, which takes at most half of L2
constexpr int64_t kCompactFloats = 16 * 1024;  // an operand that spans no more is read in place
constexpr int64_t kBlockSide = 1024;
constexpr int64_t kPackedDepth = 256, kShortDepth = 16;
// Whole tiles, and whole cache lines for transposing. No more, so that what an epilogue streams fits L2 too.
constexpr int64_t kStripRows = 48;
constexpr int64_t kSharingRows = 96, kKeptFloats = 256 * 1024;
constexpr int64_t kFewRows = 24, kSomeRows = 192, kTallRows = 384, kNarrowColumns = 64;

// Blocking for the other two methods.
constexpr int64_t kThinDepth = 4096, kThinColumns = 4096, kThinFloats = 1 << 20;
constexpr int64_t kMaxCombinedRows = 4, kCombinedFloats = 16 * 1024;  // wide blocks read b in long runs

// Dividing the depth: the largest product, the most parts, and the shortest part for two of the methods.
constexpr int64_t kMaxPartialFloats = 64 * 1024, kMaxHalfPartials = 32 * 1024, kMaxParts = 8;
constexpr int64_t kTiledPart = 512, kCombinedPart = 128;

// The size of the fewest equal pieces, each a multiple of `unit`, that are about `limit` at most.
int64_t even_piece(int64_t total, int64_t limit, int64_t unit) {
  return std::min(total, round_up(ceil_div(total, ceil_div(total, limit)), unit));
}

double padded(int64_t extent) { return round_up(extent, tile_loops().lanes); }

double move_cost(const Matrix& matrix, int64_t rows, int64_t columns) {
  if (matrix.column_stride == 1) return kCopyCost * rows * padded(columns);
  if (matrix.row_stride == 1 && rows > 1) return kTransposeCost * padded(rows) * padded(columns);
  return kGatherCost * rows * columns;
}

// Whether `count` pieces, `stride` floats apart, stay in cache while they are read again and again.
bool compact(int64_t count, int64_t stride) { return std::abs(stride) <= kCompactFloats / count; }

bool must_pack_a(const GemmProblem& problem, GemmMethod method) {
  const Matrix& a = problem.a;
  if (needs_widening(a.dtype)) return true;
  if (a.column_stride == 1) return false;
  return method != GemmMethod::Tiles || !compact(std::min(problem.size.depth, kPackedDepth), a.column_stride);
}

bool b_is_compact(const GemmProblem& problem) {
  return compact(std::min(problem.size.depth, kPackedDepth), problem.b.row_stride);
}

// Widening a 16-bit b doubles what is read from memory, which only many rows hide.
bool can_cache_b(const GemmProblem& problem) {
  return problem.read_only_b && !problem.b_is_packed && problem.batches == 1 &&
         (!needs_widening(problem.b.dtype) || problem.size.rows > 2 * kFewRows);
}

// Few rows cannot repay packing a large row-major b. They take it in wide, short steps, as it lies in memory.
bool streams_b(const GemmProblem& problem) {
  return problem.size.rows <= kFewRows && problem.b.column_stride == 1 && !b_is_compact(problem) &&
         !problem.b_is_packed && !can_cache_b(problem);
}

bool must_pack_b(const GemmProblem& problem, GemmMethod method) {
  if (method != GemmMethod::Tiles || problem.b_is_packed) return false;
  return needs_widening(problem.b.dtype) || problem.b.column_stride != 1 ||
         !(b_is_compact(problem) || streams_b(problem));
}

// Packing a row-major b for a few dozen rows takes much of the time, and is quicker if it reads long runs.
bool packs_wide_steps(const GemmProblem& problem) {
  return problem.size.rows <= kSomeRows && problem.size.columns >= kPackedDepth &&
         problem.b.column_stride == 1 && must_pack_b(problem, GemmMethod::Tiles) && !can_cache_b(problem);
}

// A longer step passes over the product less often, but narrows the block, and a is packed for every block.
int64_t longest_step(const GemmProblem& problem, GemmMethod method) {
  if (method != GemmMethod::Tiles) return kThinDepth;
  if (streams_b(problem)) return kShortDepth;
  if (packs_wide_steps(problem)) return kPackedDepth / 2;
  if (problem.a.column_stride != 1 && must_pack_a(problem, method) && problem.size.depth > kPackedDepth)
    return std::clamp(kStepFloats / problem.size.columns / 16 * 16, kPackedDepth / 2, kPackedDepth);
  if (needs_widening(problem.a.dtype) || problem.a.column_stride != 1) return kPackedDepth;
  return (problem.size.columns <= kNarrowColumns ? 4 : 2) * kPackedDepth;
}

bool applies(const GemmProblem& problem, GemmMethod method) {
  if (method == GemmMethod::Tiles) return true;
  if (problem.share && problem.b.dtype != DType::Float16) return false;
  if (method == GemmMethod::DotColumns) {
    if (problem.share && problem.size.columns < tile_loops().lanes) return false;  // its lanes are columns
    return problem.b.row_stride == 1 && problem.size.rows <= ThinLoops::kMaxDottedRows;
  }
  return problem.b.column_stride == 1 && problem.size.rows <= (problem.share ? 2 : kMaxCombinedRows);
}

double arithmetic_cost(const Extents& size, GemmMethod method) {
  const double rows = size.rows, lanes = tile_loops().lanes;
  if (method == GemmMethod::DotColumns) return rows * size.columns * (1.1 * padded(size.depth) + 5 * lanes);
  if (method == GemmMethod::CombineRows) return 1.3 * rows * size.depth * padded(size.columns);
  // A tile with few sums waits for the adder, and one that is a single vector wide waits for loads.
  const double width = size.columns <= lanes ? 1.3 * lanes : padded(size.columns);
  return std::max(rows, 3.0) * size.depth * width;
}

// Of one batch, with its operands in cache.
double cost(const GemmProblem& problem, GemmMethod method) {
  if (!applies(problem, method)) return std::numeric_limits<double>::infinity();
  const auto [rows, depth, columns] = problem.size;
  double total = kBlockCost + arithmetic_cost(problem.size, method) + move_cost(problem.c, rows, columns);
  if (must_pack_a(problem, method))
    total += move_cost(problem.a, rows, depth) * ceil_div(columns, kStepFloats / kPackedDepth);
  // This counts a b that is cached too: where another method is nearly as fast, it saves that memory.
  if (must_pack_b(problem, method))
    total += move_cost(problem.b, depth, columns) / (problem.one_b ? problem.batches : 1);
  return total;
}

// A small result of a long sum is shared out by depth, so that no two threads read the same operands.
int64_t part_depth(const GemmProblem& problem, GemmMethod method, double total_cost) {
  const auto [rows, depth, columns] = problem.size;
  if (problem.share) {  // by nothing that a layout changes, so that the shares are added in one order
    const bool is_small = problem.batches * rows * columns <= kMaxHalfPartials;
    const int64_t part = round_up(std::max(kThinDepth, ceil_div(depth, kMaxParts)), problem.share);
    return is_small ? std::min(depth, part) : depth;
  }
  const bool combines = method == GemmMethod::CombineRows;
  if (total_cost < kSerialCost || problem.batches >= kMaxParts) return depth;
  if (problem.batches * rows * columns > (combines ? rows * kThinColumns : kMaxPartialFloats)) return depth;
  const int64_t shortest = combines ? kCombinedPart : method == GemmMethod::Tiles ? kTiledPart : kThinDepth;
  const uint64_t parts = std::clamp<int64_t>(depth / shortest, 1, kMaxParts);
  return even_piece(depth, ceil_div(depth, std::bit_floor(parts)), 16);
}

// The largest block that suits the caches.
Extents largest_block(const GemmProblem& problem, const BlockConfig& config, int64_t depth) {
  const Extents& size = problem.size;
  const TileLoops& tiles = tile_loops();
  int64_t columns = kThinColumns;
  if (config.method == GemmMethod::CombineRows && !problem.share) columns = kCombinedFloats / size.rows;
  if (config.method == GemmMethod::DotColumns)
    columns = std::clamp<int64_t>(kThinFloats / depth, 64, columns);
  if (config.method == GemmMethod::Tiles && !streams_b(problem))
    columns = std::clamp<int64_t>(kStepFloats / config.depth_step / (packs_wide_steps(problem) ? 2 : 1),
                                  kNarrowColumns, kBlockSide);
  return {even_piece(size.rows, kBlockSide, tiles.tile_rows), depth,
          even_piece(size.columns, columns, tiles.panel_width)};
}

int64_t count_blocks(const GemmProblem& problem, const Extents& block) {
  const Extents& size = problem.size;
  return problem.batches * ceil_div(size.rows, block.rows) * ceil_div(size.depth, block.depth) *
         ceil_div(size.columns, block.columns);
}

// The rows of blocks that share their b. If that takes several steps, each block fetches all of them again.
int64_t sharing_rows(const BlockConfig& config, const Extents& block) {
  return kSharingRows * (block.depth > config.depth_step ? 2 : 1);
}

// Whether several blocks would take the same part of b, and each thread could keep that.
bool can_share_b(const GemmProblem& problem, const BlockConfig& config, const Extents& block) {
  const bool fits = block.depth * block.columns <= kKeptFloats && block.columns >= tile_loops().panel_width;
  return config.method == GemmMethod::Tiles && (fits || !config.pack_b) &&
         (block.rows >= 2 * sharing_rows(config, block) || (problem.one_b && problem.batches > 1));
}

// Shrinks the block until the threads get even shares.
Extents share_out(const GemmProblem& problem, GemmMethod method, Extents block, int64_t threads) {
  const TileLoops& tiles = tile_loops();
  const Extents& size = problem.size;
  const auto shrunk = [](int64_t total, int64_t piece, int64_t unit) {
    return std::min(round_up(ceil_div(total, ceil_div(total, piece) + 1), unit),
                    round_up(piece, unit) - unit);
  };
  // A short sum mostly writes, and threads that write to the same rows take cache lines from each other.
  if (method == GemmMethod::Tiles && problem.batches < threads && 2 * size.depth <= size.rows) {
    block.rows = even_piece(size.rows, std::min(block.rows, ceil_div(size.rows, threads)), tiles.tile_rows);
  }
  // Threads are rarely equally fast, so tall blocks are cut further while they can repay packing b.
  while (threads > 1 && block.rows >= kTallRows && count_blocks(problem, block) < kTasksPerThread * threads) {
    block.rows = shrunk(size.rows, block.rows, tiles.tile_rows);
  }
  for (;;) {
    const int64_t blocks = count_blocks(problem, block);
    if (blocks >= kTasksPerThread * threads || blocks % threads == 0) return block;
    const bool rows_divide = method == GemmMethod::Tiles && block.rows > 2 * tiles.tile_rows;
    const bool columns_divide = block.columns > tiles.panel_width;
    if (rows_divide && (block.rows >= block.columns || !columns_divide)) {
      block.rows = shrunk(size.rows, block.rows, tiles.tile_rows);
    } else if (columns_divide) {
      block.columns = shrunk(size.columns, block.columns, tiles.panel_width);
    } else {
      return block;
    }
  }
}

GemmPlan plan_with(const GemmProblem& problem, bool transpose, GemmMethod method, int threads) {
  const Extents& size = problem.size;
  const double fetched = static_cast<double>(size.depth) * (size.rows + size.columns);
  const double total_cost = problem.batches * (cost(problem, method) + kFetchCost * fetched);
  const int64_t depth = part_depth(problem, method, total_cost);
  const int64_t step = longest_step(problem, method);
  const int64_t depth_step =
      problem.share ? std::min(depth, whole_shares(step, problem.share)) : even_piece(depth, step, 16);
  const BlockConfig config{
      .method = method,
      .pack_a = must_pack_a(problem, method),
      .pack_b = must_pack_b(problem, method),
      .prefetch = method == GemmMethod::Tiles &&
                  (cost(problem, method) >= kSerialCost || problem.batches * fetched > 4 * kStepFloats),
      .depth_step = depth_step,
      .strip_rows =
          size.rows * std::max(size.columns, depth_step) <= kCompactFloats ? size.rows : kStripRows};

  const int64_t useful_threads = std::clamp<double>(2 * total_cost / kSerialCost, 1, threads);
  Extents block = largest_block(problem, config, depth);
  const bool shares_b = can_share_b(problem, config, block);
  if (const int64_t rows = sharing_rows(config, block); shares_b && block.rows >= 2 * rows)
    block.rows = even_piece(size.rows, rows, config.strip_rows);
  block = share_out(problem, method, block, useful_threads);
  const int64_t blocks = count_blocks(problem, block);
  const int64_t tasks = std::clamp<double>(total_cost / kTaskCost, 1, blocks);
  return {transpose, config,
          block,     ceil_div(blocks, round_up(tasks, useful_threads)),
          shares_b,  config.pack_b && can_cache_b(problem)};
}

}  // namespace

GemmProblem transposed(const GemmProblem& problem) {
  const auto [rows, depth, columns] = problem.size;
  return {problem.batches,       {columns, depth, rows}, transposed(problem.b), transposed(problem.a),
          transposed(problem.c), problem.read_only_b,    problem.read_only_a,   problem.share,
          problem.one_b,         problem.one_a};
}

GemmPlan plan_gemm(const GemmProblem& problem, int threads) {
  if (problem.b_is_packed) return plan_with(problem, false, GemmMethod::Tiles, threads);
  const GemmProblem sides[] = {problem, transposed(problem)};
  double least = std::numeric_limits<double>::infinity();
  bool best_transpose = false;
  GemmMethod best_method = GemmMethod::Tiles;
  for (const bool transpose : {false, true}) {
    for (const GemmMethod method : {GemmMethod::Tiles, GemmMethod::CombineRows, GemmMethod::DotColumns}) {
      // The estimates are rough, so a near tie goes to the product as given.
      const double estimate = cost(sides[transpose], method) * (transpose ? 1.05 : 1);
      if (estimate >= least) continue;
      least = estimate;
      best_transpose = transpose;
      best_method = method;
    }
  }
  return plan_with(sides[best_transpose], best_transpose, best_method, threads);
}

}  // namespace popxl
