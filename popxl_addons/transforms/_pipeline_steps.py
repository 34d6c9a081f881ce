"""Writes out a timetable: the pipeline steps that fill and drain the pipeline, and a loop between them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import popxl
from popxl import Op, Tensor, editing, ops
from popxl.tensor import Constant
from popxl_addons.transforms._building import loop
from popxl_addons.transforms._stages import Plan, Rings, Stage

Values = dict[Tensor, Tensor]
InFlight = dict[tuple[int, Tensor], Tensor]  # by the receiving stage and the original tensor


class _Round(NamedTuple):
    """One period's steps, in which the micro-batch of this number starts. A loop's body has its first number."""

    number: int
    shared: Values
    in_loop: bool = False


class PipelineSteps:
    """Adds a plan's pipeline steps to the current graph."""

    def __init__(self, plan: Plan, rings: Rings) -> None:
        self._stages, self._table, self._count = plan.stages, plan.table, plan.micro_batches
        used = [t for stage in plan.stages for t in stage.arguments]
        for stage in plan.stages:
            results = set(stage.results)
            used += (op.inputs[0] for op in (*stage.stores, *stage.copies) if op not in results)
        self._shared = dict.fromkeys(
            t for t in used if plan.stage_of(t) is None and not isinstance(t, Constant)
        )
        self._written = {*rings.rings.values(), *rings.cursors.values()}
        self._written.update(*(stage.written for stage in plan.stages))

    def emit(self) -> None:
        """The rounds in which every stage has a micro-batch are the loop."""
        ramp, shared = (len(self._stages) - 1) // self._table.period, {t: t for t in self._shared}
        in_flight: InFlight = {}
        for number in range(ramp):
            in_flight = self._round(_Round(number, shared), in_flight)
        keys = list(in_flight)

        def body(carried: list[Tensor], inner: Values) -> list[Tensor]:
            sent = self._round(_Round(ramp, inner, True), dict(zip(keys, carried, strict=True)))
            return [sent[key] for key in keys]

        last = loop("pipeline", self._count - ramp, list(in_flight.values()), shared, self._written, body)
        in_flight = dict(zip(keys, last, strict=True))
        for number in range(max(self._count, ramp), self._count + ramp):
            in_flight = self._round(_Round(number, shared), in_flight)

    def _round(self, now: _Round, in_flight: InFlight) -> InFlight:
        period = self._table.period
        for phase in range(period):
            due = self._stages[phase::period]
            active = [stage for stage in due if 0 <= now.number - stage.index // period < self._count]
            in_flight = self._step(now, active, in_flight)
        return in_flight

    def _step(self, now: _Round, stages: Sequence[Stage], in_flight: InFlight) -> InFlight:
        """Run the stages on what each was sent. Returns what each stage is sent for the next step."""
        known: dict[tuple[int, Tensor | Op], Tensor] = {**in_flight}  # type: ignore[dict-item]

        def value(index: int, t: Tensor) -> Tensor:
            return known.get((index, t), now.shared.get(t, t))

        def transfer(transfers: Iterable[tuple[int, Op]]) -> None:
            for index, op in transfers:
                mapping = {t: known.get((index, op), value(index, t)) for t in op.inputs}
                with self._numbered(now, index):
                    editing.clone_ops(op, mapping)
                known.update(((index, t), mapping[t]) for t in op.outputs)

        transfer((stage.index, op) for stage in stages for op in stage.loads)
        # The compute tiles go on once the last exchange has begun, so there must be only one.
        if overlapped := [(stage.index, op) for stage in stages for op in stage.overlapped]:
            shares_stream = len({op.channel for _, op in overlapped}) < len(overlapped)
            with popxl.merge_exchange(), popxl.in_sequence(shares_stream):
                transfer(overlapped)
        for stage in stages:
            if stage.graph is not None:
                with (
                    editing.beside(*stage.graph.outputs, *stage.arguments),
                    editing.scratch_arguments(),
                    self._numbered(now, stage.index),
                ):
                    results = ops.call(stage.graph, *(value(stage.index, t) for t in stage.arguments))
                known.update(zip([(stage.index, key) for key in stage.results], results, strict=True))
        transfer((stage.index, op) for stage in stages for op in stage.stores)
        copies = [(stage.index, op) for stage in stages for op in stage.copies]
        transfer(sorted(copies, key=lambda copy: _turn(copy[1])))
        following = (after for stage in stages for after in self._stages[stage.index + 1 : stage.index + 2])
        return {(stage.index, t): value(stage.index - 1, t) for stage in following for t in stage.received}

    def _numbered(self, now: _Round, index: int) -> AbstractContextManager[object]:
        table = self._table
        stage = table.stages[index] if table.stages[-1] else None  # a lone stage needs no number
        return editing.for_micro_batch(now.number - index // table.period, now.in_loop, stage)


def _turn(copy: Op) -> int:
    """From the IO tiles, between IPUs, and then to the IO tiles. Copies of a kind merge only if they are adjacent."""
    if copy.is_a(ops.ipu_copy):
        return 1
    return 2 if copy.outputs[0].tile_set == "io" else 0
