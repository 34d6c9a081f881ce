// Rows at run-time offsets, and sorting. The double fails wherever PopLibs promises no particular result.
#include "internal.h"

namespace mock {

static const Types kTableTypes = {FLOAT, HALF, INT, UNSIGNED_INT};

static void checkLookup(const Op& op, T table, T offsets, const Sizes& offsetShape, const Sizes& dims,
                        const Sizes& sizes, popops::Plan plan) {
  op.reads(table, kTableTypes);
  op.reads(offsets, UNSIGNED_INT, offsetShape);
  op.require(table.rank() == 2 && dims == Sizes{0} && sizes == Sizes{1},
             "the double slices only rows of a matrix");
  op.require(!plan.rows || table.shape() == Sizes{plan.rows, plan.columns}, "the plan is for another table");
}

static std::vector<Bits> rowsOf(const Memory& memory, T table, T offsets) {
  const std::vector<Bits> rows = memory.bits(offsets);
  for (Bits row : rows) require(row < table.dim(0), "an offset is out of range");
  return rows;
}

static Tensor sliceRows(const Op& op, T table, T offsets, const Sizes& shape, Prog prog) {
  const Tensor out = op.result(table.elementType(), shape);
  op.add(prog, [=](Memory& memory) {
    const unsigned *from = of(table).cells.data(), *to = of(out).cells.data(), columns = table.dim(1);
    for (Bits row : rowsOf(memory, table, offsets)) {
      for (unsigned i = 0; i < columns; ++i) memory.values[*to++] = memory.values[from[row * columns + i]];
    }
  });
  return out;
}

enum class Update { kAssign, kAdd, kMax };

static void updateRows(const Op& op, T table, T updates, T offsets, Update how, Tensor scale, Prog prog) {
  op.writes(table);
  op.require(!overlap(table, updates) && !overlap(table, offsets), "an operand overlaps the table");
  op.add(prog, [=](Memory& memory) {
    const Type type = table.elementType();
    const std::vector<Bits> values = memory.bits(updates);
    const double factor = how == Update::kAdd ? memory.numbers(scale)[0] : 1;
    const unsigned *cells = of(table).cells.data(), columns = table.dim(1);
    const Bits* next = values.data();
    std::set<Bits> written;
    for (Bits row : rowsOf(memory, table, offsets)) {
      const bool isRepeat = !written.insert(row).second;
      for (unsigned i = 0; i < columns; ++i, ++next) {
        Value& value = memory.values[cells[row * columns + i]];
        if (how == Update::kAssign) {
          require(!isRepeat || value.bits == *next, "a row is given two values, in no promised order");
          value = {*next, true};
        } else if (how == Update::kMax) {
          value.bits = encoded(std::fmax(number(value.bits, type), number(*next, type)), type);
        } else if (type.kind == 'f') {
          value.bits = encoded(number(value.bits, type) + factor * number(*next, type), type);
        } else {
          value.bits = wrapped(value.bits + std::int64_t(factor) * *next, type);
        }
      }
    }
  });
}

static void updateMany(const Op& op, T t, T updates, T offsets, const Sizes& dims, const Sizes& sizes,
                       Prog prog, popops::Plan plan, Update how, Tensor scale = {}) {
  checkLookup(op, t, offsets, {offsets.dim(0), 1}, dims, sizes, plan);
  op.reads(updates, t.elementType(), {offsets.dim(0), 1, t.dim(1)});
  updateRows(op, t, updates, offsets, how, scale, prog);
}

}  // namespace mock

namespace popops {

SlicePlan embedding::plan(const Graph&, const Type&, std::size_t rows, std::size_t columns,
                          const Sizes& lookups, Options) {
  require(!lookups.empty(), "a plan needs the number of lookups");
  return {rows, columns};
}

Tensor createSliceableTensor(Graph& graph, const Type& type, const Sizes& shape, const Sizes&, const Sizes&,
                             Plan plan, Options, Debug debug) {
  const Op op(graph, nullptr, "createSliceableTensor", debug);
  op.require(shape == Sizes{plan.rows, plan.columns}, "the plan is for another table");
  return op.result(type, shape);
}

Tensor dynamicSlice(Graph& graph, T t, T offset, const Sizes& dims, const Sizes& sizes, Prog prog,
                    Debug debug, Options) {
  const Op op(graph, "popops", "dynamicSlice", debug);
  checkLookup(op, t, offset, {1}, dims, sizes, {});
  return sliceRows(op, t, offset, {1, t.dim(1)}, prog);
}

void dynamicUpdate(Graph& graph, T t, T update, T offset, const Sizes& dims, const Sizes& sizes, Prog prog,
                   Debug debug, Options) {
  const Op op(graph, "popops", "dynamicUpdate", debug);
  checkLookup(op, t, offset, {1}, dims, sizes, {});
  op.reads(update, t.elementType(), {1, t.dim(1)});
  updateRows(op, t, update, offset, Update::kAssign, {}, prog);
}

Tensor multiSlice(Graph& graph, T t, T offsets, const Sizes& dims, const Sizes& sizes, Prog prog, Plan plan,
                  Options, Debug debug) {
  const Op op(graph, "popops", "multiSlice", debug);
  checkLookup(op, t, offsets, {offsets.dim(0), 1}, dims, sizes, plan);
  return sliceRows(op, t, offsets, {offsets.dim(0), 1, t.dim(1)}, prog);
}

void multiUpdate(Graph& graph, T t, T updates, T offsets, const Sizes& dims, const Sizes& sizes, Prog prog,
                 Plan plan, Options, Debug debug) {
  const Op op(graph, "popops", "multiUpdate", debug);
  updateMany(op, t, updates, offsets, dims, sizes, prog, plan, Update::kAssign);
}

void multiUpdateMax(Graph& graph, T t, T updates, T offsets, const Sizes& dims, const Sizes& sizes, Prog prog,
                    Plan plan, Options, Debug debug) {
  const Op op(graph, "popops", "multiUpdateMax", debug);
  updateMany(op, t, updates, offsets, dims, sizes, prog, plan, Update::kMax);
}

void multiUpdateAdd(Graph& graph, T t, T updates, T offsets, T scale, const Sizes& dims, const Sizes& sizes,
                    Prog prog, Plan plan, Options, Debug debug) {
  const Op op(graph, "popops", "multiUpdateAdd", debug);
  op.reads(scale, t.elementType(), {});
  updateMany(op, t, updates, offsets, dims, sizes, prog, plan, Update::kAdd, scale);
}

std::pair<Tensor, Tensor> topKWithPermutation(Graph& graph, Prog prog, T t, const TopKParams& params,
                                              Debug debug) {
  const Op op(graph, "popops", "topKWithPermutation", debug);
  op.reads(t, kTableTypes);
  op.require(t.rank() == 2 && params.k <= t.dim(1), "it needs a matrix with at least k columns");
  op.require(params.stable && !params.largest, "the double finds only the least keys, in a stable order");
  const Sizes shape = {t.dim(0), params.k};
  const Tensor values = op.result(t.elementType(), shape), positions = op.result(UNSIGNED_INT, shape);
  op.add(prog, [=](Memory& memory) {
    const Numbers keys = memory.numbers(t);
    Numbers least, order;
    for (std::size_t start = 0; start < keys.size(); start += t.dim(1)) {
      std::multimap<double, std::size_t> sorted;
      for (std::size_t i = 0; i < t.dim(1); ++i) {
        require(!std::isnan(keys[start + i]), "NaN has no place in the order");
        sorted.emplace(keys[start + i], i);
      }
      auto entry = sorted.begin();
      for (unsigned i = 0; i < params.k; ++i, ++entry)
        least.push_back(entry->first), order.push_back(entry->second);
    }
    memory.set(values, least);
    memory.set(positions, order);
  });
  return {values, positions};
}

}  // namespace popops
