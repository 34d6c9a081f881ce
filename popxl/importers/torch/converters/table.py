"""The table of converters, and what a converter is told about the call that it converts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from popxl import dtypes, ops
from popxl.extending import check_indices
from popxl.importers.axes import reshaped
from popxl.tensor import Tensor, constant

# A converter takes a `Call` and then every argument of the op's schema in order. Its results are cast to the
# dtypes that PyTorch gives. One of several results may be a function, which is called only if it is used.
Converter = Callable[..., Any]
C = TypeVar("C", bound=Converter)
V = TypeVar("V")
Operand = Tensor | float

CONVERTERS: dict[str, Converter] = {}
VALUES_ONLY: dict[str, bool] = {}


class Declined(Exception):
    """An op cannot be converted with these arguments. PyTorch's decomposition of it is tried next."""


def converts(names: str, *, values_only: bool = False) -> Callable[[C], C]:
    """Register a converter for ATen ops, such as "add.Tensor". A bare name stands for all its overloads.

    With `values_only` the gradient comes from PyTorch, as it should wherever that has a rule for ties or bounds.
    The op must then have a derivative of its own, and not be a composite to autograd.
    """

    def register(converter: C) -> C:
        for name in names.split():
            key = name if "::" in name else f"aten::{name}"
            CONVERTERS[key], VALUES_ONLY[key] = converter, values_only
        return converter

    return register


def look_up(table: Mapping[str, V], op: Any) -> V | None:
    """A table's entry for an overload, or else for its name."""
    name = op._schema.name
    return table.get(f"{name}.{op._overloadname}", table.get(name))


def converter_for(op: Any) -> Converter | None:
    """The converter of an overload, if it has one."""
    return look_up(CONVERTERS, op)


def dtype_of(torch_dtype: Any) -> dtypes.dtype:
    """Our dtype for one of PyTorch's."""
    if torch_dtype.is_complex or torch_dtype == torch.bfloat16 or "float8" in str(torch_dtype):
        hint = (
            "" if torch_dtype.is_complex else ": convert the module and its inputs with .float() or .half()"
        )
        raise Declined(f"{torch_dtype} is not supported{hint}")
    return dtypes.dtype.as_dtype(torch_dtype)


@dataclass(frozen=True)
class Call:
    """One use of an ATen op.

    Attributes:
        op: The overload.
        examples: Its arguments, with tensors that have a shape and dtype but may have no data.
        result: Its result, or the first of them, in the same form.
        seed: Makes a seed that no other draw uses.
    """

    op: Any
    examples: Sequence[Any]
    result: Any
    seed: Callable[[], Tensor]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the first result."""
        return tuple(self.result.shape)

    @property
    def dtype(self) -> dtypes.dtype:
        """The dtype of the first result."""
        return dtype_of(self.result.dtype)

    def promoted(self, *operands: Operand) -> list[Tensor]:
        """Operands in the dtype that PyTorch computes in. It does not round a number to float16 first."""
        dtype = self.dtype
        if dtype is dtypes.bool:
            dtype = dtypes.int32
        elif dtype is dtypes.float16 and not all(
            isinstance(t, Tensor) and t.dtype is dtype for t in operands
        ):
            dtype = dtypes.float32
        return [as_tensor(t, dtype) for t in operands]


def as_tensor(value: Any, dtype: dtypes.dtype) -> Tensor:
    """A tensor, number or array as a tensor of this dtype. Integers wrap, as they do in PyTorch."""
    if isinstance(value, Tensor):
        return value if value.dtype is dtype else ops.cast(value, dtype)
    with np.errstate(over="ignore"):
        return constant(np.asarray(value).astype(dtype.as_numpy()), dtype)


def broadcast(t: Tensor, shape: Sequence[int]) -> Tensor:
    """`ops.broadcast_to`, if the shape differs."""
    return t if t.shape == tuple(shape) else ops.broadcast_to(t, shape)


def filled(shape: Sequence[int], value: float, dtype: dtypes.dtype) -> Tensor:
    """A tensor that holds one number."""
    return broadcast(as_tensor(value, dtype), shape)


def at_least_1d(t: Tensor) -> Tensor:
    """PyTorch lets axis 0 or -1 of a scalar be named."""
    return reshaped(t, t.shape or (1,))


def per_axis(values: Sequence[int], rank: int) -> tuple[int, ...]:
    """A setting for each spatial axis, where one may stand for all."""
    return tuple(values) * (rank if len(values) == 1 else 1)


def in_range(index: Tensor, size: int) -> Tensor:
    """Positions along an axis. A run stops at one that PyTorch would refuse."""
    return check_indices(index, size)


def wrapped(index: Tensor, size: int, is_trusted: bool = False) -> Tensor:
    """As `in_range`, but negative positions count from the end."""
    index = as_tensor(index if is_trusted else check_indices(index, size, low=-size), dtypes.int32)
    return ops.where(ops.less(index, as_tensor(0, index.dtype)), index + size, index)
