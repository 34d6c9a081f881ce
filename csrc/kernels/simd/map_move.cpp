// The map's loops that copy, count, choose and cast.
#include "kernels/simd/map_lanes.h"
#include "kernels/simd/transpose.h"

namespace popxl::POPXL_ISA {
namespace {

struct Pair {
  uint64_t halves[2];
};

template <class Element>
void copy_elements(const Place* places, const Wiring& wiring, Extent extent) {
  const Place target = places[wiring.target], source = places[wiring.args[0]];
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
  const CopyTile copy_tile = kSize == 2 ? transpose_loops().two_bytes : transpose_loops().four_bytes;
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

template <class Element, class Stored>
void copy(const Place* places, const Wiring& wiring, Extent extent) {
  using F = Raw<Stored>;
  using Keep = decltype([](Stored x) { return x; });
  constexpr int64_t kSize = sizeof(Element);
  const Place &target = places[wiring.target], &source = places[wiring.args[0]];
  if (target.column_stride == kSize && extent.columns > 1) {
    if (source.column_stride == kSize) return vector_loop<1, F, Keep, Reader<F>>(places, wiring, extent);
    if (source.column_stride == 0) return vector_loop<1, F, Keep, Reader<F, true>>(places, wiring, extent);
  }
  if (kSize > 1 && extent.rows > 1) {
    if (target.column_stride == kSize && source.row_stride == kSize)
      return transpose<kSize>(target, source, extent);
    if (target.row_stride == kSize && source.column_stride == kSize) {
      return transpose<kSize>(with_axes_swapped(target), with_axes_swapped(source),
                              {extent.columns, extent.rows});
    }
  }
  copy_elements<Element>(places, wiring, extent);
}

Loop copy_loop(int64_t size) {
  if (size == 1) return copy<uint8_t, Bytes>;
  if (size == 2) return copy<uint16_t, Halves>;
  if (size == 4) return copy<uint32_t, Words>;
  return size == 8 ? copy_elements<uint64_t> : copy_elements<Pair>;
}

void count_in_32_bits(const Place* places, const Wiring& wiring, Extent extent) {
  const Place target = places[wiring.target], index = places[wiring.args[0]];
  const auto step = static_cast<uint32_t>(index.column_stride);
  for (int64_t row = 0; row < extent.rows; ++row) {
    Words values =
        (Words)lane_numbers() * step + static_cast<uint32_t>(index.address + row * index.row_stride);
    int64_t to = target.address + row * target.row_stride, left = extent.columns;
    for (; left >= kLanes; left -= kLanes, to += sizeof values, values += step * kLanes) write(to, values);
    if (left > 0) write_first(to, values, static_cast<int>(left));
  }
}

void count_in_64_bits(const Place* places, const Wiring& wiring, Extent extent) {
  const Place target = places[wiring.target], index = places[wiring.args[0]];
  for (int64_t row = 0; row < extent.rows; ++row) {
    for (int64_t column = 0; column < extent.columns; ++column) {
      write(target.address + row * target.row_stride + column * 8,
            index.address + row * index.row_stride + column * index.column_stride);
    }
  }
}

template <class Stored>
Loop where_loop(unsigned scalars) {
  using F = IntegerFormat<Stored, Words>;
  using Choose = decltype([](Ints condition, Words a, Words b) { return condition ? a : b; });
  using Condition = Reader<BoolFormat>;
  if (scalars == 0) return vector_loop<1, F, Choose, Condition, Reader<F>, Reader<F>>;
  if (scalars == 2) return vector_loop<1, F, Choose, Condition, Reader<F, true>, Reader<F>>;
  if (scalars == 4) return vector_loop<1, F, Choose, Condition, Reader<F>, Reader<F, true>>;
  return nullptr;
}

// Truncates, with NaN as 0.
template <class To>
POPXL_INLINE typename To::Lanes saturate(Floats x) {
  using Lanes = typename To::Lanes;
  constexpr uint32_t kGreatest = ~0u >> (To::kSpareBits + To::kSigned);
  constexpr float kLimit = kGreatest + 1.0, kLeast = To::kSigned ? -kLimit : 0.0f;
  const Floats inside = x < kLimit ? at_least(x, splat(kLeast)) : Floats{};
  return x >= kLimit ? (Lanes)(Words{} + kGreatest) : __builtin_convertvector(inside, Lanes);
}

template <class To, class From>
POPXL_INLINE typename To::Lanes convert(typename From::Lanes x) {
  using Lanes = typename To::Lanes;
  if constexpr (__is_same(To, BoolFormat)) {
    return x != 0;
  } else if constexpr (__is_same(From, BoolFormat)) {
    return x ? Lanes{} + 1 : Lanes{};
  } else if constexpr (__is_same(typename From::Lanes, Floats) && !__is_same(Lanes, Floats)) {
    return saturate<To>(x);
  } else {
    return __builtin_convertvector(x, Lanes);
  }
}

// Returns visit(format), or null for a dtype that is too wide for a lane.
template <class Visit>
Loop visit_format(DType dtype, Visit visit) {
  // clang-format off
  switch (dtype) {
    case DType::Bool: return visit(BoolFormat{});
    case DType::Int8: return visit(IntegerFormat<Bytes, Ints>{});
    case DType::Int16: return visit(IntegerFormat<Halves, Ints>{});
    case DType::Int32: return visit(Int32Format{});
    case DType::UInt8: return visit(IntegerFormat<Bytes, Words>{});
    case DType::UInt16: return visit(IntegerFormat<Halves, Words>{});
    case DType::UInt32: return visit(UInt32Format{});
    case DType::Float8_143: return visit(Float8Format<3, 8>{});
    case DType::Float8_152: return visit(Float8Format<2, 16>{});
    case DType::Float16: return visit(Float16Format{});
    case DType::Float32: return visit(Float32Format{});
    default: return nullptr;
  }
  // clang-format on
}

template <class To, class From>
Loop cast_between() {
  constexpr bool has_float32 = __is_same(To, Float32Format) || __is_same(From, Float32Format);
  constexpr bool has_int32 = __is_same(To, Int32Format) || __is_same(From, Int32Format);
  constexpr bool has_float = __is_same(typename To::Lanes, Floats) || __is_same(typename From::Lanes, Floats);
  if constexpr (!__is_same(To, From) && (has_float ? has_float32 : has_int32)) {
    return unary<From, To>([](typename From::Lanes x) { return convert<To, From>(x); });
  }
  return nullptr;
}

Loop cast_loop(DType from, DType to) {
  return visit_format(from, [to]<class From>(From) {
    return visit_format(to, []<class To>(To) { return cast_between<To, From>(); });
  });
}

Loop find(const LoopKey& key) {
  const int64_t size = size_of(key.dtype);
  if (key.op == MapOp::Copy) return copy_loop(size);
  if (key.op == MapOp::Index) return size == 4 ? count_in_32_bits : count_in_64_bits;
  if (key.op == MapOp::Cast) return cast_loop(key.dtype, key.result);
  if (key.op != MapOp::Where || size > 4) return nullptr;
  if (size == 4) return where_loop<Words>(key.scalars);
  return size == 2 ? where_loop<Halves>(key.scalars) : where_loop<Bytes>(key.scalars);
}

}  // namespace

const LoopFinder& moving_loops() {
  static const LoopFinder finder = find;
  return finder;
}

}  // namespace popxl::POPXL_ISA
