"""Stops a run at an index, a label or another integer that is out of range."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple, NoReturn

import numpy as np

from popxl import dtypes, ops
from popxl._base.arguments import as_int
from popxl._ir import Tensor, TensorSpec
from popxl._ir.context import get_ir
from popxl.dtype_sets import INTEGERS
from popxl.errors import BadValueError
from popxl.ops.checks import check_dtype
from popxl.ops.composite import scalar
from popxl.ops.define import Result, op
from popxl.ops.transfers import as_check, call_host
from popxl.ops.utils import cast_if_needed
from popxl.utils import Array

ZERO_OOR_ADVICE = "A negative index does not count from the end. To read zeros instead, pass zero_OOR=True"


class IndexBounds(NamedTuple):
    """Each index must be from `low` to below `limit`, or else equal `ignored`.

    Attributes:
        skips: The op is defined to pass over any other index, so only `debug="skipped"` checks it.
        low: If it is negative, an unsigned index may have wrapped. So may `ignored`.
        what: How the error speaks of an index.
        advice: The fix, as a sentence with no full stop.
    """

    indices: Tensor
    limit: int
    ignored: int | None = None
    skips: bool = False
    low: int = 0
    what: str = "an index"
    advice: str = ""


class AllowedBits(NamedTuple):
    """A range of integers as bit patterns: `first` and the `span` that follow it, wrapping, and `ignored`."""

    first: int
    span: int
    ignored: int

    def outside(self, values: Array) -> Array:
        """Which of the values are not allowed."""
        bits = values.view(f"u{values.itemsize}")
        return np.asarray((np.subtract(bits, self.first) > self.span) & (bits != self.ignored))


def describe_fault(bad: Array, values: Array, replica: int | None) -> str:
    """The first bad value, where it is, and how many there are."""
    position = tuple(int(index) for index in np.argwhere(bad)[0])
    return (
        f"{values[position]}"
        + f" at position {position}" * bool(position)
        + f" on replica {replica}" * (replica is not None)
        + f". {np.count_nonzero(bad)} of {bad.size} elements are affected" * (bad.size > 1)
    )


@dataclasses.dataclass(frozen=True)
class _OutOfRangeHandler:
    allowed: AllowedBits | None  # None if no value is
    need: str
    advice: str
    replicated: bool

    def __call__(self, replica: int, values: Array) -> NoReturn:
        bad = self.allowed.outside(values) if self.allowed else np.ones(values.shape, bool)
        fault = describe_fault(bad, values, replica if self.replicated else None)
        raise BadValueError(f"needs {self.need}, but got {fault}" + f". {self.advice}" * bool(self.advice))


@op(differentiable=False)
def any_outside(t: Tensor, allowed: AllowedBits) -> Result:
    """Whether any element is not allowed. A back end that takes this op whole gets index checks by default."""
    return Result(TensorSpec((), dtypes.bool), allowed=allowed)


@any_outside.expansion
def _(t: Tensor, allowed: AllowedBits) -> Tensor:
    bits = ops.bitcast(t, dtypes.dtype.as_dtype(f"uint{8 * t.dtype.itemsize}"))
    bad = ops.greater(bits - allowed.first, scalar(allowed.span, bits))
    return ops.max(bad & ops.not_equal(bits, scalar(allowed.ignored, bits)))


def stop_outside(bounds: IndexBounds) -> None:
    """Add the ops that end a run with a BadValueError unless the indices keep to their bounds."""
    t, limits = bounds.indices, np.iinfo(bounds.indices.dtype.as_numpy())
    low, high = max(bounds.low, limits.min) if limits.min else bounds.low, min(bounds.limit - 1, limits.max)
    patterns = 2**limits.bits
    if not t.nelms or high - low + 1 >= patterns:
        return
    ignored = low if bounds.ignored is None else bounds.ignored
    need = f"{bounds.what} from {low} to {high}" + f", or {ignored}" * (bounds.ignored is not None)
    allowed: AllowedBits | None = AllowedBits(low % patterns, high - low, ignored % patterns)
    if high < low:
        need = f"{bounds.what} within a range that is empty"
        allowed = None if bounds.ignored is None else AllowedBits(ignored % patterns, 0, ignored % patterns)
    handler = _OutOfRangeHandler(allowed, need, bounds.advice, get_ir().replication_factor > 1)
    call_host(as_check(handler), [t], any_outside(t, allowed) if allowed else None)


@op(differentiable=False)
def check_indices(
    t: Tensor,
    limit: int,
    ignored: int | Tensor | None = None,
    low: int = 0,
    what: str = "an index",
    advice: str = "",
) -> Result:
    """A copy of `t`. If it is used, a run stops unless each element is in `range(low, limit)` or is `ignored`.

    The error reads "needs `what` from 0 to 9, but got 12. `advice`". The op costs nothing on an IPU.
    """
    check_dtype(t, INTEGERS, "indices")
    if not (ignored is None or isinstance(ignored, Tensor)):
        ignored = as_int(ignored, "ignored")
    limit, low = as_int(limit, "limit"), as_int(low, "low")
    return Result(t.spec, limit=limit, ignored=ignored, low=low, what=what, advice=advice)


check_indices.expansion(lambda t: ops.identity(t))


@check_indices.bounds
def _(t: Tensor, limit: int, ignored: int | Tensor | None, low: int, what: str, advice: str) -> IndexBounds:
    if isinstance(ignored, Tensor):
        t, ignored = ops.where(ops.equal(t, ignored), scalar(max(low, 0), t), t), None
    return IndexBounds(t, limit, ignored, low=low, what=what, advice=advice)


def checked_cast(t: Tensor, dtype: dtypes.dtype, what: str = "a value", advice: str = "") -> Tensor:
    """An integer tensor in another integer dtype. A run stops at a value that does not fit."""
    old, new = np.iinfo(t.dtype.as_numpy()), np.iinfo(dtype.as_numpy())
    if old.min < new.min or old.max > new.max:
        t = check_indices(t, new.max + 1, low=max(old.min, new.min), what=what, advice=advice)
    return cast_if_needed(t, dtype)
