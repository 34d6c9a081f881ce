// The map's loops that copy, count, choose and cast.
#include "kernels/simd/map_lanes.h"
#include "kernels/simd/transpose.h"

namespace popxl::POPXL_ISA {
namespace {

struct Pair {
  uint64_t halves[2];
};

template <class Element>
void copy_elements(const Place* places, const PlaceIndices& indices, Extent extent) {
  const Place target = places[indices.target], source = places[indices.args[0]];
  for (int64_t row = 0; row < extent.rows; ++row) {
    int64_t to = target.address + row * target.row_stride, from = source.address + row * source.row_stride;
#pragma GCC unroll 4
    for (int64_t left = extent.columns; left > 0; --left) {
      write(to, read<Element>(from));
      to += target.column_stride;
      from += source.column_stride;
    }
  }
}

template <class StoredVector>
struct Raw {
  using Stored = StoredVector;
  using Lanes = StoredVector;
  static POPXL_INLINE Lanes decode(Stored stored) { return stored; }
  static POPXL_INLINE Stored encode(Lanes lanes) { return lanes; }
};

// The source is adjacent down the rows, and the target along the columns.
template <int64_t kSize>
void transpose(const Place& target, const Place& source, Extent extent) {
  const CopyTile copy_tile = transpose_loop(kSize);
  const CopyStrides strides{target.row_stride / kSize, 1, 1, source.column_stride / kSize};
  // Far-apart columns may share a set of the cache, so only a few are read at a time.
  constexpr int64_t kStrip = 8;
  const bool in_strips = extent.rows >= kStrip && source.column_stride > target.row_stride;
  for (int64_t begin = 0, width; begin < extent.columns; begin += width) {
    width = in_strips && extent.columns - begin >= 2 * kStrip ? kStrip : extent.columns - begin;
    copy_tile(reinterpret_cast<char*>(target.address + begin * kSize),
              reinterpret_cast<const char*>(source.address + begin * source.column_stride), extent.rows,
              width, strides);
  }
}

Place with_axes_swapped(const Place& place) { return {place.address, place.column_stride, place.row_stride}; }

template <class Element>
void copy(const Place* places, const PlaceIndices& indices, Extent extent) {
  using F = Raw<Packed<Element>>;
  using Keep = decltype([](Packed<Element> x) { return x; });
  constexpr int64_t kSize = sizeof(Element);
  const Place &target = places[indices.target], &source = places[indices.args[0]];
  if (target.column_stride == kSize && extent.columns > 1) {
    if (source.column_stride == kSize) return vector_loop<1, F, Keep, Reader<F>>(places, indices, extent);
    if (source.column_stride == 0) return vector_loop<1, F, Keep, Reader<F, true>>(places, indices, extent);
  }
  if (kSize > 1 && extent.rows > 1) {
    if (target.column_stride == kSize && source.row_stride == kSize)
      return transpose<kSize>(target, source, extent);
    if (target.row_stride == kSize && source.column_stride == kSize) {
      return transpose<kSize>(with_axes_swapped(target), with_axes_swapped(source),
                              {extent.columns, extent.rows});
    }
  }
  copy_elements<Element>(places, indices, extent);
}

Loop copy_loop(int64_t size) {
  if (size == 1) return copy<uint8_t>;
  if (size == 2) return copy<uint16_t>;
  if (size == 4) return copy<uint32_t>;
  return size == 8 ? copy_elements<uint64_t> : copy_elements<Pair>;
}

void count_in_32_bits(const Place* places, const PlaceIndices& indices, Extent extent) {
  const Place target = places[indices.target], index = places[indices.args[0]];
  const auto step = static_cast<uint32_t>(index.column_stride);
  for (int64_t row = 0; row < extent.rows; ++row) {
    Words values =
        (Words)lane_numbers() * step + static_cast<uint32_t>(index.address + row * index.row_stride);
    int64_t to = target.address + row * target.row_stride, left = extent.columns;
    for (; left >= kLanes; left -= kLanes, to += sizeof values, values += step * kLanes) write(to, values);
    if (left > 0) write_first(to, values, static_cast<int>(left));
  }
}

void count_in_64_bits(const Place* places, const PlaceIndices& indices, Extent extent) {
  const Place target = places[indices.target], index = places[indices.args[0]];
  for (int64_t row = 0; row < extent.rows; ++row) {
    for (int64_t column = 0; column < extent.columns; ++column) {
      write(target.address + row * target.row_stride + column * 8,
            index.address + row * index.row_stride + column * index.column_stride);
    }
  }
}

template <class Bits>
Loop where_loop(unsigned scalars) {
  using F = Codec<Bits>;
  using Choose = decltype([](Ints condition, Words a, Words b) { return condition ? a : b; });
  using Condition = Reader<Codec<Bool>>;
  if (scalars == 0) return vector_loop<1, F, Choose, Condition, Reader<F>, Reader<F>>;
  if (scalars == 2) return vector_loop<1, F, Choose, Condition, Reader<F, true>, Reader<F>>;
  if (scalars == 4) return vector_loop<1, F, Choose, Condition, Reader<F>, Reader<F, true>>;
  return nullptr;
}

// Truncates, with NaN as 0.
template <class To, class Lanes = typename Codec<To>::Lanes>
POPXL_INLINE Lanes saturate(Floats x) {
  constexpr uint32_t kGreatest = ~0u >> (Codec<To>::kSpareBits + std::is_signed_v<To>);
  constexpr float kLimit = kGreatest + 1.0, kLowest = std::is_signed_v<To> ? -kLimit : 0.0f;
  const Floats inside = x < kLimit ? at_least(x, splat(kLowest)) : Floats{};
  return x >= kLimit ? (Lanes)(Words{} + kGreatest) : __builtin_convertvector(inside, Lanes);
}

template <class To, class From>
struct Convert {
  using Lanes = typename Codec<To>::Lanes;

  POPXL_INLINE Lanes operator()(typename Codec<From>::Lanes x) const {
    if constexpr (IsBool<To>) {
      return x != 0;
    } else if constexpr (IsBool<From>) {
      return x ? Lanes{} + 1 : Lanes{};
    } else if constexpr (IsInteger<To> && !IsInteger<From>) {
      return saturate<To>(x);
    } else {
      return __builtin_convertvector(x, Lanes);
    }
  }
};

// There are loops to and from float32, and between int32 and the other integers and bool.
template <class To, class From>
Loop cast_loop() {
  constexpr bool has_float = (kKindOf<To> | kKindOf<From>)&(kFloat8 | kVectorFloat);
  using Common = std::conditional_t<has_float, float, int32_t>;
  if constexpr (sizeof(To) <= 4 && sizeof(From) <= 4 &&
                std::is_same_v<To, Common> != std::is_same_v<From, Common>) {
    return vector_loop<1, Codec<To>, Convert<To, From>, Reader<Codec<From>>>;
  }
  return nullptr;
}

}  // namespace

Loop find_move_loop(const LoopKey& key) {
  const int64_t size = size_of(key.dtype);
  if (key.op == MapOp::Copy) return copy_loop(size);
  if (key.op == MapOp::Index) return size == 4 ? count_in_32_bits : count_in_64_bits;
  if (key.op == MapOp::Cast) {
    return visit_dtype(key.dtype, [&]<class From>(From) {
      return visit_dtype(key.result, []<class To>(To) { return cast_loop<To, From>(); });
    });
  }
  if (key.op != MapOp::Where || size > 4) return nullptr;
  if (size == 4) return where_loop<uint32_t>(key.scalars);
  return size == 2 ? where_loop<uint16_t>(key.scalars) : where_loop<uint8_t>(key.scalars);
}

}  // namespace popxl::POPXL_ISA
