"""Ops that only rearrange elements. They take every dtype."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

from popxl import ops
from popxl._base.arguments import Shape, as_int, as_ints, as_shape, is_listed
from popxl._ir import Tensor, TensorSpec
from popxl._ir.naming import its_operand
from popxl._ir.storage.view import concatenate
from popxl.errors import ShapeError
from popxl.ops.checks import at_least_one, broadcast_shapes, check_axis
from popxl.ops.define import Result, copying, multi_op, op
from popxl.ops.indexing import with_size

__all__ = [
    "broadcast_to",
    "concat",
    "concat_",
    "expand",
    "flatten",
    "flatten_",
    "reshape",
    "reshape_",
    "split",
    "squeeze",
    "transpose",
    "transpose_",
    "unsqueeze",
]


def _reshaped(t: Tensor, shape: Shape) -> Result:
    return Result(t.spec if shape == t.shape else TensorSpec(shape, t.dtype), shape=shape)


@op(named_after=its_operand)
def reshape_(t: Tensor, shape: Iterable[int]) -> Result:
    """The same elements, in row-major order, in another shape. One size may be -1."""
    sizes = as_ints(shape, "shape")
    if sizes.count(-1) > 1 or any(size < -1 or (size == 0 and t.nelms) for size in sizes):
        raise ValueError(f"sizes must be positive, apart from one -1, but the shape is {sizes}")
    known = math.prod(size for size in sizes if size != -1)
    resolved = tuple(t.nelms // max(known, 1) if size == -1 else size for size in sizes)
    if math.prod(resolved) != t.nelms:
        raise ShapeError(f"{t.nelms} elements cannot take the shape {sizes}")
    return _reshaped(t, resolved)


@op(named_after=its_operand)
def flatten_(t: Tensor) -> Result:
    """All elements along one axis."""
    return _reshaped(t, (t.nelms,))


@op(copies=True)
def squeeze(t: Tensor, axes: Iterable[int] | None = None) -> Result:
    """Drop the given axes of size 1, or all of them."""
    listed = [i for i, size in enumerate(t.shape) if size == 1] if axes is None else as_ints(axes, "axes")
    dropped = {axis % t.rank for axis in listed if -t.rank <= axis < t.rank and t.shape[axis] == 1}
    if len(dropped) != len(listed):
        raise ValueError(f"the axes {listed} must be distinct axes of size 1 in the shape {t.shape}")
    return _reshaped(t, tuple(size for i, size in enumerate(t.shape) if i not in dropped))


@op(copies=True)
def unsqueeze(t: Tensor, axes: int | Iterable[int]) -> Result:
    """Insert axes of size 1. They are counted in the result, as for `np.expand_dims`."""
    listed = as_ints(axes, "axes")
    rank = t.rank + len(listed)
    added, sizes = {check_axis(axis, rank) for axis in listed}, iter(t.shape)
    if len(added) != len(listed):
        raise ValueError(f"the axes {listed} must be distinct")
    return _reshaped(t, tuple(1 if axis in added else next(sizes) for axis in range(rank)))


for _reshaping in (reshape_, flatten_, squeeze, unsqueeze):
    _reshaping.view(lambda t, shape: t.reshape(shape))
    _reshaping.gradient(lambda g, t: reshape(g, t.shape))

reshape = copying(reshape_)
flatten = copying(flatten_)


@op(named_after=its_operand)
def transpose_(t: Tensor, permutation: Iterable[int] | None = None) -> Result:
    """Reorder all the axes, as `np.transpose` does. By default they are reversed."""
    listed = tuple(reversed(range(t.rank))) if permutation is None else as_ints(permutation, "permutation")
    if not all(-t.rank <= axis < t.rank for axis in listed):
        raise ValueError(f"the permutation {listed} names an axis that a tensor of rank {t.rank} lacks")
    order = tuple(axis % t.rank for axis in listed)
    if sorted(order) != list(range(t.rank)):
        raise ShapeError(f"the permutation {listed} must name each of the {t.rank} axes once")
    return Result(TensorSpec([t.shape[axis] for axis in order], t.dtype), permutation=order)


transpose_.view(lambda t, permutation: t.transpose(permutation))
transpose_.gradient(lambda g, permutation: transpose(g, [permutation.index(i) for i in range(g.rank)]))
transpose = copying(transpose_)


def _broadcast(t: Tensor, shape: Shape) -> Result:
    if broadcast_shapes(t.shape, shape) != shape:
        raise ShapeError(f"the shape {t.shape} does not broadcast to {shape}")
    return _reshaped(t, shape)


@op(copies=True)
def broadcast_to(t: Tensor, shape: Iterable[int]) -> Result:
    """Repeat `t` along new leading axes and along axes of size 1."""
    return _broadcast(t, as_shape(shape))


@op(copies=True)
def expand(t: Tensor, shape: Iterable[int]) -> Result:
    """`broadcast_to`, where a size of -1 keeps the size that the axis has, as in PyTorch."""
    sizes = as_ints(shape, "shape")
    kept = [t.shape[i] if size == -1 and i >= -t.rank else size for i, size in enumerate(sizes, -len(sizes))]
    return _broadcast(t, as_shape(kept))


for _broadcasting in (broadcast_to, expand):
    _broadcasting.view(lambda t, shape: t.broadcast(shape))
    _broadcasting.gradient(lambda g: g)


@op()
def concat_(ts: Iterable[Tensor], axis: int = 0) -> Result:
    """The tensors end to end along `axis`."""
    parts = at_least_one(ts)
    first = parts[0]
    axis = check_axis(axis, first.rank)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for part in parts:
        if part.dtype is not first.dtype:
            raise TypeError(f"the tensors must share a dtype, but {first.dtype.name} != {part.dtype.name}")
        if (part.rank, part.shape[:axis], part.shape[axis + 1 :]) != (first.rank, before, after):
            raise ShapeError(f"the shapes {first.shape} and {part.shape} may differ only on axis {axis}")
    return Result(
        TensorSpec((*before, sum(part.shape[axis] for part in parts), *after), first.dtype), axis=axis
    )


concat_.view(lambda ts, axis: concatenate(ts, axis))
concat_.gradient(lambda g, ts, axis: {"ts": split(g, [t.shape[axis] for t in ts], axis)})
concat = copying(concat_)


@multi_op(named_after=its_operand)
def split(t: Tensor, splits: int | Iterable[int], axis: int = 0) -> Result:
    """A list of copies of consecutive parts: `splits` equal ones, or parts of the listed lengths."""
    axis = check_axis(axis, t.rank)
    length = t.shape[axis]
    if is_listed(splits):
        lengths = as_ints(splits, "splits")
        if sum(lengths) != length or min(lengths, default=0) < 0:
            raise ShapeError(f"the lengths {lengths} must add up to {length}, the size of axis {axis}")
    else:
        count = as_int(splits, "splits")
        if count < 1 or length % count:
            raise ValueError(f"axis {axis}, of size {length}, cannot be cut into {count} equal parts")
        lengths = (length // count,) * count
    specs = [TensorSpec(with_size(t.shape, axis, size), t.dtype) for size in lengths]
    return Result(specs, splits=lengths, axis=axis)


@split.expansion
def _(t: Tensor, splits: Shape, axis: int) -> list[Tensor]:
    bounds = itertools.pairwise(itertools.accumulate(splits, initial=0))
    return [ops.slice_(t, start, stop, axis=axis) for start, stop in bounds]


split.gradient(lambda g, axis: concat(g, axis))


def diagonal(t: Tensor) -> Tensor:
    """The main diagonal of a matrix."""
    if t.rank != 2:
        raise ValueError(f"only a matrix has a diagonal, but {t.name} has the shape {t.shape}")
    rows, columns = t.shape
    return ops.subsample(ops.slice(flatten(t), 0, min(rows, columns) * (columns + 1)), columns + 1)
