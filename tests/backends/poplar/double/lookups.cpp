// Rows at run-time offsets, and sorting. The double fails wherever PopLibs promises no particular result.
#include "internal.h"

namespace mock {

static const Types kWordTypes = {FLOAT, HALF, INT, UNSIGNED_INT};
static const Types kMovedTypes = {FLOAT, HALF, INT, UNSIGNED_INT, SIGNED_CHAR, UNSIGNED_CHAR, BOOL};
static const Types kSingleTypes = {FLOAT,         HALF, INT,      UNSIGNED_INT,     SIGNED_CHAR,
                                   UNSIGNED_CHAR, BOOL, LONGLONG, UNSIGNED_LONGLONG};

struct LookupPlan {
  Type type;
  Sizes shape;  // groups, rows and columns
  bool slices;
  std::string update;  // the operation, or empty
  std::string key;     // all that it was made from
};

static void checkOptions(const Op& op, Options options) {
  op.accepts(options, {"usedForSlice=true", "usedForSlice=false", "usedForUpdate=true", "usedForUpdate=false",
                       "operationForUpdate=add", "operationForUpdate=max", "operationForUpdate=mul",
                       "operationForUpdate=none", "availableMemoryProportion", "partialType=half",
                       "partialType=float", "indicesDistribution=uniform", "indicesDistribution=onePoint"});
  op.require(std::stod(option(options, "availableMemoryProportion", "0.6")) > 0, "it is given no memory");
}

static void checkAxes(const Op& op, const Sizes& dims, const Sizes& sizes) {
  op.require(dims == Sizes{0} && sizes == Sizes{1}, "the double slices only rows of a matrix");
}

// Each column is whole on one tile.
static Mapping byColumns(const Graph& graph, std::size_t rows, std::size_t columns) {
  const std::vector<unsigned>* tiles = &graph.state->tiles;
  const std::size_t each = (columns + tiles->size() - 1) / tiles->size();
  Mapping mapping = {[=](std::size_t i) { return (*tiles)[i % columns / each]; }};
  for (std::size_t i = 0; i < columns; i += each)
    mapping.shares[mapping.tileOf(i)] = std::min(each, columns - i) * rows;
  return mapping;
}

// With no plan, every row comes to the tiles of row 0. Only lookups of many rows can spread the columns anew.
static void gatherAtRowZero(const Op& op, T table, bool mayRespread) {
  const std::size_t rows = table.dim(0), columns = table.dim(1);
  Mapping mapping = {[=](std::size_t i) { return tileOf(table, i % columns); },
                     sharesOf(table.slice(0, 1, 0))};
  std::size_t most = 0;
  for (auto& [tile, count] : mapping.shares) most = std::max(most, count *= rows);
  const bool isTight = most * table.elementType().size > 0.6 * kTileBytes;
  op.wants(table, mayRespread && isTight ? byColumns(op.graph, rows, columns) : mapping);
}

// One call on a table, as [groups, rows, columns], at some offsets into each group.
struct Lookup {
  // Of a single row.
  Lookup(const Op& op, T t, T offset, const Sizes& dims, const Sizes& sizes, Options options)
      : op(op), offsets(offset) {
    checkAxes(op, dims, sizes);
    checkOptions(op, options);
    op.reads(t, kSingleTypes);
    op.reads(offset, UNSIGNED_INT, {1});
    op.require(t.rank() == 2, "the double slices only rows of a matrix");
    gatherAtRowZero(op, t, false);
    table = t.expand({0}), rowsShape = {1, t.dim(1)};
  }

  // Of many. `update` is the operation, or empty for a slice.
  Lookup(const Op& op, bool isGrouped, const std::string& update, T t, T offsets, const Sizes& dims,
         const Sizes& sizes, popops::Plan plan, Options options)
      : op(op), offsets(offsets) {
    checkAxes(op, dims, sizes);
    checkOptions(op, options);
    const bool onlyMoves = update.empty() || update == "none";
    op.reads(t, onlyMoves ? kMovedTypes : kWordTypes);
    op.require(t.rank() == 2u + isGrouped, "the table has the wrong rank");
    table = isGrouped ? t : t.expand({0});
    const std::size_t count = offsets.dim(isGrouped);
    rowsShape = isGrouped ? Sizes{t.dim(0), count, 1} : Sizes{count, 1};
    op.reads(offsets, UNSIGNED_INT, rowsShape);
    rowsShape.push_back(table.dim(2));
    const LookupPlan* chosen = plan.chosen;
    if (!chosen) {
      op.require(!isGrouped, "a grouped lookup needs a plan");
      gatherAtRowZero(op, t, !onlyMoves || count > 6);
      return;
    }
    op.require(chosen->shape == table.shape() && chosen->type == t.elementType(),
               "the plan is for another table");
    op.require(update.empty() ? chosen->slices : chosen->update == update,
               "the plan is for another operation");
    op.wants(t, planned(op.graph, chosen->type, t.numElements(), chosen->key));
  }

  // Where the row of each offset starts in the table.
  static Sizes starts(const Memory& memory, T table, T offsets) {
    Sizes result;
    const std::size_t rows = table.dim(1), count = offsets.numElements() / table.dim(0);
    for (Bits row : memory.bits(offsets)) {
      require(row < rows, "an offset is out of range");
      result.push_back((result.size() / count * rows + row) * table.dim(2));
    }
    return result;
  }

  Tensor slice(Prog prog) const {
    const Tensor out = op.result(table.elementType(), rowsShape);
    op.add(prog, [out, table = table, offsets = offsets](Memory& memory) {
      const unsigned *from = of(table).cells().data(), *to = of(out).cells().data(), columns = table.dim(2);
      for (std::size_t start : starts(memory, table, offsets)) {
        for (unsigned i = 0; i < columns; ++i) memory.values[*to++] = memory.values[from[start + i]];
      }
    });
    return out;
  }

  enum How { kAssign, kAdd, kMax };
  void update(How how, T updates, Prog prog, Tensor scale = {}) const {
    const Type type = table.elementType();
    op.reads(updates, type, rowsShape);
    if (how == kAdd) op.reads(scale, type == HALF && scale.elementType() == FLOAT ? FLOAT : type, {});
    op.writes(table);
    op.require(!overlap(table, updates) && !overlap(table, offsets), "an operand overlaps the table");
    op.add(prog, [=, table = table, offsets = offsets](Memory& memory) {
      const std::vector<Bits> values = memory.bits(updates);
      const double factor = how == kAdd ? memory.numbers(scale)[0] : 1;
      const unsigned *cells = of(table).cells().data(), columns = table.dim(2);
      const Bits* next = values.data();
      std::set<Bits> written;
      for (std::size_t start : starts(memory, table, offsets)) {
        if (how == kAdd && type == HALF)  // only the row's tile rounds
          memory.arithmetic.noise = mixed(memory.arithmetic.noise, start);
        const bool isRepeat = !written.insert(start).second;
        for (unsigned i = 0; i < columns; ++i, ++next) {
          Value& value = memory.values[cells[start + i]];
          if (how == kAssign) {
            require(!isRepeat || value.bits == *next, "a row is given two values, in no promised order");
            value = {*next, true};
          } else if (how == kMax) {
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

  const Op& op;
  Tensor table, offsets;
  Sizes rowsShape;
};

}  // namespace mock

namespace popops {

SlicePlan embedding::plan(const Graph& graph, const Type& type, std::size_t groups, std::size_t rows,
                          std::size_t columns, const Sizes& lookups, Options options) {
  const Op op(const_cast<Graph&>(graph), nullptr, "embedding::plan", "");
  checkOptions(op, options);
  const bool slices = option(options, "usedForSlice", "true") == "true";
  const bool updates = option(options, "usedForUpdate", "true") == "true";
  op.require(!lookups.empty(), "a plan needs the number of lookups");
  op.require(slices || updates, "a plan must be used for slices or for updates");
  const Sizes shape = {groups, rows, columns};
  const std::string update = updates ? option(options, "operationForUpdate", "add") : "";
  return {new LookupPlan{type, shape, slices, update, text(shape) + text(lookups) + "01"[slices] + update}};
}

SlicePlan embedding::plan(const Graph& graph, const Type& type, std::size_t rows, std::size_t columns,
                          const Sizes& lookups, Options options) {
  return plan(graph, type, 1, rows, columns, lookups, options);
}

Tensor createSliceableTensor(Graph& graph, const Type& type, const Sizes& shape, const Sizes& dims,
                             const Sizes& sizes, std::size_t, Debug debug) {
  const Op op(graph, nullptr, "createSliceableTensor", debug);
  checkAxes(op, dims, sizes);
  return op.result(type, shape, byColumns(graph, shape.at(0), shape.at(1)));
}

Tensor createGroupedSliceableTensor(Graph& graph, const Type& type, std::size_t groups, const Sizes& shape,
                                    const Sizes& dims, const Sizes& sizes, Plan plan, Options options,
                                    Debug debug) {
  const Op op(graph, nullptr, "createSliceableTensor", debug);
  checkAxes(op, dims, sizes);
  checkOptions(op, options);
  const Sizes whole = {groups, shape.at(0), shape.at(1)};
  op.require(plan.chosen && plan.chosen->shape == whole && plan.chosen->type == type,
             "the plan is for another table");
  return op.result(type, whole, planned(graph, type, product(whole), plan.chosen->key));
}

Tensor createSliceableTensor(Graph& graph, const Type& type, const Sizes& shape, const Sizes& dims,
                             const Sizes& sizes, Plan plan, Options options, Debug debug) {
  return createGroupedSliceableTensor(graph, type, 1, shape, dims, sizes, plan, options, debug).squeeze({0});
}

Tensor dynamicSlice(Graph& graph, T t, T offset, const Sizes& dims, const Sizes& sizes, Prog prog,
                    Debug debug, Options options) {
  return Lookup(Op(graph, "popops", "dynamicSlice", debug), t, offset, dims, sizes, options).slice(prog);
}

void dynamicUpdate(Graph& graph, T t, T update, T offset, const Sizes& dims, const Sizes& sizes, Prog prog,
                   Debug debug, Options options) {
  Lookup(Op(graph, "popops", "dynamicUpdate", debug), t, offset, dims, sizes, options)
      .update(Lookup::kAssign, update, prog);
}

// clang-format off
#define MOCK_LOOKUP(name, isGrouped, operation) \
  Lookup(Op(graph, "popops", #name, debug), isGrouped, operation, t, offsets, dims, sizes, plan, options)
#define MOCK_TAIL const Sizes& dims, const Sizes& sizes, Prog prog, Plan plan, Options options, Debug debug
#define MOCK_LOOKUPS(prefix, isGrouped) \
  Tensor prefix##Slice(Graph& graph, T t, T offsets, MOCK_TAIL) { \
    return MOCK_LOOKUP(prefix##Slice, isGrouped, "").slice(prog); \
  } \
  void prefix##Update(Graph& graph, T t, T updates, T offsets, MOCK_TAIL) { \
    MOCK_LOOKUP(prefix##Update, isGrouped, "none").update(Lookup::kAssign, updates, prog); \
  } \
  void prefix##UpdateMax(Graph& graph, T t, T updates, T offsets, MOCK_TAIL) { \
    MOCK_LOOKUP(prefix##UpdateMax, isGrouped, "max").update(Lookup::kMax, updates, prog); \
  } \
  void prefix##UpdateAdd(Graph& graph, T t, T updates, T offsets, T scale, MOCK_TAIL) { \
    MOCK_LOOKUP(prefix##UpdateAdd, isGrouped, "add").update(Lookup::kAdd, updates, prog, scale); \
  }
MOCK_LOOKUPS(multi, false)
MOCK_LOOKUPS(groupedMulti, true)
// clang-format on

std::pair<Tensor, Tensor> topKWithPermutation(Graph& graph, Prog prog, T t, const TopKParams& params,
                                              Debug debug) {
  const Op op(graph, "popops", "topKWithPermutation", debug);
  op.reads(t, kWordTypes);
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
