"""The gradient of a while loop: a loop goes backwards through the trips, and recomputes each state from a checkpoint.

The number of trips is not known in advance, so the stash has a fixed size. It holds the latest state whose trip number
ends in 0, 1, 2... zero bits, and the first state. Clearing the lowest set bit of a number thus gives a checkpoint, and
n trips cost about n log2(n) / 2 runs of the body. The multiples of the largest power of two come from the first state.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import numpy as np

from popxl import dtypes, ops
from popxl._ir import Graph, Op, Tensor, get_current_context
from popxl._ir.placement import placement_of
from popxl._ir.tensor.base import as_constant
from popxl.editing import set_role
from popxl.editing.cloning import beside, counterpart
from popxl.ops.casts import with_meta_shape_
from popxl.ops.while_loop import CHECKPOINT_LEVELS, TRIP_TAG, Loop
from popxl.transforms.autodiff.loops import LoopBuilder, RepeatGradient
from popxl.transforms.autodiff.state import AutodiffState, ValueOf
from popxl.transforms.autodiff.writes import clone_out_of_place

# A number's row of the stash is how many of these it has no bit in common with.
_MASKS = np.array([*(2**level - 1 for level in range(1, CHECKPOINT_LEVELS + 1)), -1], np.int32)


def _int(value: object) -> Tensor:
    return as_constant(value, dtypes.int32)


def _row_of(number: Tensor) -> Tensor:
    return ops.sum(ops.cast(ops.equal(ops.bitwise_and(number, _int(_MASKS)), _int(0)), dtypes.int32))


def _checkpoint_before(number: Tensor) -> Tensor:
    is_far = ops.equal(ops.bitwise_and(number, _int(_MASKS[-2])), _int(0))
    return ops.where(is_far, _int(0), ops.bitwise_and(number, number - 1))


def _here(t: Tensor) -> Tensor:
    ipu, place = get_current_context().placement.ipu, placement_of(t)
    return t if place is None or place.ipu == ipu else ops.ipu_copy(t, ipu, place.ipu)


def _stored(table: Tensor, row: Tensor, value: Tensor) -> Tensor:
    return ops.dynamic_update_(
        table, _here(row), value.reshape_((1, *value.shape)), [0], [1], True, skip_OOR=True
    )


class WhileGradient(RepeatGradient):
    """One while loop's gradient."""

    def __init__(self, op: Op, state: AutodiffState, value_of: ValueOf) -> None:
        super().__init__(op, state, value_of)
        self._trips = op.outputs[1]
        self._loop: Loop = op.attributes["loop"]

    def _cloned(self, body: Graph, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The user's body stands in the place of its call, so that it may write in place as a repeat's may."""
        clone = super()._cloned
        return clone_out_of_place(body, inputs, lambda op: clone if op.tag(TRIP_TAG) else None)

    def _builder(self, part: Literal["reversed", "recomputed"]) -> LoopBuilder:
        graph = self._state.new_graph(f"{self._name}_{part}")
        return LoopBuilder(graph, self._loop._replace(parts=(*self._loop.parts, part)))

    @contextmanager
    def _backwards(self, saved: list[Tensor]) -> Iterator[tuple[LoopBuilder, dict[Tensor, Tensor]]]:
        live = self._needed_for([t for t in saved if t in self._carried])
        given = {t: self._value_of(outer) for t, outer in self._arguments.items() if t in live or t in saved}
        trips, loop = self._value_of(self._trips), self._builder("reversed")
        with loop.inside():
            with beside(self._trips):
                left = loop.given(trips)
                number = left - 1
                loop.carry(left, number)
                loop.goes_on(lambda: ops.greater(trips, _int(0)), ops.greater(number, _int(0)))
            values = {t: loop.given(value) for t, value in given.items() if t not in self._carried}
            tables = {}
            for t in filter(self._carried.__contains__, given):
                with self._beside(t):
                    tables[t] = loop.made(lambda: _new_stash(given[t]))  # noqa: B023
            if tables:
                with beside(self._trips):
                    start = loop.made(lambda: _int(0))
                    loop.carry(start, _checkpoint_before(number))
                values |= self._recomputed(
                    loop, start, number, tables, {t: values[t] for t in values if t in live}
                )
            yield loop, {t: values[t] for t in saved}

    def _recomputed(
        self,
        outer: LoopBuilder,
        start: Tensor,
        end: Tensor,
        tables: dict[Tensor, Tensor],
        fixed: dict[Tensor, Tensor],
    ) -> dict[Tensor, Tensor]:
        """The state at the trip `end`, from the checkpoint at `start`. The states on the way go to the stash."""
        with beside(self._trips):
            row = _row_of(start)
        first = dict(fixed)
        for t, table in tables.items():
            with self._beside(t):
                value = ops.dynamic_slice(table, _here(row), [0], [1], True, zero_OOR=True)
                first[t] = with_meta_shape_(value.reshape_(t.shape), t.meta_shape)
        loop = self._builder("recomputed")
        with loop.inside():
            with beside(self._trips):
                number = loop.given(start)
                loop.carry(number, following := number + 1)
                loop.goes_on(lambda: ops.greater(end, start), ops.greater(loop.given(end), following))
                row = _row_of(following)
            mapping = {t: loop.given(value) for t, value in first.items()}
            inputs, stashes = dict(mapping), {t: loop.given(table) for t, table in tables.items()}
            self._replay(self._needed_for(list(tables)), mapping)
            for t, stash in stashes.items():
                with self._beside(t):
                    loop.carry(inputs[t], value := counterpart(self._carried[t], mapping))
                    loop.carry(stash, set_role(_stored(stash, row, value), "stashes", of=self._carried[t]))
        results = loop.run()
        for t, table in tables.items():
            outer.carry(table, results[stashes[t]])
        return {t: results[inputs[t]] for t in tables}


def _new_stash(first: Tensor) -> Tensor:
    return set_role(ops.broadcast_to(first, (len(_MASKS) + 1, *first.shape)), "stashes", of=first)
