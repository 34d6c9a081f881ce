"""Ops that mark or count which class each element falls in."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

import numpy as np

from popxl import dtypes, ops
from popxl._base.arguments import is_listed
from popxl._ir import Constant, Tensor, TensorSpec, Variable
from popxl._ir.tensor.base import as_constant
from popxl.dtype_sets import COMPUTED_IN_FLOAT32, INTEGERS, REALS
from popxl.errors import ShapeError
from popxl.ops.checks import as_number, check_axis, check_dtype
from popxl.ops.composite import scalar
from popxl.ops.define import Result, op
from popxl.ops.index_checks import IndexBounds
from popxl.ops.indexing import iota_along, sum_along_axis, with_axis

__all__ = ["histogram", "onehot"]


def _known_count(num_classes: Tensor) -> int:
    check_dtype(num_classes, REALS, "num_classes")
    if not isinstance(num_classes, Constant | Variable):
        raise ShapeError("num_classes sets the result's shape, so it must be a constant or a variable")
    counts = np.unique(num_classes.data if isinstance(num_classes, Constant) else num_classes.host_copy.array)
    if num_classes.nelms != 1 or len(counts) != 1 or not 0 <= counts[0] < math.inf or counts[0] % 1:
        raise ShapeError(f"num_classes must hold one count, the same on every replica, not {counts}")
    return int(counts[0])


@op()
def onehot(t: Tensor, num_classes: Tensor, values: Tensor, axis: int) -> Result:
    """Insert a class axis at `axis`, holding `values[1]` at each index of `t` and `values[0]` elsewhere.

    `num_classes` is a constant, or a variable whose initial value counts. An index out of range marks nothing.
    """
    check_dtype(t, INTEGERS, "the index tensor")
    axis, classes = check_axis(axis, t.rank + 1), _known_count(num_classes)
    if values.nelms != 2:
        raise ShapeError(f"values must be the pair [off, on], but has the shape {values.shape}")
    return Result(TensorSpec(with_axis(t.shape, axis, classes), values.dtype), axis=axis, classes=classes)


onehot.bounds(lambda t, classes: IndexBounds(t, classes, skips=True))


@onehot.expansion
def _(t: Tensor, values: Tensor, axis: int, classes: int) -> Tensor:
    dtype = t.dtype if t.dtype.itemsize >= 4 else dtypes.int32
    positions = iota_along(with_axis(t.shape, axis, classes), axis, dtype)
    off, on = ops.split(values.flatten_(), 2)
    return ops.where(ops.equal(t.reshape_(with_axis(t.shape, axis)), positions), on, off)


@op(differentiable=False)
def histogram(t: Tensor, levels: Iterable[float], absolute_of_input: bool) -> Result:
    """The uint32 counts of the elements, or of their absolute values, in `len(levels) + 1` bins.

    Each level is rounded to `t`'s dtype and is the lowest value of a bin. The first bin takes the rest.
    """
    check_dtype(t, COMPUTED_IN_FLOAT32)
    if not is_listed(levels):
        raise TypeError(f"levels must be a list of numbers, not {levels!r}")
    edges = tuple(float(as_number(level, "each level")) for level in levels)
    if any(map(math.isnan, edges)) or any(low >= high for low, high in itertools.pairwise(edges)):
        raise ValueError(f"the levels must be strictly increasing, but are {edges}")
    spec = TensorSpec((len(edges) + 1,), dtypes.uint32)
    return Result(spec, levels=edges, absolute_of_input=bool(absolute_of_input))


@histogram.expansion
def _(t: Tensor, levels: tuple[float, ...], absolute_of_input: bool) -> Tensor:
    """Find every element's bin by bisection, a bit of its number at a time."""
    elements = (ops.abs(t) if absolute_of_input else t).flatten_()
    bits = len(levels).bit_length()
    lowest = np.full(2**bits, np.nan)  # nothing reaches NaN, which stands for the bins that do not exist
    lowest[1 : len(levels) + 1] = levels
    table = scalar(lowest, t)
    bins: Tensor = as_constant([0], dtypes.int32)
    for bit in reversed(range(bits)):
        higher = bins + 2**bit
        bins = ops.where(ops.greater_equal(elements, ops.gather(table, higher, zero_OOR=True)), higher, bins)
    ones = ops.broadcast_to(as_constant(1, dtypes.uint32), elements.shape)
    return sum_along_axis(ones, bins, 0, len(levels) + 1)
