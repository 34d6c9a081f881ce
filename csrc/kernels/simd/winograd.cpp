// Winograd's transforms. Each applies a small matrix to the columns of a square, and then to its rows.
//
// The matrices evaluate and interpolate polynomials at a few points. They hold integers, and one division
// comes last, so small integers give exact results.
#include "kernels/simd/gemm_lanes.h"
#include "kernels/winograd_loops.h"

namespace popxl::POPXL_ISA {
namespace {

// As fractions, of which a tile takes two more than its side. -1/2 loses fewer bits than -2 would.
constexpr int kPoints[][2] = {{0, 1}, {1, 1}, {-1, 1}, {1, 0}, {2, 1}, {-1, 2}};

struct Transform {
  int rows, columns;
  int at[6][6] = {};
  int divisor = 1;

  // The term from which a row's sum starts: one that needs no multiplication, if there is one.
  constexpr int first_term(int row) const {
    int first = 0;
    for (int column = columns - 1; column >= 0; --column) {
      if (at[row][column] == 1 || (at[row][column] != 0 && at[row][first] != 1)) first = column;
    }
    return first;
  }
};

constexpr Transform evaluation(int points, int terms) {
  Transform made{points, terms};
  for (int i = 0; i < points; ++i) {
    for (int power = 0; power < terms; ++power) {
      made.at[i][power] = 1;
      for (int k = 0; k < terms - 1; ++k) made.at[i][power] *= kPoints[i][k < power ? 0 : 1];
    }
  }
  return made;
}

// Each row is the polynomial that vanishes at all the other points.
constexpr Transform interpolation(int points) {
  Transform made{points, points};
  for (int i = 0; i < points; ++i) {
    int* terms = made.at[i];
    terms[0] = 1;
    for (int other = 0; other < points; ++other) {
      const int p = kPoints[other][0], q = kPoints[other][1], sign = p > 0 ? -1 : 1;
      for (int k = points - 1; other != i && k >= 0; --k)
        terms[k] = sign * ((k > 0 ? q * terms[k - 1] : 0) - p * terms[k]);
    }
  }
  return made;
}

constexpr int common_denominator(int points) { return points == 4 ? 2 : points == 5 ? 6 : 30; }

// The filters take the scale that each of those polynomials lacks.
constexpr Transform scaled_evaluation(int points) {
  Transform made = evaluation(points, 3);
  const Transform powers = evaluation(points, points), polynomials = interpolation(points);
  for (int i = 0; i < points; ++i) {
    int value = 0;
    for (int k = 0; k < points; ++k) value += polynomials.at[i][k] * powers.at[i][k];
    for (int k = 0; k < 3; ++k) made.at[i][k] *= common_denominator(points) / value;
  }
  return made;
}

constexpr Transform back_from(const Transform& given) {
  Transform made{given.columns, given.rows};
  for (int i = 0; i < given.rows; ++i) {
    for (int k = 0; k < given.columns; ++k) made.at[k][i] = given.at[i][k];
  }
  made.divisor = common_denominator(given.rows) * common_denominator(given.rows);
  return made;
}

template <int kSide>
struct Transforms {
  static constexpr Transform kFromPatch = interpolation(kSide + 2), kFromTile = evaluation(kSide + 2, kSide),
                             kFromFilter = scaled_evaluation(kSide + 2), kToTile = back_from(kFromTile),
                             kToFilter = back_from(kFromFilter);
};

template <const Transform& kT, int kRow, int kColumn = 0>
POPXL_INLINE Floats plus_terms(Floats sum, const Floats* values) {
  if constexpr (kColumn == kT.columns) {
    return sum;
  } else {
    constexpr int kFactor = kColumn == kT.first_term(kRow) ? 0 : kT.at[kRow][kColumn];
    if (kFactor == 1) sum += values[kColumn];
    if (kFactor == -1) sum -= values[kColumn];
    if (kFactor * kFactor > 1) sum = multiply_add(splat(kFactor), values[kColumn], sum);
    return plus_terms<kT, kRow, kColumn + 1>(sum, values);
  }
}

// Calls take(row, that row of the matrix times the values) for each row.
template <const Transform& kT, int kRow = 0, class Take>
POPXL_INLINE void apply(const Floats* values, Take take) {
  constexpr int kFirst = kT.first_term(kRow);
  take(kRow, plus_terms<kT, kRow>(values[kFirst] * static_cast<float>(kT.at[kRow][kFirst]), values));
  if constexpr (kRow + 1 < kT.rows) apply<kT, kRow + 1>(values, take);
}

// `read` and `write` take a position. The result is NaN where one that it divides is not finite, or else
// zero.
template <const Transform& kT, class Read, class Write>
POPXL_INLINE Floats transform_square(Read read, Write write) {
  Floats rows[kT.rows][kT.columns], faults{};
#pragma GCC unroll 6
  for (int column = 0; column < kT.columns; ++column) {
    Floats values[kT.columns];
#pragma GCC unroll 6
    for (int row = 0; row < kT.columns; ++row) values[row] = read(row * kT.columns + column);
    apply<kT>(values, [&](int row, Floats made) __attribute__((always_inline)) { rows[row][column] = made; });
  }
#pragma GCC unroll 6
  for (int row = 0; row < kT.rows; ++row) {
    Floats total{};
    apply<kT>(rows[row], [&](int column, Floats made) __attribute__((always_inline)) {
      total = column == 0 ? made : total + made;
      write(row * kT.rows + column, made / static_cast<float>(kT.divisor));
    });
    if (kT.divisor != 1) faults += total - total;
  }
  return faults;
}

// Walks the positions of a square in the order of `transform_square`, so that no address waits in a register.
struct Cursor {
  float* at;

  POPXL_INLINE float* step(int64_t stride) {
    float* const here = at;
    at = reinterpret_cast<float*>(reinterpret_cast<uintptr_t>(at) + stride * sizeof(float));
    asm("" : "+r"(at));
    return here;
  }
};

template <int kSize>
struct Reader {
  Cursor cursor;
  int64_t stride;

  POPXL_INLINE Floats operator()(int position) {
    return load(cursor.step(stride * (position / kSize + 1 < kSize ? kSize : 1 - kSize * (kSize - 1))));
  }
};

struct Writer {
  Cursor cursor;
  int64_t stride;

  POPXL_INLINE void operator()(int, Floats values) { store(cursor.step(stride), values); }
};

// The address of each pixel of a square of the image, or `outside`.
template <int kSize, class T>
POPXL_INLINE void locate(const TileLine& line, int64_t left, T* outside, T* (&pixels)[kSize * kSize]) {
  const int64_t pixel_stride = line.pixel_stride;
  for (int row = 0; row < kSize; ++row) {
    const int64_t y = line.top + row, first = y * line.row_stride + left * pixel_stride;
    const uint64_t width = y >= 0 && y < line.height ? line.width : 0;
#pragma GCC unroll 6
    for (int column = 0; column < kSize; ++column) {
      const bool inside = static_cast<uint64_t>(left + column) < width;
      pixels[row * kSize + column] =
          inside ? reinterpret_cast<T*>(line.image) + (first + column * pixel_stride) : outside;
    }
  }
}

template <const Transform& kT, class T>
void from_image(const TileLine& line, Squares target) {
  constexpr int kSize = kT.columns, kSide = kT.rows - 2;
  alignas(64) static constexpr float kZeros[TileLine::kMaxChannels] = {};
  const int64_t whole = line.channels / kLanes * kLanes;
  for (int64_t tile = 0; tile < line.tiles; ++tile) {
    const T* pixels[kSize * kSize];
    locate<kSize>(line, line.left + tile * kSide, reinterpret_cast<const T*>(kZeros), pixels);
    float* const square = target.data + tile * target.stride;
    for (int64_t at = 0; at < whole; at += kLanes) {
      asm("" : "+m"(pixels));  // or they are all copied to other places on the stack
      transform_square<kT>([&](int position)
                               __attribute__((always_inline)) { return load(pixels[position] + at); },
                           Writer{{square + at}, target.position_stride});
    }
    if (whole == line.channels) continue;
    float rest[kSize * kSize][kLanes];
#pragma GCC unroll 1
    for (int i = 0; i < kSize * kSize; ++i)
      store(rest[i], load_lanes(pixels[i] + whole, line.channels - whole));
    transform_square<kT>([&](int position) __attribute__((always_inline)) { return load(rest[position]); },
                         Writer{{square + whole}, target.position_stride});
  }
}

template <const Transform& kT>
bool to_image(Squares source, const TileLine& line) {
  constexpr int kSide = kT.rows;
  float unused[TileLine::kMaxChannels];
  Floats faults{};
  for (int64_t tile = 0; tile < line.tiles; ++tile) {
    float* pixels[kSide * kSide];
    locate<kSide>(line, line.left + tile * kSide, unused, pixels);
    for (int64_t at = 0; at < line.channels; at += kLanes) {
      faults += transform_square<kT>(
          Reader<kT.columns>{{source.data + tile * source.stride + at}, source.position_stride},
          [&](int position, Floats values)
              __attribute__((always_inline)) { store(pixels[position] + at, values); });
    }
  }
  return sum_lanes(faults) == 0;
}

template <const Transform& kT>
bool transform_squares(Squares source, int64_t count, int64_t length, Squares target) {
  Floats faults{};
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t at = 0; at < length; at += kLanes) {
      faults += transform_square<kT>(
          Reader<kT.columns>{{source.data + i * source.stride + at}, source.position_stride},
          Writer{{target.data + i * target.stride + at}, target.position_stride});
    }
  }
  return sum_lanes(faults) == 0;
}

// Nine is odd, so the values of one tap all lie in different lanes, and blending gathers them.
template <class T>
void split_taps(const Matrix& source, int64_t count, int64_t length, Squares taps) {
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t at = 0; at < length; at += kLanes) {
      const T* first = reinterpret_cast<const T*>(source.data) + i * source.row_stride + 9 * at;
      Floats given[9];
#pragma GCC unroll 9
      for (int k = 0; k < 9; ++k) given[k] = load(first + k * kLanes);
#pragma GCC unroll 9
      for (int tap = 0; tap < 9; ++tap) {
        const Ints lane = lane_numbers();
        Floats blend = given[0];
#pragma GCC unroll 9
        for (int k = 1; k < 9; ++k)
          blend = pick_lanes(blend, given[k], lane + (((lane + k * kLanes) % 9 == tap) & kLanes));
        store(taps.data + i * taps.stride + tap * taps.position_stride + at,
              pick_lanes(blend, blend, (9 * lane + tap) % kLanes));
      }
    }
  }
}

template <int kSide, class T>
WinogradLoops loops_for() {
  using M = Transforms<kSide>;
  return {from_image<M::kFromPatch, T>,
          from_image<M::kFromTile, T>,
          to_image<M::kToTile>,
          [](Squares taps, int64_t count, int64_t length, Squares target) {
            transform_squares<M::kFromFilter>(taps, count, length, target);
          },
          transform_squares<M::kToFilter>,
          split_taps<T>};
}

}  // namespace

WinogradLoops winograd_loops(int side, DType dtype) {
  return visit_vector_float(dtype, [side]<class T>(T) {
    return side == 2 ? loops_for<2, T>() : side == 3 ? loops_for<3, T>() : loops_for<4, T>();
  });
}

}  // namespace popxl::POPXL_ISA
