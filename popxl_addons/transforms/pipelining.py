"""Turns the ops for one micro-batch into a pipeline whose stages work on different micro-batches at once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import popxl
from popxl import Op, Tensor, editing, ops
from popxl.extending import ERASED_TAG, as_int
from popxl.ops.checks import check_choice
from popxl.tensor import Constant
from popxl.transforms import GradGraphInfo
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.transforms._aliases import overwritten
from popxl_addons.transforms._building import fence
from popxl_addons.transforms._overlap import Streams, check_streams, with_overlapped_transfers
from popxl_addons.transforms._pipeline_steps import PipelineSteps
from popxl_addons.transforms._schedules import SCHEDULES, timetable
from popxl_addons.transforms._stages import Plan, Rings, StageGraph, Timetable, is_seed, with_seeds_held

__all__ = ["StageContext", "pipeline_ops", "pipelined_execution"]

Values = dict[Tensor, Tensor]

_USED_AFTER_PIPELINE = (
    "it was made inside a pipeline, where it has a value for each micro-batch, so it has none after the pipeline. "
    "To send every value to the host, call `ops.host_store(stream, t)` in its stage. To keep their sum, write "
    "`total = ops.init(t.shape, t.dtype)` before the pipeline, `total += t` in the stage, and use `total` afterwards"
)


class StageContext:
    """Records which stage each new op of a graph belongs to. `pipelined_execution` yields one."""

    def __init__(self) -> None:
        self._stage_of: dict[Op, int] = {}
        self._current: int | None = None

    def _record(self, op: Op) -> None:
        if self._current is None:
            raise RuntimeError(
                f"the {op.kind} at {op.source} is in a pipeline, so it must be in one of its stages"
            )
        self._stage_of[op] = self._current

    @contextmanager
    def stage(self, i: int) -> Iterator[None]:
        """Put the block's ops in stage `i`. Stages count from 0, can be opened again, and need not match IPUs."""
        self._current, outer = _as_stage(i), self._current
        try:
            yield
        finally:
            self._current = outer

    def stash_and_restore_tensor(self, t: Tensor, from_stage: int | None = None) -> Tensor:
        """The value that `t` had for this micro-batch in an earlier stage, by default the one that made it.

        A scalar comes back with the shape `(1,)`.
        """
        current = self._open_stage()
        if from_stage is None:
            if t.producer not in self._stage_of:
                raise RuntimeError(
                    f"no stage computes {t.name}, so say which one to stash it in with from_stage"
                )
            from_stage = self._stage_of[t.producer]
        if _as_stage(from_stage) >= current:
            raise TypeError(
                f"to restore {t.name} in stage {current}, from_stage must be less than {current}, not {from_stage}"
            )
        if t.producer and t.producer.is_a(ops.ipu_copy) and self._stage_of.get(t.producer) == from_stage:
            held = t  # a use in its own stage would make that stage wait for the copy
        else:
            with self.stage(from_stage), editing.beside(t):
                held = ops.identity(t)  # using it in a later stage stashes it
        with editing.beside(t):
            return ops.reshape(held, t.shape or (1,))

    def stash_and_restore_activations(
        self, call_info: ops.CallSiteInfo, grad_info: GradGraphInfo | GraphWithNamedArgs
    ) -> Values:
        """`grad_info.inputs_dict(call_info)`, with the values that the forward call had for this micro-batch.

        Shared tensors, such as weights, are passed as they are, unless they are seeds or an earlier stage writes them.
        """
        current = self._open_stage()
        if not isinstance(call_info, ops.CallSiteInfo) or call_info.op not in self._stage_of:
            raise RuntimeError("call_info must come from a call_with_info in a stage of this pipeline")
        forward = self._stage_of[call_info.op]
        if forward > current:
            raise TypeError(f"the forward call is in stage {forward}, which is after this one, {current}")
        info = grad_info.grad_graph_info if isinstance(grad_info, GraphWithNamedArgs) else grad_info
        arguments = info.inputs_dict(call_info)
        if forward == current:
            return arguments
        earlier = (op for op, stage in self._stage_of.items() if stage < current and not op.erased)
        written = editing.storage_of(t for op in earlier for t in overwritten(op))
        site, held = call_info.op, {}
        for t in dict.fromkeys(arguments.values()):
            varies = t.producer in self._stage_of or not written.isdisjoint(editing.storage_of([t]))
            if varies or (is_seed(t) and not isinstance(t, Constant)):
                # Right beside the call, since a later op of its stage may overwrite the tensor.
                there = (
                    editing.inserting(after=site) if t.producer is site else editing.inserting(before=site)
                )
                with there, self.stage(forward), editing.beside(t):
                    held[t] = ops.identity(t)
        return {inner: held.get(t, t) for inner, t in arguments.items()}

    def _open_stage(self) -> int:
        if self._current is None:
            raise RuntimeError("a tensor can be restored only inside `with pipeline.stage(...):`")
        return self._current


def _as_stage(index: int) -> int:
    if as_int(index, "a stage") < 0:
        raise ValueError(f"stages count from 0, so there is no stage {index}")
    return int(index)


def _check_settings(steps: int, schedule: str, overlap_io: Streams) -> None:
    if as_int(steps, "steps") < 1:
        raise ValueError(f"a pipeline needs at least one step, not {steps}")
    check_choice(schedule, SCHEDULES, "schedule")
    check_streams(overlap_io)


@contextmanager
def pipelined_execution(
    steps: int, schedule: str = "grouped", overlap_io: Streams = False
) -> Iterator[StageContext]:
    """Write the ops for one micro-batch in the block's stages, and they are replaced by a pipeline of `steps`.

    `pipeline_ops` describes the arguments.
    """
    _check_settings(steps, schedule, overlap_io)
    graph, context = popxl.gcg(), StageContext()
    hook = graph.register_op_created_hook(context._record)
    try:
        yield context
    finally:
        graph.remove_op_created_hook(hook)
    stages = {op: stage for op, stage in context._stage_of.items() if not op.erased}
    pipeline_ops(stages, steps, schedule, overlap_io)


def pipeline_ops(
    stages: Mapping[Op, int], steps: int, schedule: str = "grouped", overlap_io: Streams = False
) -> None:
    """Replace ops of one graph, which handle one micro-batch, by a pipeline that handles `steps` of them.

    A pipeline step runs the host loads of its stages, then their compute, then their host stores, and then the copies
    between IPUs. A value that a later stage uses stays with its micro-batch, and so does a seed that an earlier stage
    advances. Other tensors are shared, so writes to them add up. The pipeline is ordered after the graph's earlier
    ops and before its later ones, which cannot use its results.

    Args:
        stages: The stage of each op, from 0.
        steps: The number of micro-batches. Any number from 1 will do.
        schedule: With `"grouped"`, stage s works on micro-batch t - s in pipeline step t. With `"interleaved"` the
            stages of an IPU take turns, which about halves the stashes. `"sequential"` runs one micro-batch at a time.
        overlap_io: Whether host transfers run on the IO tiles during compute, or the streams whose transfers do. If
            `ir.options.numIOTiles` is 0, this sets it, unless the transfers are too short to repay those tiles.
    """
    _check_settings(steps, schedule, overlap_io)
    if not stages:
        return
    count = max(map(_as_stage, stages.values())) + 1
    grouped = Timetable(with_seeds_held(stages), range(count))
    plan = Plan(grouped, int(steps))  # its errors name the user's stages
    table = timetable(plan, schedule)
    if overlap_io:
        table = with_overlapped_transfers(table, overlap_io, int(steps))
    if table is not plan.table:
        plan = Plan(table, int(steps))
    last = plan.ops[-1]
    graph, following = last.graph, len(last.graph.ops_from(last)) - 1
    with editing.inserting(after=last), popxl.in_sequence():
        rings = Rings(plan.stashes)
        for stage in plan.stages:
            StageGraph(plan, stage, rings).build()
        PipelineSteps(plan, rings).emit()
    added = graph.ops_from(last)[1:]
    for op in plan.ops:
        op.tags[ERASED_TAG] = _USED_AFTER_PIPELINE
    editing.erase_ops(plan.ops)
    if len(added) > following:
        fence(added[0], added[-1 - following])
