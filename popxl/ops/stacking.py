"""Ops that build a larger tensor out of copies. They take every dtype."""

from __future__ import annotations

from collections.abc import Iterable

from popxl import ops
from popxl._base.arguments import Shape, as_int, as_shape
from popxl._ir import Tensor, TensorSpec
from popxl.dtype_sets import EVERY
from popxl.errors import ShapeError
from popxl.ops.checks import at_least_one, check_axis, common_dtype
from popxl.ops.define import Result, op
from popxl.ops.indexing import with_axis, with_size

__all__ = ["repeat_interleave", "stack", "tile"]


def _padded(sizes: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(sizes)) + sizes


@op()
def tile(t: Tensor, reps: int | Iterable[int]) -> Result:
    """All of `t`, `reps[i]` times along axis `i`. As in `np.tile`, the shorter of the two gains leading 1s."""
    counts = _padded(as_shape(reps, "reps"), t.rank)
    shape = [count * size for count, size in zip(counts, _padded(t.shape, len(counts)), strict=True)]
    return Result(TensorSpec(shape, t.dtype), reps=counts)


@tile.expansion
def _(t: Tensor, reps: Shape) -> Tensor:
    sizes = _padded(t.shape, len(reps))
    once: list[int] = []
    repeated: list[int] = []
    for count, size in zip(reps, sizes, strict=True):
        once += [size] if count == 1 else [1, size]
        repeated += [size] if count == 1 else [count, size]
    shape = [count * size for count, size in zip(reps, sizes, strict=True)]
    return ops.broadcast_to(t.reshape_(once), repeated).reshape_(shape)


@op()
def repeat_interleave(t: Tensor, repeats: int, axis: int) -> Result:
    """Each element `repeats` times in a row along `axis`, as `np.repeat`."""
    axis, repeats = check_axis(axis, t.rank), as_int(repeats, "repeats")
    if repeats < 0:
        raise ValueError(f"repeats cannot be negative, but is {repeats}")
    spec = TensorSpec(with_size(t.shape, axis, t.shape[axis] * repeats), t.dtype)
    return Result(spec, repeats=repeats, axis=axis)


@repeat_interleave.expansion
def _(t: Tensor, repeats: int, axis: int) -> Tensor:
    repeated = ops.broadcast_to(
        t.reshape_(with_axis(t.shape, axis + 1)), with_axis(t.shape, axis + 1, repeats)
    )
    return repeated.reshape_(with_size(t.shape, axis, t.shape[axis] * repeats))


@op()
def stack(ts: Iterable[Tensor], axis: int = 0) -> Result:
    """Tensors of one shape, side by side along a new axis."""
    parts = at_least_one(ts)
    shape = parts[0].shape
    axis = check_axis(axis, len(shape) + 1)
    for part in parts:
        if part.shape != shape:
            raise ShapeError(f"the tensors must share a shape, but {shape} != {part.shape}")
    return Result(TensorSpec(with_axis(shape, axis, len(parts)), common_dtype(parts, EVERY)), axis=axis)


stack.expansion(lambda ts, axis: ops.concat_([t.reshape_(with_axis(t.shape, axis)) for t in ts], axis))
