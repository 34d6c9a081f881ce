"""The loops of reductions and products."""

from __future__ import annotations

import math

import numpy as np

from popxl import dtypes, ops
from popxl.loop_ir.builder import Axis, Builder, Point, apply, cast, loop_axes
from popxl.loop_ir.nodes import Index, Load, Scalar
from popxl.loop_ir.steps import Fold, views_in
from popxl.ops.arithmetic import greatest, least

_CHAINS = (
    16  # the running totals that share a long axis, so that their steps overlap and their errors stay small
)
_COLUMNS = 32  # the results that are totalled together
_FEWEST_COLUMNS = 4
_LONGEST_CHAIN = 1024  # terms of a sum that is not kept in the widest float

_OF_BOOLS = {
    **dict.fromkeys((ops.add.kind, greatest.kind), ops.logical_or.kind),
    **dict.fromkeys((ops.mul.kind, least.kind), ops.logical_and.kind),
}


def _identity(step: Fold) -> float:
    dtype = step.target.dtype
    if step.combine in (ops.add.kind, ops.mul.kind):
        return int(step.combine is ops.mul.kind)
    ends: tuple[float, float] = (0, 1) if dtype is dtypes.bool else (-math.inf, math.inf)
    if dtype.is_int:
        ends = np.iinfo(dtype.as_numpy()).min, np.iinfo(dtype.as_numpy()).max
    return ends[step.combine is least.kind]


class _Folder:
    def __init__(self, b: Builder, step: Fold) -> None:
        self.b, self.step, self.identity = b, step, _identity(step)
        self.combine = _OF_BOOLS[step.combine] if step.target.dtype is dtypes.bool else step.combine
        self.views, axes = views_in(step.value), range(len(step.shape))
        self.kept = loop_axes(step.target.shape, axes, [step.target, *self.views])
        self.reduced = loop_axes(step.shape, [a for a in axes if step.target.shape[a] == 1], self.views)
        self.terms = math.prod(count for _, count in self.reduced)

    def write(self) -> None:
        """Run along whichever of the two innermost loops is more often adjacent in memory."""
        b, kept, reduced = self.b, self.kept, self.reduced
        is_long = bool(reduced) and reduced[-1][1] >= _CHAINS
        if not self.terms:
            with b.loops(kept, independent=True) as point:
                b.assign(b.element(self.step.target, point), self.identity)
        elif (
            kept
            and kept[-1][1] >= _FEWEST_COLUMNS
            and self._gaps(kept[-1]) < max(1, self._gaps(*reduced[-1:]))
        ):
            (axis, count), width = kept[-1], min(kept[-1][1], _COLUMNS)
            with b.loops(kept[:-1]) as point:
                with b.loop(count // width) as block:
                    self._in_columns(point, axis, block * width, width)
                if count % width:
                    self._in_columns(point, axis, Index(count - count % width), count % width)
        else:
            with b.loops(kept) as point:
                self._finish(point, self._in_chains(point) if is_long else self._in_order(point))

    def _gaps(self, loop: Axis | None = None) -> int:
        return sum(view.strides[loop[0]] not in (0, 1) for view in self.views) if loop else 0

    def _dtype(self, chain: int) -> dtypes.dtype:
        dtype = self.step.target.dtype.compute_dtype
        drifts = dtype is dtypes.float32 and self.combine is ops.add.kind and chain > _LONGEST_CHAIN
        return self.b.widest if drifts else dtype

    def _take_in(self, total: Scalar | Load, point: Point) -> None:
        term = cast(self.b.value(self.step.value, point), self.step.target.dtype.compute_dtype)
        self.b.assign(total, apply(self.combine, total, cast(term, total.dtype)))

    def _finish(self, point: Point, total: Scalar | Load) -> None:
        self.b.assign(
            self.b.element(self.step.target, point), cast(total, self.step.target.dtype.compute_dtype)
        )

    def _in_order(self, point: Point) -> Scalar:
        total = self.b.variable("total", self._dtype(self.terms), self.identity)
        with self.b.loops(self.reduced) as inner:
            self._take_in(total, {**point, **inner})
        return total

    def _in_chains(self, point: Point) -> Load:
        b, (axis, count) = self.b, self.reduced[-1]
        totals = b.array("totals", self._dtype(self.terms // _CHAINS), _CHAINS, is_local=True)
        with b.loop(_CHAINS, independent=True) as lane:
            b.assign(Load(totals, lane), self.identity)
        with b.loops(self.reduced[:-1]) as inner:
            with b.loop(count // _CHAINS) as block, b.loop(_CHAINS, independent=True) as lane:
                self._take_in(Load(totals, lane), {**point, **inner, axis: block * _CHAINS + lane})
            if rest := count % _CHAINS:
                with b.loop(rest, independent=True) as lane:
                    self._take_in(Load(totals, lane), {**point, **inner, axis: lane + (count - rest)})
        width = _CHAINS
        while width := width // 2:
            with b.loop(width, independent=True) as lane:
                b.assign(
                    Load(totals, lane), apply(self.combine, Load(totals, lane), Load(totals, lane + width))
                )
        return Load(totals, Index())

    def _in_columns(self, point: Point, axis: int, first: Index, width: int) -> None:
        b = self.b
        totals = b.array("totals", self._dtype(self.terms), width, is_local=True)
        with b.loop(width, independent=True) as lane:
            b.assign(Load(totals, lane), self.identity)
        with b.loops(self.reduced) as inner, b.loop(width, independent=True) as lane:
            self._take_in(Load(totals, lane), {**point, **inner, axis: first + lane})
        with b.loop(width, independent=True) as lane:
            self._finish({**point, axis: first + lane}, Load(totals, lane))


def write_fold(b: Builder, step: Fold) -> None:
    """Add the loops of a Fold. The order of its terms follows from its shape and strides alone."""
    _Folder(b, step).write()
