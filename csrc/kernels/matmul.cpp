// Checks a matmul and picks its implementation.
#include "kernels/matmul.h"

#include <algorithm>

#include "runtime/require.h"

namespace popxl {
namespace {

struct EmptyMatmul final : Kernel {
  void run(Slots) const override {}
};

bool computed_in_float32(DType dtype) { return dtype == DType::Float16 || dtype == DType::Float32; }

void check_shapes(const Operand& a, const Operand& b, const Operand& c) {
  require(a.rank() >= 2 && b.rank() == a.rank() && c.rank() == a.rank(),
          "operands need one rank, of at least 2");
  require(std::equal(a.shape.begin(), a.shape.end() - 2, b.shape.begin()) &&
              std::equal(a.shape.begin(), a.shape.end() - 2, c.shape.begin()),
          "the batch axes must be equal");
  require(columns_of(a) == rows_of(b), "the inner sizes must be equal");
  require(rows_of(c) == rows_of(a) && columns_of(c) == columns_of(b), "the product has the wrong shape");
}

const Operand& product_of(const KernelSpec& spec) {
  if (!spec.map) {
    require(spec.writes.size() == 1, "it writes one operand");
    return spec.writes[0];
  }
  require(spec.writes.empty(), "with an epilogue it writes nothing itself");
  require(!spec.map->inputs.empty() && spec.map->inputs[0].slot == kIndexSlot,
          "an epilogue's first input must be a placeholder");
  return spec.map->inputs[0];
}

std::unique_ptr<Kernel> make_matmul(const KernelSpec& spec) {
  require(spec.reads.size() == 2, "it reads two operands");
  const Operand &a = spec.reads[0], &b = spec.reads[1], &c = product_of(spec);
  check_shapes(a, b, c);
  require(a.dtype == b.dtype, "a and b must share a dtype");
  const bool floats = computed_in_float32(a.dtype);
  require(floats ? computed_in_float32(c.dtype) : c.dtype == a.dtype, "the product has the wrong dtype");
  require(floats || !spec.map, "an epilogue needs float16 or float32");
  if (c.elements() == 0) return std::make_unique<EmptyMatmul>();
  return floats ? make_float_matmul(spec) : make_plain_matmul(spec);
}

const KernelRegistration registration("matmul", make_matmul);

}  // namespace
}  // namespace popxl
