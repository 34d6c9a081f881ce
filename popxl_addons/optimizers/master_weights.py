"""Float32 copies of 16-bit weights, in which steps below the weights' precision add up."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import popxl
from popxl import Tensor, ops
from popxl.ops.var_updates import copy_var_update_

MASTER = "master"  # the slot

_EXPONENT_BITS = 0x7F800000  # of a float32


def needs_master(dtype: popxl.dtype) -> bool:
    """Whether updates of such a weight are computed more precisely than it can hold."""
    return dtype.compute_dtype is not dtype


def _nearest(t: Tensor, dtype: popxl.dtype) -> Tensor:
    """The nearest values of a narrow dtype, still as float32."""
    if dtype is not popxl.float16:
        return ops.cast(ops.cast(t, dtype), t.dtype)
    # A cast may round at random. Adding a number whose float32 spacing is the float16 spacing at t never does.
    exponent = ops.bitwise_and(ops.bitcast(t, popxl.uint32), popxl.constant(_EXPONENT_BITS, popxl.uint32))
    shift = ops.clip(ops.bitcast(exponent, t.dtype), 2.0**-14, 2.0**16) * (1.5 * 2**13)
    return (t + shift) - shift


@contextmanager
def updating(weight: Tensor, master: Tensor | None) -> Iterator[Tensor]:
    """Yields what the block is to update. If that is the master, the weight then becomes its nearest value.

    Where the weight is not that value to begin with, something else has written it, and the master takes it over.
    That is also how a master of zeros gets its first value, whatever made the weight.
    """
    if master is None:
        yield weight
        return
    current = ops.cast(weight, master.dtype)
    copy_var_update_(master, ops.where(ops.equal(_nearest(master, weight.dtype), current), master, current))
    yield master
    copy_var_update_(weight, ops.cast(_nearest(master, weight.dtype), weight.dtype))
