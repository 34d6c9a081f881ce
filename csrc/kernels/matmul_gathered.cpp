// The `matmul_gathered` kernel: a small product of a long sum, whose b is rows of a table and is never
// stored.
#include <algorithm>

#include "kernels/arity.h"
#include "kernels/gemm.h"
#include "kernels/simd/lookup_block.h"
#include "runtime/cancellation.h"
#include "runtime/scratch.h"
#include "runtime/thread_pool.h"

namespace popxl {
namespace {

constexpr int64_t kMaxResults = 64 * 1024, kMaxParts = 16;
constexpr int64_t kLongestStep = 256, kStepFloats = 64 * 1024, kStripRows = 96;
constexpr int64_t kAhead = 8, kFetchedFloats = 128;  // how far ahead, and how much of a row, to prefetch
constexpr int64_t kCompactStride = 64;  // a step of `a` with its columns this close is read in place

Matrix matrix_of(const Operand& operand, Slots slots) {
  return {operand.data(slots), operand.strides[0], operand.strides[1]};
}

class GatheredMatmul final : public Kernel {
 public:
  explicit GatheredMatmul(const KernelSpec& spec) {
    require(spec.reads.size() == 3 && spec.writes.size() == 1 && !spec.map, "wrong number of operands");
    a_ = spec.reads[0], table_ = spec.reads[1], indices_ = spec.reads[2], c_ = spec.writes[0];
    for (const Operand* operand : {&a_, &table_, &c_}) {
      require(operand->dtype == DType::Float32 && operand->rank() == 2 && operand->elements() > 0,
              "it takes float32 matrices that have elements");
    }
    size_ = {a_.shape[0], a_.shape[1], table_.shape[1]};
    read_ = index_reader(indices_.dtype);
    require(read_ && indices_.shape == Dims{size_.depth, 1},
            "it needs an integer index for each column of a");
    require(c_.shape == Dims{size_.rows, size_.columns} && c_.elements() <= kMaxResults,
            "the product has the wrong shape, or is too large");
    step_ = std::clamp<int64_t>(kStepFloats / size_.columns, 1, kLongestStep);
    part_ = round_up(ceil_div(size_.depth, kMaxParts), step_);
  }

  void run(Slots slots) const override {
    thread_local Scratch scratch;
    const int64_t parts = ceil_div(size_.depth, part_), stride = scratch_stride(c_.elements());
    float* sums = scratch.reserve<float>(parts * stride);
    parallel_for(parts, [&](int64_t part) {
      multiply(slots, part * part_, std::min(size_.depth, (part + 1) * part_), sums + part * stride);
    });
    packs_.add_up(sums, c_.elements(), parts, stride);
    packs_.write({sums, size_.columns}, size_.rows, size_.columns, matrix_of(c_, slots));
  }

 private:
  void multiply(Slots slots, int64_t begin, int64_t end, float* sums) const {
    thread_local Scratch a_scratch, b_scratch;
    const int64_t a_stride = scratch_stride(step_);
    const FloatRows packed{a_scratch.reserve<float>(kStripRows * a_stride), a_stride};
    const KeptPanels b =
        panels_in(b_scratch.reserve<float>(packed_floats(step_, size_.columns)), step_, false);
    for (int64_t k = begin; k < end; k += step_) {
      poll_cancellation();
      const int64_t depth = std::min(step_, end - k);
      gather(slots, k, depth, b);
      for (int64_t row = 0; row < size_.rows; row += kStripRows) {
        const int64_t rows = std::min(kStripRows, size_.rows - row);
        Matrix a = from(matrix_of(a_, slots), row, k);
        Prefetches next;
        if (k + depth < end) add_prefetch(next, from(a, 0, depth), rows, std::min(step_, end - k - depth));
        if (std::abs(a.column_stride) > kCompactStride) {
          packs_.read(a, rows, depth, packed);
          a = as_matrix(packed);
        }
        tiles_.multiply({rows, depth, size_.columns}, a, {b.data, tiles_.panel_width, b.panel_stride},
                        {sums + row * size_.columns, size_.columns}, k > begin, next, {});
      }
    }
  }

  void gather(Slots slots, int64_t first, int64_t count, const KeptPanels& b) const {
    int64_t positions[kLongestStep];
    read_(positions, indices_.data(slots) + first * indices_.strides[0] * size_of(indices_.dtype),
          indices_.strides[0], count, table_.shape[0]);
    const Matrix table = matrix_of(table_, slots);
    const int64_t width = tiles_.panel_width, whole = size_.columns / width, rest = size_.columns % width;
    float zero = 0;
    for (int64_t i = 0; i < count; ++i) {
      const Matrix later = from(table, std::max<int64_t>(positions[std::min(i + kAhead, count - 1)], 0), 0);
      for (int64_t at = 0; at < std::min(size_.columns, kFetchedFloats); at += 16)
        __builtin_prefetch(from(later, 0, at).data);
      // The row, folded into a matrix with a row for each panel.
      Matrix row = positions[i] == kOutOfRange ? Matrix{reinterpret_cast<char*>(&zero), 0, 0}
                                               : from(table, positions[i], 0);
      row.row_stride = width * row.column_stride;
      float* target = b.data + i * width;
      packs_.read(row, whole, width, {target, b.panel_stride});
      if (rest) packs_.read(from(row, whole, 0), 1, rest, {target + whole * b.panel_stride, 0});
    }
  }

  Operand a_, table_, indices_, c_;
  Extents size_;
  ReadIndices read_;
  int64_t step_, part_;  // of the depth
  const TileLoops& tiles_ = tile_loops();
  const PackLoops& packs_ = pack_loops();
};

const KernelRegistration registration("matmul_gathered", construct<GatheredMatmul>);

}  // namespace
}  // namespace popxl
