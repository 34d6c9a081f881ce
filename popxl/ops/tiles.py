"""The ops behind `popxl.tiles`, which checks their arguments. Each says where its results lie in `tiles`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from popxl import dtypes, ops
from popxl._ir import (
    Family,
    Graph,
    Op,
    OpKind,
    ReplacedContext,
    Rule,
    Tensor,
    TensorSpec,
    draft_graph,
    get_current_context,
)
from popxl._ir.graph import ops_under
from popxl._ir.naming import its_operand
from popxl._ir.tensor.base import as_constant
from popxl._ir.tensor.creation import graph_input
from popxl._ir.tensor.tiled import Indices
from popxl.ops.conditional import CONDITIONAL
from popxl.ops.define import Result, multi_op, op
from popxl.ops.indexing import sum_along_axis, take_or_zero, with_size


@op(named_after=its_operand)
def untiled_(t: Tensor) -> Result:
    """A view that is no Tiled."""
    return Result(t.spec)


untiled_.view(lambda t: t)
untiled_.gradient(lambda g: g)


@op(name="tiles.put", on_tiles=True, exact=True, named_after=its_operand)
def put(t: Tensor, tiles: Indices) -> Result:
    """A copy whose row i is on `tiles[i]`."""
    return Result(t.spec, tiles=tiles)


put.expansion(lambda t: ops.identity(t))
put.gradient(lambda g: g)


def _with_rows(t: Tensor, rows: int) -> TensorSpec:
    return TensorSpec(with_size(t.shape, 0, rows), t.dtype)


def _along_rows(rows: Indices, like: Tensor) -> Tensor:
    return as_constant(np.array(rows, np.int32).reshape(with_size((1,) * like.rank, 0, -1)), dtypes.int32)


@op(name="tiles.exchange", on_tiles=True, exact=True)
def exchange(t: Tensor, sources: Indices, source_tiles: Indices, tiles: Indices) -> Result:
    """Row i is a copy of row `sources[i]` of `t`, which lies on `source_tiles`."""
    return Result(_with_rows(t, len(tiles)), sources=sources, source_tiles=source_tiles, tiles=tiles)


@op(name="tiles.exchange_sum", on_tiles=True, gradient_of=exchange.kind)
def exchange_sum(t: Tensor, targets: Indices, source_tiles: Indices, tiles: Indices) -> Result:
    """Row i is the sum of the rows j of `t` for which `targets[j]` is i. It is the adjoint of `exchange`."""
    return Result(_with_rows(t, len(tiles)), targets=targets, source_tiles=source_tiles, tiles=tiles)


exchange.expansion(lambda t, sources: take_or_zero(t, _along_rows(sources, t), 0))
exchange_sum.expansion(lambda t, targets, tiles: sum_along_axis(t, _along_rows(targets, t), 0, len(tiles)))
exchange_sum.gradient(lambda g, targets, source_tiles, tiles: exchange(g, targets, tiles, source_tiles))


@exchange.gradient
def _(g: Tensor, sources: Indices, source_tiles: Indices, tiles: Indices) -> Tensor:
    if sorted(sources) == list(range(len(source_tiles))):  # no two rows meet
        return exchange(g, Indices(np.argsort(sources).tolist()), tiles, source_tiles)
    return exchange_sum(g, sources, tiles, source_tiles)


def ops_within(graph: Graph) -> Iterator[Op]:
    """The ops under a graph, with those of each custom op in its place."""
    for inner in ops_under(graph):
        if inner.family is Family.CUSTOM and not inner.definition.on_tiles:
            yield from ops_within(inner.attributes["call"].body)
        else:
            yield inner


def is_decided_by_data(op: Op) -> bool:
    """Whether an op is a while loop or a conditional."""
    return op.definition.unbounded or op.definition is CONDITIONAL


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Kernel:
    """What a map runs on each row."""

    body: Graph

    def with_body(self, body: Graph) -> Kernel:
        """A kernel with a copy of the body."""
        return Kernel(body)

    @functools.cached_property
    def counted(self) -> dict[Hashable, int]:
        """A number for each Loop, and for the id of each conditional: the control flow that data decides."""
        decided = filter(is_decided_by_data, ops_within(self.body))
        keys = dict.fromkeys(op.attributes.get("loop", op.id) for op in decided)
        return {key: index for index, key in enumerate(keys)}

    @property
    def used_dtypes(self) -> set[dtypes.dtype]:
        """The types that it computes."""
        return {t.dtype for op in ops_within(self.body) for t in op.outputs}

    def __repr__(self) -> str:
        return f"@{self.body.id}"


def stacked_specs(graph: Graph, rows: int) -> list[TensorSpec]:
    """The types of a graph's outputs, with an axis of rows in front."""
    return [TensorSpec((rows, *t.shape), t.dtype) for t in graph.outputs]


@multi_op(name="tiles.map", family=Family.CUSTOM, on_tiles=True)
def tile_map(operands: Sequence[Tensor], kernel: Kernel, tiles: Indices) -> Result:
    """Row i of the results is what the kernel makes of row i of the operands."""
    return Result(stacked_specs(kernel.body, len(tiles)), kernel=kernel, tiles=tiles)


def over_rows(graph: Graph, operands: Sequence[Tensor], rows: int) -> list[Tensor]:
    """Call a graph on each row in turn, in a repeat. An operand with one row gives it to every call."""
    context = get_current_context()
    results = [ops.init(spec.shape, spec.dtype, init_type="undef") for spec in stacked_specs(graph, rows)]
    step = draft_graph(graph.ir, f"{graph.id}_row")
    with ReplacedContext(context._replace(graphs=(step,))):
        row, arguments = graph_input((), dtypes.int32, "row"), []
        for t, inner in zip(operands, graph.inputs, strict=True):
            part = graph_input(t.shape, t.dtype, inner.name)
            if len(t) > 1:
                part = ops.dynamic_slice(part, row, [0], [1], True, zero_OOR=True)
            arguments.append(part.reshape_(inner.shape))
        for result, part in zip(results, ops.call(graph, *arguments), strict=True):
            target = graph_input(result.shape, result.dtype, "result", by_ref=True)
            ops.dynamic_update_(target, row, part.reshape_((1, *part.shape)), [0], [1], True, skip_OOR=True)
        step.add_output(row + 1)
    ops.repeat(step, rows, 0, *operands, *results)
    return results


tile_map.kind.expansion = Rule(lambda operands, kernel, tiles: over_rows(kernel.body, operands, len(tiles)))

# What a map becomes for a back end that takes its kernel. `docs/back-ends.md` describes it.
COMPUTE_SET = OpKind(
    "compute_set", exact=True, on_tiles=True, variadic=frozenset({"operands"}), returns_sequence=True
)


def check_tiles_exist(tiles: Indices, compute_tiles: int, io_tiles: int, subject: str) -> None:
    """Raise ValueError for a tile beyond the compute tiles."""
    if max(tiles) >= compute_tiles:
        taken = f", since numIOTiles takes {io_tiles}" * bool(io_tiles)
        raise ValueError(
            f"{subject} uses tile {max(tiles)}, but the compute tiles of an IPU are 0 to {compute_tiles - 1}{taken}"
        )
