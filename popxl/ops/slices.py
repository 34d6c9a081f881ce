"""Slices whose bounds are known when the graph is built."""

from __future__ import annotations

import builtins
from collections.abc import Iterable, Sequence
from typing import Any

from popxl import ops
from popxl._base.arguments import Shape, as_int, as_ints, is_listed
from popxl._ir import Tensor, TensorSpec, View
from popxl.errors import ShapeError
from popxl.ops.assign import copy_var_update_
from popxl.ops.checks import check_axis
from popxl.ops.define import Result, constructor, copying, op

__all__ = ["slice", "slice_", "subsample"]

Bounds = int | Iterable[int | None] | None
Ranges = tuple[range, ...]


def _selected(t: Tensor, ranges: Sequence[range]) -> Result:
    return Result(TensorSpec([len(positions) for positions in ranges], t.dtype), ranges=tuple(ranges))


def _listed(bounds: Any, what: str) -> list[int | None]:
    entries = bounds if is_listed(bounds) else [bounds]
    return [None if entry is None else as_int(entry, what) for entry in entries]


@op()
def slice_(
    t: Tensor,
    start: Bounds = None,
    stop: Bounds = None,
    step: Bounds = None,
    axis: int | Iterable[int] | None = None,
) -> Result | Tensor:
    """Python slices on the given axes (by default the leading ones), keeping the rank.

    Each argument is None, an int or a list. With no bounds and no step, `t` itself is returned.
    """
    if start is None and stop is None and step is None:
        return t
    arguments = {"start": start, "stop": stop, "step": step, "axis": axis}
    given = {name: _listed(value, name) for name, value in arguments.items() if value is not None}
    count = len(next(iter(given.values())))
    if any(len(entries) != count for entries in given.values()):
        raise ValueError(f"the lists must be equally long, but are {given}")
    ranges = [range(size) for size in t.shape]
    for entry, along in enumerate(given.get("axis", range(count))):
        along = check_axis(along, t.rank)
        bounds = (given[name][entry] if name in given else None for name in ("start", "stop", "step"))
        ranges[along] = ranges[along][builtins.slice(*bounds)]
    return _selected(t, ranges)


@op(copies=True)
def subsample(t: Tensor, strides: int | Iterable[int]) -> Result:
    """`t[::strides[0], ::strides[1], ...]`. Missing strides are 1."""
    steps = as_ints(strides, "strides")
    if len(steps) > t.rank:
        raise ValueError(f"there are {len(steps)} strides for {t.rank} axes")
    if min(steps, default=1) < 1:
        raise ShapeError(f"strides must be at least 1, but are {steps}")
    steps += (1,) * (t.rank - len(steps))
    return _selected(t, [range(0, size, step) for size, step in zip(t.shape, steps, strict=True)])


@op()
def select_(t: Tensor, ranges: Sequence[range]) -> Result:
    """Keep the positions of one range per axis."""
    return _selected(t, ranges)


@op()
def embed(t: Tensor, shape: Shape, ranges: Ranges) -> Result:
    """Zeros of `shape`, with `t` at the positions of one range per axis. It is the adjoint of a slice."""
    return Result(TensorSpec(shape, t.dtype), shape=tuple(shape), ranges=tuple(ranges))


@embed.expansion
def _(t: Tensor, shape: Shape, ranges: Ranges) -> Tensor:
    result = ops.init(shape, t.dtype)
    copy_var_update_(select_(result, ranges), t)
    return result


embed.gradient(lambda g, ranges: select(g, ranges))


def _select_view(t: View, ranges: Ranges) -> View:
    for axis, positions in enumerate(ranges):
        if positions != range(t.shape[axis]):
            t = t.slice(axis, positions)
    return t


for _slicing in (slice_, subsample, select_):
    _slicing.view(_select_view)
    _slicing.gradient(lambda g, t, ranges: embed(g, t.shape, ranges))

slice = copying(slice_)


@constructor(slice)
def select(t: Tensor, ranges: Sequence[range]) -> Result:
    """A copy of the positions of one range per axis."""
    return _selected(t, ranges)
