// The `argsort` kernel. Each element becomes an unsigned entry, with a key that sorts as the value does above
// the 32 bits of its position. No two entries are equal, so every way of sorting them is stable.
#include <bit>

#include "kernels/combine.h"
#include "kernels/last_axis.h"
#include "runtime/scratch.h"

namespace popxl {
namespace {

constexpr int kPositionBits = 32;
constexpr int64_t kSortCost = 16;        // per element, in cheap elements
constexpr int64_t kLongestCounted = 32;  // rows up to this length are ranked by counting
constexpr int64_t kShortestRadix = 96;
constexpr int64_t kPartialRatio = 32;  // a heap pays when it keeps at most one element in this many

template <class T>
using EntryOf = std::conditional_t<sizeof(T) <= 4, uint64_t, __uint128_t>;

// Both zeros share a key, and all NaNs share the greatest.
template <class Key>
Key float_key(Key bits, Key infinity) {
  constexpr Key kSign = Key{1} << (8 * sizeof(Key) - 1);
  const Key magnitude = bits & (kSign - 1);
  const Key key = bits & kSign ? kSign - magnitude : kSign + magnitude;
  return magnitude > infinity ? std::numeric_limits<Key>::max() : key;
}

template <class T>
auto key_of(T value) {
  if constexpr (IsBool<T>) {
    return static_cast<uint8_t>(value.byte != 0);
  } else if constexpr (IsInteger<T>) {
    using Key = std::make_unsigned_t<T>;
    return static_cast<Key>(static_cast<Key>(value) ^ static_cast<Key>(std::numeric_limits<T>::min()));
  } else {
    using Key = std::conditional_t<sizeof(T) == 2, uint16_t, Wrapping<T>>;
    return float_key(std::bit_cast<Key>(value),
                     std::bit_cast<Key>(T(std::numeric_limits<float>::infinity())));
  }
}

template <class T>
void make_entries(EntryOf<T>* entries, const T* x, int64_t step, int64_t length, bool descending) {
  using Key = decltype(key_of(T{}));
  const Key flip = descending ? std::numeric_limits<Key>::max() : 0;
  for_each_polling(length, [=](int64_t i) {
    const Key key = key_of(x[i * step]) ^ flip;
    entries[i] = EntryOf<T>{key} << kPositionBits | static_cast<uint32_t>(i);
  });
}

// Quadratic, but free of unpredictable branches.
template <class Entry>
void sort_by_counting(const Entry* entries, Entry* sorted, int64_t length) {
  for (int64_t i = 0; i < length; ++i) {
    int64_t rank = 0;
    for (int64_t j = 0; j < length; ++j) rank += entries[j] < entries[i];
    sorted[rank] = entries[i];
  }
}

// Sorts by each byte of the key in turn. Returns whichever of the two arrays holds the result.
template <class Entry>
Entry* sort_by_radix(Entry* entries, Entry* spare, int64_t length, int key_bytes) {
  for (int byte = 0; byte < key_bytes; ++byte) {
    const auto digit = [byte](Entry entry) {
      return static_cast<uint8_t>(entry >> (kPositionBits + 8 * byte));
    };
    uint32_t places[256] = {};
    for_each_polling(length, [&](int64_t i) { ++places[digit(entries[i])]; });
    if (places[digit(entries[0])] == length) continue;
    uint32_t before = 0;
    for (uint32_t& place : places) before += std::exchange(place, before);
    for_each_polling(length, [&](int64_t i) { spare[places[digit(entries[i])]++] = entries[i]; });
    std::swap(entries, spare);
  }
  return entries;
}

// Returns the least `wanted` entries in order. Those of each stretch are carried to the start of the next.
template <class Entry>
Entry* sort_by_heap(Entry* entries, int64_t length, int64_t wanted) {
  for (; length > 2 * kPollElements; entries += kPollElements, length -= kPollElements) {
    std::partial_sort(entries, entries + wanted, entries + wanted + kPollElements);
    std::copy_n(entries, wanted, entries + kPollElements);
    poll_cancellation();
  }
  std::partial_sort(entries, entries + wanted, entries + length);
  return entries;
}

// Returns the least `wanted` entries in order, from one of the two arrays.
template <class Entry>
[[gnu::noinline]] const Entry* sort_entries(Entry* entries, Entry* spare, int64_t length, int64_t wanted,
                                            int key_bytes) {
  if (wanted * kPartialRatio <= length && wanted <= kTaskElements)
    return sort_by_heap(entries, length, wanted);
  if (length <= kLongestCounted) {
    sort_by_counting(entries, spare, length);
    return spare;
  }
  if (length >= kShortestRadix) return sort_by_radix(entries, spare, length, key_bytes);
  std::sort(entries, entries + length);
  return entries;
}

Scratch& thread_scratch() {
  thread_local Scratch scratch;
  return scratch;
}

template <class T>
void sort_rows(const RowPairs::Group& group, const RowPairs::Shape& shape, bool descending) {
  const auto [length, x_step, x_pitch, wanted, y_step, y_pitch] = shape;
  EntryOf<T>* entries = thread_scratch().reserve<EntryOf<T>>(2 * length);
  for (int64_t row = 0; row < group.rows; ++row) {
    make_entries(entries, reinterpret_cast<const T*>(group.x) + row * x_pitch, x_step, length, descending);
    const EntryOf<T>* sorted = sort_entries(entries, entries + length, length, wanted, sizeof(T));
    int32_t* y = reinterpret_cast<int32_t*>(group.y) + row * y_pitch;
    for_each_polling(wanted,
                     [=, step = y_step](int64_t i) { y[i * step] = static_cast<int32_t>(sorted[i]); });
  }
}

class Argsort : public Kernel {
 public:
  explicit Argsort(const KernelSpec& spec)
      : rows_(spec, kSortCost), descending_(spec.attribute<int64_t>("descending") != 0) {
    rows_.require_positions();
    require(rows_.shape().y_length <= rows_.shape().x_length, "y cannot be longer than x");
    sort_ = visit_accepted<Max>(rows_.x_dtype(), []<class T>(T) -> SortRows { return sort_rows<T>; });
  }

  void run(Slots slots) const override {
    rows_.for_each(slots, [this](const RowPairs::Group& group) { sort_(group, rows_.shape(), descending_); });
  }

 private:
  using SortRows = void (*)(const RowPairs::Group&, const RowPairs::Shape&, bool descending);

  RowPairs rows_;
  bool descending_;
  SortRows sort_;
};

const KernelRegistration registration("argsort", construct<Argsort>);

}  // namespace
}  // namespace popxl
