"""Ops that keep the values, or only convert them."""

from __future__ import annotations

from popxl import dtypes
from popxl._base.arguments import Shape
from popxl._ir import Rule, Tensor, TensorSpec
from popxl._ir.naming import its_operand
from popxl.dtype_sets import COMPLEX, FLOAT8, FLOATS
from popxl.ops.checks import broadcast_spec
from popxl.ops.define import Result, copying, op

__all__ = ["cast", "detach", "detach_", "identity", "rename"]


@op(
    elementwise=True,
    exact=Rule(lambda t, data_type: t.dtype in (dtypes.bool, data_type)),
    named_after=its_operand,
)
def cast(t: Tensor, data_type: dtypes.DTypeLike) -> Result:
    """Convert to another dtype. Floats round to nearest even; to integers they truncate and saturate."""
    data_type = dtypes.dtype.as_dtype(data_type)
    if data_type in FLOAT8:
        raise TypeError(f"a cast to {data_type.name} needs a scale: use ops.pow2scale_cast_to_fp8")
    return Result(broadcast_spec((t,), data_type), data_type=data_type)


cast.gradient(lambda g, t: {"t": g} if t.dtype in FLOATS | COMPLEX else {})


@op(elementwise=True)
def round_to_float8(t: Tensor, data_type: dtypes.dtype) -> Result:
    """Round to nearest even, with no scale. Overflow and infinity give NaN."""
    return Result(broadcast_spec((t,), data_type), data_type=data_type)


@op(copies=True)
def identity(t: Tensor, output_name: str | None = None) -> Result:
    """A copy, named `output_name`."""
    return Result(t.spec, name=output_name or f"identity_{t.name}")


identity.view(lambda t: t)
identity.gradient(lambda g: g)


rename = identity


@op(differentiable=False)
def detach_(t: Tensor) -> Result:
    """The same values, through which no gradient flows."""
    return Result(t.spec)


detach_.view(lambda t: t)
detach = copying(detach_)


@op()
def with_meta_shape_(t: Tensor, meta_shape: Shape) -> Result:
    """A view of `t` that counts as a shard of `meta_shape`, or as no shard if that is `()`."""
    return Result(TensorSpec(t.shape, t.dtype, meta_shape))


with_meta_shape_.view(lambda t: t)
with_meta_shape_.gradient(lambda g: g)
