// Reductions along axes and across replicas. Sums of floats are kept in double precision and rounded once.
#include "internal.h"

namespace mock {

using Reduction = gcl::CollectiveOperator;

static Bits combined(Reduction how, const std::vector<Bits>& items, const Type& type, const Type& outType) {
  using R = Reduction;
  if (how == R::LOGICAL_AND) return std::count(items.begin(), items.end(), 0) == 0;
  if (how == R::LOGICAL_OR) return std::count(items.begin(), items.end(), 1) != 0;
  if (how == R::MAX || how == R::MIN) {
    double best = type.kind != 'f' ? NAN : (how == R::MAX ? -1 : 1) * largestFinite(type);
    for (Bits item : items)
      best = how == R::MAX ? std::fmax(best, number(item, type)) : std::fmin(best, number(item, type));
    return encoded(best, outType);
  }
  if (type.kind != 'f') {
    Bits total = how == R::MUL;
    for (Bits item : items) total = how == R::MUL ? total * item : total + item;
    return wrapped(total, outType);
  }
  double total = how == R::MUL;
  for (Bits item : items) {
    const double x = number(item, type);
    total = how == R::MUL ? total * x : total + (how == R::SQUARE_ADD ? x * x : x);
  }
  return encoded(how == R::MEAN ? total / items.size() : total, outType);
}

static void checkType(const Op& op, Reduction how, T t, bool takesLongs) {
  using R = Reduction;
  if (how == R::LOGICAL_AND || how == R::LOGICAL_OR) return op.reads(t, {BOOL});
  if (how == R::MEAN || how == R::SQUARE_ADD) return op.reads(t, {FLOAT, HALF});
  if (takesLongs && (how == R::ADD || how == R::MUL))
    return op.reads(t, {FLOAT, HALF, INT, LONGLONG, UNSIGNED_LONGLONG});
  op.reads(t, {FLOAT, HALF, INT});
}

using Rows = std::vector<std::vector<Bits>>;

// `result(rows, rank)` gives one member's output from every member's input.
static Tensor collective(const Op& op, T t, const Sizes& shape, Prog prog, gcl::CommGroup group,
                         std::function<std::vector<Bits>(const Rows&, unsigned)> result) {
  const unsigned replicas = op.graph.state->root->replicas, span = group.size * group.stride;
  op.require(span && replicas % span == 0, "the groups do not divide the replicas");
  const Tensor out = op.result(t.elementType(), shape);
  // Each member rounds another part of a reduction.
  const bool rounds = t.elementType() == HALF && (!op.name.find("allReduce") || !op.name.find("reduce"));
  prog.add({meeting(together(
      op.name,
      [=](const Active& active) {
        std::map<unsigned, Rows> groups;
        auto groupOf = [&](Memory* memory) {
          return memory->replica / span * span + memory->replica % group.stride;
        };
        for (Memory* memory : active) groups[groupOf(memory)].push_back(memory->bits(t));
        for (Memory* memory : active) {
          require(groups[groupOf(memory)].size() == group.size, "a member of the group took another branch");
          Arithmetic alike = {memory->arithmetic.overflow};  // all members get one result
          const Computing computing(alike);
          if (rounds) memory->arithmetic.noise = mixed(memory->arithmetic.noise, memory->replica);
          memory->set(out, result(groups[groupOf(memory)], memory->replica % span / group.stride));
        }
      },
      op.uses))});
  return out;
}

// The reduced columns from `first` on, and zeros where the rows end.
static std::vector<Bits> columns(Reduction how, const Rows& rows, std::size_t first, std::size_t count,
                                 Type type) {
  std::vector<Bits> result(count);
  for (std::size_t i = 0; i < count && first + i < rows[0].size(); ++i) {
    std::vector<Bits> column;
    for (const std::vector<Bits>& row : rows) column.push_back(row[first + i]);
    result[i] = combined(how, column, type, type);
  }
  return result;
}

}  // namespace mock

poplar::Tensor popops::reduce(Graph& graph, T t, const Type& outType, const Sizes& axes, ReduceParams params,
                              Prog prog, Debug debug, Options) {
  using R = Reduction;
  const R how =
      std::data({R::ADD, R::MUL, R::MAX, R::MIN, R::LOGICAL_AND, R::LOGICAL_OR})[int(params.operation)];
  const Op op(graph, "popops", "reduce", debug);
  checkType(op, how, t, false);
  const Type type = t.elementType();
  const bool mayConvert = (how == R::ADD || how == R::MUL) && type.kind == 'f' && outType.kind == 'f';
  op.require(outType == type || mayConvert, "it cannot give that type");
  std::vector<unsigned> order;
  Sizes shape;
  for (unsigned axis = 0; axis < t.rank(); ++axis) {
    if (std::count(axes.begin(), axes.end(), axis)) continue;
    order.push_back(axis);
    shape.push_back(t.dim(axis));
  }
  order.insert(order.end(), axes.begin(), axes.end());
  const Tensor lines = t.dimShuffle(order), out = op.result(outType, shape);
  op.add(prog, [=](Memory& memory) {
    const std::vector<Bits> all = memory.bits(lines);
    std::vector<Bits> result;
    const std::size_t length = all.size() / out.numElements();
    for (auto line = all.begin(); line != all.end(); line += length) {
      result.push_back(combined(how, {line, line + length}, type, out.elementType()));
    }
    memory.set(out, result);
  });
  return out;
}

namespace gcl {

std::vector<unsigned> perIPUTiles(Graph& graph, unsigned offset, unsigned count, bool, bool) {
  const unsigned all = graph.state->root->tilesPerIpu;
  require(offset + count <= all && count % 2 == 0, "perIPUTiles needs pairs of tiles that exist");
  std::vector<unsigned> tiles;
  while (tiles.size() < count) tiles.push_back(all - offset - count + tiles.size());
  return tiles;
}

Tensor allReduceCrossReplica(Graph& graph, T t, CollectiveOperator how, Prog prog, const CommGroup& group,
                             Debug debug, Options) {
  const Op op(graph, "popops", "allReduceCrossReplica", debug);
  checkType(op, how, t, true);
  return collective(op, t, t.shape(), prog, group, [=](const Rows& rows, unsigned) {
    return columns(how, rows, 0, t.numElements(), t.elementType());
  });
}

Tensor reduceScatterCrossReplica(Graph& graph, T t, CollectiveOperator how, Prog prog, const CommGroup& group,
                                 Debug debug, Options) {
  const Op op(graph, "popops", "reduceScatterCrossReplica", debug);
  checkType(op, how, t, true);
  op.require(t.rank() == 1, "it needs a vector");
  const std::size_t share = (t.numElements() + group.size - 1) / group.size;
  return collective(op, t, {share}, prog, group, [=](const Rows& rows, unsigned rank) {
    return columns(how, rows, rank * share, share, t.elementType());
  });
}

Tensor allToAllCrossReplica(Graph& graph, T t, Prog prog, const CommGroup& group, Debug debug, Options) {
  const Op op(graph, "popops", "allToAllCrossReplica", debug);
  op.reads(t);
  op.require(t.rank() && t.dim(0) == group.size, "it needs a row for each member");
  const std::size_t share = t.numElements() / group.size;
  return collective(op, t, t.shape(), prog, group, [=](const Rows& rows, unsigned rank) {
    std::vector<Bits> own;
    for (const std::vector<Bits>& row : rows)
      own.insert(own.end(), row.begin() + rank * share, row.begin() + (rank + 1) * share);
    return own;
  });
}

Tensor allGatherCrossReplica(Graph& graph, T t, Prog prog, const CommGroup& group, Debug debug, Options) {
  const Op op(graph, "popops", "allGatherCrossReplica", debug);
  op.reads(t);
  return collective(op, t, {group.size, 1, t.numElements()}, prog, group, [](const Rows& rows, unsigned) {
    std::vector<Bits> all;
    for (const std::vector<Bits>& row : rows) all.insert(all.end(), row.begin(), row.end());
    return all;
  });
}

}  // namespace gcl
