// Checks a matmul and picks its implementation.
#include "kernels/matmul.h"

#include <algorithm>

#include "kernels/arity.h"
#include "kernels/gemm.h"

namespace popxl {
namespace {

void check_shapes(const Operand& a, const Operand& b, const Operand& c) {
  require(a.rank() >= 2 && b.rank() == a.rank() && c.rank() == a.rank(),
          "operands need one rank, of at least 2");
  require(std::equal(a.shape.begin(), a.shape.end() - 2, b.shape.begin()) &&
              std::equal(a.shape.begin(), a.shape.end() - 2, c.shape.begin()),
          "the batch axes must be equal");
  require(columns_of(a) == rows_of(b), "the inner sizes must be equal");
  require(rows_of(c) == rows_of(a) && columns_of(c) == columns_of(b), "the product has the wrong shape");
}

void check_panels(const Operand& b, const Operand& panels) {
  require_vector_float(b.dtype);
  require(panels.dtype == DType::Float32 && panels.contiguous() &&
              panels.elements() >= packed_floats(rows_of(b), columns_of(b)),
          "the panels must be contiguous float32, with room for the matrix");
}

class PackPanels final : public Kernel {
 public:
  explicit PackPanels(const KernelSpec& spec) {
    require_reads(spec, 1);
    b_ = spec.reads[0], panels_ = spec.writes[0];
    require(b_.rank() == 2 && b_.elements() > 0, "it packs a matrix that has elements");
    check_panels(b_, panels_);
  }

  void run(Slots slots) const override {
    pack_panels({b_.data(slots), b_.strides[0], b_.strides[1], b_.dtype}, rows_of(b_), columns_of(b_),
                reinterpret_cast<float*>(panels_.data(slots)));
  }

 private:
  Operand b_, panels_;
};

std::unique_ptr<Kernel> make_matmul(const KernelSpec& spec) {
  require(spec.reads.size() >= 2, "it reads two operands");
  const Operand &a = spec.reads[0], &b = spec.reads[1], &c = result_of(spec);
  check_shapes(a, b, c);
  require(a.dtype == b.dtype, "a and b must share a dtype");
  const bool floats = is_in(a.dtype, kVectorFloat);
  require(floats ? is_in(c.dtype, kVectorFloat) : c.dtype == a.dtype, "the product has the wrong dtype");
  const bool has_panels = spec.attributes.contains("panels");
  if (has_panels) {
    require(spec.reads.size() == 3 && !spec.attributes.contains("share"), "the panels are its third read");
    check_panels(b, spec.reads[2]);
  }
  const std::optional<HalfPartials> half = has_panels ? std::nullopt : HalfPartials::of(spec, columns_of(a));
  if (spec.map) require_vector_float(a.dtype);
  if (c.elements() == 0) return std::make_unique<EmptyKernel>();
  return floats ? make_float_matmul(spec, half) : make_plain_matmul(spec);
}

const KernelRegistration registration("matmul", make_matmul), packing("pack_panels", construct<PackPanels>);

}  // namespace
}  // namespace popxl
