"""The table of converters, and what a converter is told about the call that it converts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from popxl import dtypes, ops
from popxl.extending import check_indices
from popxl.importers.axes import reshaped
from popxl.importers.tensors import from_front
from popxl.tensor import Tensor, constant

F = TypeVar("F", bound=Callable[..., Any])
Operand = Tensor | float


class Converter(NamedTuple):
    """How an ATen op becomes ours.

    Attributes:
        function: Takes a `Call` and then every argument of the op's schema in order. Its results are cast to the
            dtypes that PyTorch gives. One of several results may be a function, which is called only if it is used.
        values_only: The gradient is PyTorch's backward for the op, which keeps its rules for ties and bounds.
            Autograd must then have a derivative formula for the op itself, not just for its parts.
    """

    function: Callable[..., Any]
    values_only: bool


_CONVERTERS: dict[str, Converter] = {}


class Unsupported(Exception):
    """An op cannot be converted with these arguments. If no reason is given, its decomposition is tried next."""


def converts(names: str, *, values_only: bool = False) -> Callable[[F], F]:
    """Register a converter for ATen ops, such as "add.Tensor". A bare name stands for all its overloads."""

    def register(function: F) -> F:
        for name in names.split():
            _CONVERTERS[name if "::" in name else f"aten::{name}"] = Converter(function, values_only)
        return function

    return register


def converter_for(op: Any) -> Converter | None:
    """The converter of an overload, or else of its name."""
    name = op._schema.name
    return _CONVERTERS.get(f"{name}.{op._overloadname}") or _CONVERTERS.get(name)


def dtype_of(torch_dtype: Any) -> dtypes.dtype:
    """Our dtype for one of PyTorch's."""
    if torch_dtype.is_complex:
        raise Unsupported(f"{torch_dtype} is not supported")
    if torch_dtype.is_floating_point and torch_dtype.itemsize == 1:
        raise Unsupported(f"{torch_dtype} is not supported: convert the module and its inputs with .float()")
    return dtypes.dtype.as_dtype(torch_dtype)


@dataclass(frozen=True)
class Call:
    """One use of an ATen op.

    Attributes:
        op: The overload.
        examples: Its arguments, with tensors that have a shape and dtype but may have no data.
        result: Its result, or the first of them, in the same form.
        seed: Makes a seed that no other random op uses.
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
        """Operands in the dtype that PyTorch computes in. It does not round a number to a narrow float first."""
        dtype = self.dtype
        if dtype is dtypes.bool:
            dtype = dtypes.int32
        elif not all(isinstance(t, Tensor) and t.dtype is dtype for t in operands):
            dtype = dtype.compute_dtype
        return [as_tensor(t, dtype) for t in operands]


def as_tensor(value: Any, dtype: dtypes.dtype) -> Tensor:
    """A tensor, number or array as a tensor of this dtype. Integers wrap, as they do in PyTorch."""
    if isinstance(value, Tensor):
        return ops.utils.cast_if_needed(value, dtype)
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


def positions_of(index: Tensor, size: int, is_unchecked: bool = False) -> Tensor:
    """Indices as int32, with negative ones counted from the end. A run stops at one that is out of range."""
    checked = index if is_unchecked else check_indices(index, size, low=-size)
    return from_front(as_tensor(checked, dtypes.int32), size)
