// The micro-kernel, which keeps a tile of the product in registers.
#include "kernels/simd/half_sums.h"

namespace popxl::POPXL_ISA {
namespace {

// Three quarters of the registers hold sums. The rest hold a row of b and an element of a.
constexpr int kTileRows = 6, kTileVectors = kRegisters / 8, kPanelWidth = kTileVectors * kLanes;

constexpr int kPrefetchDistance = 256;  // floats of b that are fetched ahead from L2
constexpr int64_t kBurstDepth = 32;     // steps of the depth between bursts of prefetches

// Issues a list of prefetches in equal bursts.
class Prefetcher {
 public:
  Prefetcher(const Prefetches& prefetches, int64_t bursts)
      : area_(prefetches.areas),
        remaining_(prefetches.lines),
        burst_(remaining_ ? remaining_ / bursts + 1 : 0) {}

  bool finished() const { return remaining_ == 0; }

  POPXL_INLINE void burst() {
    int64_t count = burst_ < remaining_ ? burst_ : remaining_;
    remaining_ -= count;
    while (count > 0) {
      if (lines_left_ == 0) start_run();
      const int64_t lines = count < lines_left_ ? count : lines_left_;
      count -= lines;
      lines_left_ -= lines;
      uintptr_t line = address_;
      for (address_ += lines * Prefetches::kLineBytes; line != address_; line += Prefetches::kLineBytes) {
        __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
      }
    }
  }

 private:
  POPXL_INLINE void start_run() {
    if (run_ == area_->count) {
      ++area_;
      run_ = 0;
    }
    address_ = area_->address + run_++ * area_->stride;
    lines_left_ = area_->lines;
  }

  const Prefetches::Runs* area_;
  int64_t run_ = 0;
  uintptr_t address_ = 0;
  int64_t lines_left_ = 0;  // in this run
  int64_t remaining_;
  int64_t burst_;
};

struct Tile {
  const float* a;
  int64_t a_row_stride;
  int64_t a_column_stride;
  const float* b;
  int64_t b_stride;
  int64_t panel_stride;
  float* c;
  int64_t c_stride;
  int64_t depth;
  int last_lanes;  // how much of each row's last vector lies inside c
  bool add;
};

// Calls visit(sum, its place in c, how many of its lanes lie inside c) for each vector of the tile.
template <int kRows, int kVectors, class Visit>
POPXL_INLINE void for_each_sum(Floats (&sums)[kRows][kVectors], const Tile& tile, int last_lanes,
                               Visit visit) {
  const int64_t stride = tile.c_stride;
  float* c = tile.c;
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row, c += stride) {
    asm volatile("" : "+r"(c));  // or every address is worked out before the main loop, and spilled
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v)
      visit(sums[row][v], c + v * kLanes, v + 1 < kVectors ? kLanes : last_lanes);
  }
}

template <int kRows, int kVectors>
POPXL_INLINE void store_tile(Floats (&sums)[kRows][kVectors], const Tile& tile, int last_lanes) {
  if (tile.add) {
    for_each_sum(sums, tile, last_lanes, [](Floats& sum, float* c, int lanes) __attribute__((always_inline)) {
      sum += load_lanes(c, lanes);
    });
  }
  for_each_sum(sums, tile, last_lanes, [](Floats& sum, float* c, int lanes) __attribute__((always_inline)) {
    store_lanes(c, sum, lanes);
  });
}

template <int kVectors>
POPXL_INLINE void load_row(Floats (&row)[kVectors], const float* b) {
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) {
    row[v] = load(b + v * kLanes);
    if (v * kLanes % 16 == 0) __builtin_prefetch(b + v * kLanes + kPrefetchDistance);
  }
}

[[maybe_unused]] POPXL_INLINE void accumulate(Floats& sum, Floats a, Floats b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  asm volatile("vfmadd231ps %1, %2, %0" : "+x"(sum) : "x"(a), "x"(b));  // or sums wander between registers
#else
  sum = multiply_add(a, b, sum);
#endif
}

template <int kRows, int kVectors>
POPXL_INLINE void add_outer_product(Floats (&sums)[kRows][kVectors], const float* a, int64_t a_stride,
                                    const float* b) {
  Floats b_row[kVectors];
  load_row(b_row, b);
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
    const Floats factor = splat(a[row * a_stride]);
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) sums[row][v] = multiply_add(factor, b_row[v], sums[row][v]);
  }
}

// A core that another thread shares runs out of instruction slots before it runs out of multipliers. So where
// both operands are contiguous, this takes most of the steps with nothing between their loads and products.
template <int kRows, int kVectors>
POPXL_INLINE void add_unrolled(Floats (&sums)[kRows][kVectors], const float*& a, int64_t a_stride,
                               const float*& b, int64_t& steps) {
  constexpr int kUnroll = 4;
  int64_t bytes[] = {0, a_stride * 4, a_stride * 8};  // from the first row to two more, and from the fourth
  asm("" : "+r"(bytes[1]), "+r"(bytes[2]));
  const float *fourth = a + 3 * a_stride, *end = b + steps / kUnroll * kUnroll * kPanelWidth;
  for (steps %= kUnroll; b != end; a += kUnroll, fourth += kUnroll, b += kUnroll * kPanelWidth) {
#pragma GCC unroll 4
    for (int step = 0; step < kUnroll; ++step) {
      asm volatile(""
                   : "+r"(a), "+r"(fourth));  // or every address is worked out before the loop, and spilled
      Floats b_row[kVectors];
      load_row(b_row, b + step * kPanelWidth);
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
        const char* start = reinterpret_cast<const char*>(row < 3 ? a : fourth) + bytes[row % 3];
        const Floats factor = splat(reinterpret_cast<const float*>(start)[step]);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) accumulate(sums[row][v], factor, b_row[v]);
      }
    }
  }
}

// `count` tiles side by side. Only a single tile can be `kRagged`, with a last vector that is not whole.
template <int kRows, int kVectors, bool kRagged>
void multiply_tiles(const Tile& shape, const float* first_a, const float* first_b, float* first_c,
                    int64_t count, Prefetcher& prefetcher) {
  // A tile that came by value would be copied through memory, which waits for the last tile's stores.
  Tile tile = shape;
  tile.a = first_a, tile.b = first_b, tile.c = first_c;
  const int64_t a_row_stride = tile.a_row_stride, a_step = tile.a_column_stride, b_stride = tile.b_stride;
  for (; count > 0; --count, tile.b += tile.panel_stride, tile.c += kPanelWidth) {
    Floats sums[kRows][kVectors] = {};
    if (tile.depth > kBurstDepth) {
      for_each_sum(sums, tile, kLanes,
                   [](Floats&, float* c, int) __attribute__((always_inline)) { __builtin_prefetch(c); });
    }
    const float *a = tile.a, *b = tile.b;
    for (int64_t remaining = tile.depth; remaining > 0;) {
      int64_t steps = remaining;
      if (!prefetcher.finished()) {
        steps = remaining < kBurstDepth ? remaining : kBurstDepth;
        prefetcher.burst();
      }
      remaining -= steps;
      if constexpr (kLanes == 8 && kRows >= 5 && !kRagged) {
        if (a_step == 1 && b_stride == kPanelWidth) add_unrolled(sums, a, a_row_stride, b, steps);
        if (steps == 0) continue;
      }
      do {
        add_outer_product(sums, a, a_row_stride, b);
        a += a_step;
        b += b_stride;
      } while (--steps != 0);
    }
    store_tile(sums, tile, kRagged ? tile.last_lanes : kLanes);
  }
}

using TileFunction = void (*)(const Tile&, const float*, const float*, float*, int64_t, Prefetcher&);

template <bool kRagged, int kRows = kTileRows, int kVectors = kTileVectors>
POPXL_INLINE TileFunction tile_function(int64_t rows, int64_t vectors) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return tile_function<kRagged, kRows - 1, kVectors>(rows, vectors);
  }
  if constexpr (kRagged && kVectors > 1) {
    if (vectors < kVectors) return tile_function<kRagged, kRows, kVectors - 1>(rows, vectors);
  }
  return multiply_tiles<kRows, kVectors, kRagged>;
}

// A tile of one or two rows has too few sums to hide the adder's latency, so the last two tiles share evenly.
int64_t next_tile_rows(int64_t remaining) {
  if (remaining <= kTileRows) return remaining;
  return remaining < 2 * kTileRows ? (remaining + 1) / 2 : kTileRows;
}

// One tile with float16 running sums, whose first sum takes the noise at `position`.
template <int kRows, int kVectors>
__attribute__((noinline)) void multiply_in_half(Tile tile, const HalfSums& half, uint32_t position,
                                                Prefetcher& prefetcher) {
  const int64_t a_row_stride = tile.a_row_stride, a_step = tile.a_column_stride, b_stride = tile.b_stride;
  const float *a = tile.a, *b = tile.b;
  const uint32_t* offset = half.offsets;
  Floats running[kRows][kVectors];
  int64_t left_in_share = 0;
  for (int64_t left = tile.depth; left > 0;) {
    if (!prefetcher.finished()) prefetcher.burst();
    const bool starts_share = left_in_share == 0;
    if (starts_share) left_in_share = lesser(half.share, left);
    int64_t steps = lesser(left_in_share, HalfSums::kBlock);
    left -= steps, left_in_share -= steps;
    Floats sums[kRows][kVectors] = {};
    do {
      add_outer_product(sums, a, a_row_stride, b);
      a += a_step;
      b += b_stride;
    } while (--steps != 0);
    const auto for_each_vector = [&](auto visit) __attribute__((always_inline)) {
#pragma GCC unroll 32
      for (int i = 0; i < kRows * kVectors; ++i)
        visit(sums[i / kVectors][i % kVectors], i / kVectors, i % kVectors);
    };
    asm volatile("" : "+m"(running));  // or they take the sums' registers
    if (!starts_share) {
      for_each_vector([&](Floats& sum, int row, int v)
                          __attribute__((always_inline)) { sum += running[row][v]; });
    }
    if (__builtin_expect(half.saturate, false)) {
      for_each_vector([](Floats& sum, int, int) __attribute__((always_inline)) { sum = saturated(sum); });
    }
    if (offset) {
      const uint32_t first = *offset++ * half.offset_step + position;
      for_each_vector([&](Floats& sum, int row, int v) __attribute__((always_inline)) {
        sum = dithered(sum, noise_at(half, first + row * half.row_step) + v * kLanes);
      });
    }
    for_each_vector([](Floats& sum, int, int) __attribute__((always_inline)) { sum = as_float16(sum); });
    if (left_in_share > 0) {
      for_each_vector([&](Floats& sum, int row, int v)
                          __attribute__((always_inline)) { running[row][v] = sum; });
      continue;
    }
    store_tile(sums, tile, tile.last_lanes);
    tile.add = true;
  }
}

// A tile of this width if the columns need all its vectors, and then narrower ones.
template <int kRows, int kVectors = kTileVectors>
void multiply_panel_in_half(Tile tile, int64_t columns, const HalfSums& half, uint32_t position,
                            Prefetcher& prefetcher) {
  constexpr int kWidth = kVectors * kLanes;
  if (columns > kWidth - kLanes) {
    tile.last_lanes = lesser(columns, kWidth) - (kWidth - kLanes);
    multiply_in_half<kRows, kVectors>(tile, half, position, prefetcher);
    tile.b += kWidth, tile.c += kWidth, position += kWidth, columns -= kWidth;
  }
  if constexpr (kVectors > 1) {
    if (columns > 0) multiply_panel_in_half<kRows, kVectors / 2>(tile, columns, half, position, prefetcher);
  }
}

// Tiles come in few sizes here, since each is much code.
void multiply_in_half(const Extents& size, const Matrix& a, const Panels& b, FloatRows c, bool add,
                      const Prefetches& prefetches, const HalfSums& half) {
  const int64_t panels = (size.columns + kPanelWidth - 1) / kPanelWidth;
  Prefetcher prefetcher(prefetches, (size.rows + kTileRows - 1) / kTileRows * panels *
                                        ((size.depth + HalfSums::kBlock - 1) / HalfSums::kBlock));
  for (int64_t row = 0, rows; row < size.rows; row += rows) {
    rows = size.rows - row >= kTileRows ? kTileRows : lesser(size.rows - row, 2);
    const auto multiply_panel = rows == kTileRows ? multiply_panel_in_half<kTileRows>
                                : rows == 2       ? multiply_panel_in_half<2>
                                                  : multiply_panel_in_half<1>;
    for (int64_t panel = 0, column = 0; panel < panels; ++panel, column += kPanelWidth) {
      multiply_panel({reinterpret_cast<const float*>(a.data) + row * a.row_stride, a.row_stride,
                      a.column_stride, b.data + panel * b.panel_stride, b.row_stride, b.panel_stride,
                      c.data + row * c.stride + column, c.stride, size.depth, kLanes, add},
                     lesser(size.columns - column, kPanelWidth), half,
                     half.position + row * half.row_step + column, prefetcher);
    }
  }
}

void multiply_each(const Batch& batch, const Extents& size, const Matrix& a, const Panels& b, FloatRows c,
                   bool add, const Prefetches& prefetches) {
  const int64_t tiles =
      (size.rows + kTileRows - 1) / kTileRows * ((size.columns + kPanelWidth - 1) / kPanelWidth);
  Prefetcher prefetcher(prefetches, batch.count * tiles * ((size.depth + kBurstDepth - 1) / kBurstDepth));
  const int64_t panels = size.columns / kPanelWidth;
  const int rest = size.columns % kPanelWidth, vectors = (rest + kLanes - 1) / kLanes;
  const Tile shape{nullptr,
                   a.row_stride,
                   a.column_stride,
                   nullptr,
                   b.row_stride,
                   b.panel_stride,
                   nullptr,
                   c.stride,
                   size.depth,
                   rest - (vectors - 1) * kLanes,
                   add};
  for (int64_t i = 0; i < batch.count; ++i) {
    const float* right = b.data + i * batch.b_stride;
    for (int64_t row = 0, rows; row < size.rows; row += rows) {
      rows = next_tile_rows(size.rows - row);
      const float* left = reinterpret_cast<const float*>(a.data) + i * batch.a_stride + row * a.row_stride;
      float* sums = c.data + i * batch.c_stride + row * c.stride;
      if (panels > 0) tile_function<false>(rows, kTileVectors)(shape, left, right, sums, panels, prefetcher);
      if (rest == 0) continue;
      tile_function<true>(rows, vectors)(shape, left, right + panels * b.panel_stride,
                                         sums + panels * kPanelWidth, 1, prefetcher);
    }
  }
}

void multiply(const Extents& size, const Matrix& a, const Panels& b, FloatRows c, bool add,
              const Prefetches& prefetches, const HalfSums& half) {
  if (half.share) return multiply_in_half(size, a, b, c, add, prefetches, half);
  multiply_each({}, size, a, b, c, add, prefetches);
}

}  // namespace

const TileLoops& tile_loops() {
  static constexpr TileLoops loops{kLanes, kTileRows, kPanelWidth, multiply, multiply_each};
  return loops;
}

}  // namespace popxl::POPXL_ISA
