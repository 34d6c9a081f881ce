"""Places a graph over several IPUs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from popxl import editing, ops
from popxl._base.arguments import as_int
from popxl._ir import Context, Family, Graph, Op, ReplacedContext
from popxl._ir.graph import ops_under
from popxl._ir.mutation import set_attributes
from popxl.compiler.target import Backend
from popxl.editing.placing import Mover, copy_of
from popxl.errors import OutOfMemoryError
from popxl.model import Chip, cost_model
from popxl.transforms.ipu_copies import insert_ipu_copies
from popxl.transforms.sharding.assignment import Assignment
from popxl.transforms.sharding.costs import op_costs
from popxl.transforms.sharding.stages import Cutter, Footprints, Stage

_USABLE_MEMORY = 0.85  # the rest is for code and kernels' scratch
_CALLS_PER_STAGE = 4  # a call is inlined if it is more than this share of a stage


class Shard(NamedTuple):
    """The planned load of one IPU: its cost in the back end's unit (cycles, for a chip), and its tensors' bytes."""

    cost: float
    nbytes: int


def auto_shard(
    graph: Graph,
    n: int,
    chip: Chip | str | None = None,
    *,
    backend: Backend | None = None,
    shares: Sequence[float] | None = None,
) -> tuple[Shard, ...]:
    """Spread a graph over IPUs 0 to n - 1 in place, and insert the `ipu_copy` ops. No value changes.

    Each IPU gets consecutive ops, cut so that the busiest has the fewest cycles and all fit the chip. A write
    stays with the tensor that it writes. Large calls are inlined, so keep no `CallSiteInfo` across this. Shard a
    forward graph before `autodiff`, and each gradient op goes where its forward op is.

    Args:
        graph: A graph whose ops are all on one IPU.
        n: The most IPUs to use.
        chip: The chip whose costs and memory count, as for `popxl.estimate`.
        backend: Another source of costs.
        shares: How much of the cost each IPU should get, relative to the others. By default they get the same.

    Returns:
        The load of each IPU that is used.

    Raises:
        OutOfMemoryError: No such cuts fit the chip.
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"auto_shard needs a Graph, not {type(graph).__name__}")
    if as_int(n, "n") < 1:
        raise ValueError(f"n must be at least 1, not {n}")
    shares = [1.0] * int(n) if shares is None else list(shares)
    if len(shares) != n or not all(0 < share < math.inf for share in shares):
        raise ValueError(f"shares must have a positive number for each of {n} IPUs, not {shares}")
    _check_unsharded(graph)
    model = cost_model(graph.ir, chip)
    sharder = _Sharder(shares, backend or model, model.chip)
    with ReplacedContext(Context((graph,))):
        stages = sharder.shard(graph)[0]
    insert_ipu_copies(
        graph, input_ipus={t: ipu for a in sharder.assignments for t, ipu in a.input_ipus().items()}
    )
    return tuple(Shard(stage.cost, stage.nbytes) for stage in stages)


def _check_unsharded(graph: Graph) -> None:
    first = None
    for op in ops_under(graph):
        first = first or op
        if op.ipu != first.ipu or op.is_a(ops.ipu_copy):
            raise ValueError(f"{graph.title} is already spread over IPUs: see its {op.kind} at {op.source}")


class _Sharder:
    def __init__(self, shares: Sequence[float], backend: Backend, chip: Chip) -> None:
        self._shares, self._count, self._backend, self._chip = shares, len(shares), backend, chip
        self._mover = Mover()
        self.assignments: list[Assignment] = []

    def shard(self, graph: Graph) -> tuple[list[Stage], Assignment]:
        """Move the ops, and leave the copies to be inserted."""
        costs = self._inline_large_calls(graph)
        loop = max(costs, key=costs.__getitem__, default=None)
        if loop is not None and (loop.family is not Family.REPEAT or 2 * costs[loop] <= sum(costs.values())):
            loop = None
        assignment = Assignment(graph, self._mover, loop)
        self.assignments.append(assignment)
        if loop is not None:
            return self._shard_loop(loop, assignment), assignment
        stages, listed = self._cut(graph, costs), graph.ops
        assignment.place({listed[i]: ipu for ipu, stage in enumerate(stages) for i in stage.positions})
        return stages, assignment

    def _inline_large_calls(self, graph: Graph) -> dict[Op, float]:
        while True:
            costs = op_costs(graph, self._backend)
            limit = sum(costs.values()) / (self._count * _CALLS_PER_STAGE) if self._count > 1 else math.inf
            large = [op for op, cost in costs.items() if op.family is Family.CALL and cost > limit]
            if not large:
                return costs
            for call in large:
                editing.inline_call(call)

    def _cut(self, graph: Graph, costs: dict[Op, float]) -> list[Stage]:
        footprints, capacity = Footprints(graph), self._chip.memory_bytes * _USABLE_MEMORY
        cutter = Cutter(list(costs.values()), footprints, capacity)
        stages = cutter.cut(self._shares)
        if stages is None:
            fewest = len(cutter.fewest() or ())
            sizes = [a + b for a, b in zip(footprints.resident, footprints.working, strict=True)]
            largest = graph.ops[sizes.index(max(sizes))]
            alone = f"The {largest.kind} at {largest.source} alone needs {max(sizes):,}"
            raise OutOfMemoryError(
                f"{graph.title} does not fit {self._count} IPUs with {int(capacity):,} bytes for tensors each. "
                + (f"It needs {fewest}" if fewest else alone)
            )
        return stages

    def _shard_loop(self, loop: Op, around: Assignment) -> list[Stage]:
        """Spread the body of a loop that is most of a graph's work."""
        callee = loop.sites[0][0]
        callee = callee.with_graph(copy_of(callee.graph))
        set_attributes(loop, {"callee": callee})
        stages, inner = self.shard(callee.graph)
        around.place_around_loop([*map(inner.ipu_of, callee.inputs)], [*map(inner.ipu_of, callee.carried)])
        return stages
