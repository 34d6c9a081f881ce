"""Making storage and overwriting it: what every in-place op comes down to."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from popxl import dtypes, ops
from popxl._base.arguments import Shape
from popxl._ir import Tensor, TensorSpec
from popxl._ir.naming import its_operand
from popxl._ir.tensor.base import as_constant
from popxl.dtype_sets import EVERY
from popxl.errors import ShapeError
from popxl.ops.checks import check_choice, common_dtype
from popxl.ops.define import Result, op

__all__ = ["init"]


def check_same_shape(target: Tensor, value: Tensor) -> None:
    """Updates do not broadcast."""
    if target.shape != value.shape:
        raise ShapeError(f"an update does not broadcast, but the shapes are {target.shape} and {value.shape}")


@op(writes="t", checked_operands=("t",), named_after=its_operand)
def copy_var_update_(t: Tensor, X: Tensor) -> Result:
    """Overwrite `t` with `X`, of the same shape and dtype. If they overlap, `X` is read in full first."""
    check_same_shape(t, X)
    common_dtype((t, X), EVERY)
    return Result(t.spec)


@op(differentiable=False)
def init(
    shape: Iterable[int],
    dtype: dtypes.DTypeLike,
    name: str | None = None,
    init_type: str = "zero",
    meta_shape: Iterable[int] | None = None,
) -> Result:
    """A new tensor, zeroed each time the op runs. `init_type="undef"` promises nothing about its contents."""
    spec = TensorSpec(shape, dtype, meta_shape)
    init_type = check_choice(init_type, ("zero", "undef"), "init_type")
    return Result(spec, shape=spec.shape, dtype=spec.dtype, init_type=init_type, name=name)


@init.expansion
def _(shape: Shape, dtype: dtypes.dtype) -> Tensor:
    return ops.broadcast_to(as_constant(np.zeros((), dtype.as_numpy()), dtype), shape)
