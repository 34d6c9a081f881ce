// The `scatter` kernel. Values meet only if they differ on the axis alone, so threads share out the other
// axes, and each goes along the axis in order.
#include "kernels/arity.h"
#include "kernels/combine.h"
#include "kernels/elements.h"
#include "kernels/lookup.h"

namespace popxl::lookup {
namespace {

// Threads that split a run take a multiple of this each, so that they seldom share a cache line.
constexpr int64_t kShareBytes = 512;

// A shorter run gains nothing from vectors.
constexpr int64_t kShortRun = 8;
// Up to this many values are added to the table one by one.
constexpr int64_t kLongestSerialSum = 2048;

// Calls visit(target, source) with the start of each run whose index is in range.
template <int Size, class Visit>
void for_each_run(const LookupBlock block, const LookupStrides strides, const Visit& visit) {
#pragma GCC unroll 2
  for (int64_t row = 0; row < block.rows; ++row) {
    const int64_t position = block.positions[row];
    if (position == kOutOfRange) continue;
    visit(block.table + (row * strides.table_row + position * strides.table_axis) * Size,
          block.dense + row * strides.dense_row * Size);
  }
}

template <int Size>
void assign(const LookupBlock& block, const LookupStrides& strides) {
  if (block.columns == 1) {
    return for_each_run<Size>(block, strides,
                              [](char* y, const char* value) { std::memcpy(y, value, Size); });
  }
  for_each_run<Size>(block, strides, [=](char* y, const char* values) {
    copy_run<Size>(y, strides.table_column, values, strides.dense_column, block.columns);
  });
}

template <class T, class Op>
void combine_one(T& y, T value) {
  y = static_cast<T>(Op::apply(static_cast<Compute<T>>(y), static_cast<Compute<T>>(value)));
}

template <class T, class Op>
void combine(const LookupBlock& block, const LookupStrides& strides) {
  if (block.columns == 1) {
    return for_each_run<sizeof(T)>(block, strides, [](char* y, const char* value) {
      combine_one<T, Op>(*reinterpret_cast<T*>(y), *reinterpret_cast<const T*>(value));
    });
  }
  for_each_run<sizeof(T)>(block, strides, [=](char* __restrict y, const char* __restrict values) {
    for (int64_t i = 0; i < block.columns; ++i) {
      combine_one<T, Op>(reinterpret_cast<T*>(y)[i * strides.table_column],
                         reinterpret_cast<const T*>(values)[i * strides.dense_column]);
    }
  });
}

template <class Op>
MoveBlock combine_for(DType dtype) {
  return visit_accepted<Op>(dtype, []<class T>(T) -> MoveBlock { return combine<T, Op>; });
}

MoveBlock move_for(const std::string& op, DType dtype, bool long_adjacent_runs) {
  if (op == "sum" && long_adjacent_runs && is_in(dtype, kVectorFloat)) return run_adder(dtype);
  if (op == "sum") return combine_for<Sum>(dtype);
  if (op == "max") return combine_for<Max>(dtype);
  if (op == "min") return combine_for<Min>(dtype);
  require(op == "assign", "op must be assign, sum, max or min");
  return visit_size(size_of(dtype), []<int Size>() -> MoveBlock { return assign<Size>; });
}

// Whether a block's indices should run along the axis, rather than along the innermost of the others.
bool looks_up_along(const Axis& axis, const Axes& others) {
  if (others.empty()) return true;
  const int64_t stride = std::abs(axis.strides[kDense]);
  return axis.extent > 1 && stride != 0 && stride < std::abs(others.back().strides[kDense]);
}

class Scatter : public Kernel {
 public:
  Scatter(const Operands& operands, const std::string& op) {
    Axes outer = operands.checked_axes();
    axis_ = outer[operands.axis];
    outer.erase(outer.begin() + operands.axis);
    outer = merge_axes(in_memory_order(outer, kDense));
    const Axis columns = take_columns(outer);
    along_axis_ = looks_up_along(axis_, outer);
    Axis rows = along_axis_ ? Tiles<kOperands>::single_row().axis : take_last_axis(outer, kOperands);
    const Axis looked_up = along_axis_ ? axis_ : rows;
    const DType dtype = operands.table.dtype;
    mover_ = Mover(operands, looked_up, columns, [&](const LookupStrides& strides, int64_t run) {
      return move_for(op, dtype, strides.dense_column == 1 && strides.table_column == 1 && run >= kShortRun);
    });

    // Runs are split no further than it takes to occupy the threads. The split changes no result.
    const int64_t granule = kShareBytes / size_of(dtype);
    const int64_t share = ceil_div(columns.extent, thread_count() * granule) * granule;
    const auto [height, width] = mover_.block_shape(looked_up.extent, std::min(share, columns.extent));
    advance_ = along_axis_ ? height : 1;
    if (axis_.extent == 0) rows.extent = 0;
    tiles_ = Tiles<kOperands>(outer, {rows, height}, {columns, width}, axis_.extent * mover_.cost(),
                              has_distinct_elements(operands.table));
  }

  void run(Slots slots) const override {
    tiles_.for_each([=, this](const Tile<kOperands>& tile) { go_along_axis(slots, tile); });
  }

 private:
  void go_along_axis(Slots slots, Tile<kOperands> block) const {
    WorkMeter meter(kPollElements);
    for (int64_t first = 0; first < axis_.extent; first += advance_) {
      if (along_axis_) block.rows = std::min(advance_, axis_.extent - first);
      mover_.move(slots, block);
      for (int operand : {kDense, kIndices}) block.offsets[operand] += advance_ * axis_.strides[operand];
      meter.add(block.rows * block.columns);
    }
  }

  Axis axis_;
  bool along_axis_;
  int64_t advance_;  // positions of the axis per block
  Mover mover_;
  Tiles<kOperands> tiles_;
};

std::unique_ptr<Kernel> make_scatter(const KernelSpec& spec) {
  require_reads(spec, 2);
  const Operands operands{spec.reads[0], spec.reads[1], spec.writes[0], spec.attribute<int64_t>("axis")};
  const std::string& op = spec.attribute<std::string>("op");
  const int64_t length = operands.checked_axes()[operands.axis].extent;
  if (op == "sum" && operands.table.dtype == DType::Float32 && length > kLongestSerialSum) {
    return make_long_sum(operands);
  }
  return std::make_unique<Scatter>(operands, op);
}

const KernelRegistration registration("scatter", make_scatter);

}  // namespace
}  // namespace popxl::lookup
