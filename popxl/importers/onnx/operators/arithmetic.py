"""Elementwise arithmetic, elementary functions, comparisons, logic and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl.importers.onnx import element_types
from popxl.importers.onnx.element_types import is_integer
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.registry import operator
from popxl.importers.onnx.values import FOLD_LIMIT, Operand, cast, numpy_dtype
from popxl.ops.composite import scalar
from popxl.ops.utils import widened_to_float
from popxl.utils import Array

Fold = Callable[..., Any] | None


def unary(name: str, function: Callable[..., Tensor], fold: Fold = None, in_float32: bool = False) -> None:
    """Register an operator of one tensor that has no attributes."""

    @operator(name, fold=fold, in_float32=in_float32)
    def _(node: Node, x: Tensor) -> Tensor:
        return function(x)


def binary(name: str, function: Callable[..., Tensor], fold: Fold = None) -> None:
    """Register an operator of two tensors that has no attributes."""

    @operator(name, fold=fold)
    def _(node: Node, a: Tensor, b: Tensor) -> Tensor:
        return function(a, b)


def _variadic(name: str, function: Callable[..., Tensor], fold: np.ufunc, in_float32: bool = False) -> None:
    @operator(name, fold=lambda *xs: functools.reduce(fold, xs), in_float32=in_float32)
    def _(node: Node, first: Tensor, *others: Tensor) -> Tensor:
        return functools.reduce(function, others, first)


def _divide(a: Array, b: Array) -> Any:
    """Integers truncate toward zero."""
    return (a - np.fmod(a, b)) // b if is_integer(a.dtype) else a / b


unary("Abs", ops.abs, np.abs)
unary("BitwiseNot", ops.bitwise_not, np.invert)
unary("Ceil", ops.ceil, np.ceil)
unary("Floor", ops.floor, np.floor)
unary("IsNaN", ops.isnan, np.isnan)
unary("Neg", ops.negate, np.negative)
unary("Not", ops.logical_not, np.logical_not)
unary("Reciprocal", ops.reciprocal, np.reciprocal)
unary("Round", ops.round, np.rint)
unary("Sign", ops.sign)

unary("Acos", ops.acos)
unary("Acosh", ops.acosh)
unary("Asin", ops.asin)
unary("Asinh", ops.asinh)
unary("Atan", ops.atan)
unary("Atanh", ops.atanh)
unary("Cos", ops.cos, np.cos)
unary("Cosh", ops.cosh)
unary("Erf", lambda x: cast(ops.erf(widened_to_float(x)), x.dtype) if x.dtype.is_int else ops.erf(x))
unary("Exp", ops.exp, np.exp)
unary("Expm1", ops.expm1)
unary("Log", ops.log, np.log)
unary("Log1p", ops.log1p)
unary("Sin", ops.sin, np.sin)
unary("Sinh", ops.sinh)
unary("Sqrt", ops.sqrt, np.sqrt)
unary("Tan", ops.tan)
unary("Tanh", ops.tanh, np.tanh)

binary("Add", ops.add, np.add)
binary("And", ops.logical_and, np.logical_and)
binary("BitwiseAnd", ops.bitwise_and, np.bitwise_and)
binary("BitwiseOr", ops.bitwise_or, np.bitwise_or)
binary("BitwiseXor", ops.bitwise_xor, np.bitwise_xor)
binary("Div", ops.div, _divide)
binary("Equal", ops.equal, np.equal)
binary("Greater", ops.greater, np.greater)
binary("GreaterOrEqual", ops.greater_equal, np.greater_equal)
binary("Less", ops.less, np.less)
binary("LessOrEqual", ops.less_equal, np.less_equal)
binary("Mul", ops.mul, np.multiply)
binary("Or", ops.logical_or, np.logical_or)
binary("Sub", ops.sub, np.subtract)
binary("Xor", ops.not_equal, np.logical_xor)

_variadic("Max", ops.maximum_sharing_ties, np.maximum)
_variadic("Min", ops.minimum_sharing_ties, np.minimum)
_variadic("Sum", ops.add, np.add, in_float32=True)


@operator("Mean", in_float32=True)
def _mean(node: Node, first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(ops.add, others, first) / (1 + len(others))


@operator("Mod", fold=lambda a, b, fmod=0: np.fmod(a, b) if fmod else np.mod(a, b))
def _mod(node: Node, a: Tensor, b: Tensor, *, fmod: Literal[0, 1] = 0) -> Tensor:
    return ops.fmod(a, b) if fmod else ops.remainder(a, b)


def _power(x: Array, exponent: Array) -> Any:
    """NumPy refuses a negative integer power of an integer."""
    if is_integer(x.dtype) and (exponent >= 0).all() and not (exponent % 1).any():
        return np.power(x, exponent.astype(x.dtype))
    return np.power(x, exponent.astype(np.float64)).astype(x.dtype)


@operator("Pow", fold=_power)
def _pow(node: Node, x: Tensor, exponent: Operand) -> Tensor:
    is_number = isinstance(exponent, np.ndarray) and exponent.size == 1 and exponent.ndim <= x.rank
    if is_number and (number := np.asarray(exponent).item()) in range(128):  # every type holds it
        return ops.pow(x, int(number))
    power = node.tensor(exponent)
    base = x if x.dtype is power.dtype or (x.dtype.is_int and power.dtype.is_int) else node.real(x)
    base = cast(base, power.dtype) if power.dtype is popxl.float64 else base
    return cast(ops.power(base, cast(power, base.dtype)), x.dtype)


@operator("BitShift")
def _bit_shift(node: Node, x: Tensor, count: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return ops.shift_left(x, count) if direction == "LEFT" else ops.shift_right(x, count)


@operator("IsInf")
def _is_inf(node: Node, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if detect_negative and detect_positive:
        return ops.isinf(x)
    if detect_negative or detect_positive:
        return ops.equal(x, scalar(math.inf if detect_positive else -math.inf, x))
    return ops.broadcast_to(popxl.constant(False), x.shape)


@operator("Where", fold=np.where)
def _where(node: Node, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return ops.where(condition, a, b)


@operator("Clip")
def _clip(node: Node, x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    if not isinstance(min, Tensor) and not isinstance(max, Tensor):
        return ops.clip(x, -math.inf if min is None else min.item(), math.inf if max is None else max.item())
    for bound, is_beyond in ((min, ops.less), (max, ops.greater)):
        if bound is not None:
            limit = node.tensor(bound).reshape(())
            x = ops.where(is_beyond(x, limit), limit, x)
    return x


class Rounding(NamedTuple):
    """The attributes of the casts, which matter only for floats of 8 bits or fewer."""

    saturate: int = 1
    round_mode: Literal["up", "down", "nearest"] = "up"


def _converted(node: Node, x: Operand, exact: np.dtype[Any], rounding: Rounding) -> Operand:
    """A cast to any of ONNX's types."""
    node.result_type = exact
    if node.conversion.is_emulated(exact):
        return element_types.rounded(node.tensor(x), exact, bool(rounding.saturate), rounding.round_mode)
    if isinstance(x, np.ndarray) and x.size <= FOLD_LIMIT:
        return x.astype(exact)
    t = node.tensor(x)
    if exact == np.int64 and np.can_cast(numpy_dtype(t), np.int32):
        t = cast(t, popxl.int32)  # which shows that the result fits 32 bits
    return cast(t, node.conversion.dtype(exact))


@operator("Cast")
def _cast(node: Node, x: Operand, *, to: int, rounding: Rounding) -> Operand:
    return _converted(node, x, element_types.numpy_type(to), rounding)


@operator("CastLike")
def _cast_like(node: Node, x: Operand, like: Operand, *, rounding: Rounding) -> Operand:
    return _converted(node, x, node.exact_type(1), rounding)


@operator("BitCast")
def _bit_cast(node: Node, x: Tensor, *, to: int) -> Tensor:
    exact = element_types.numpy_type(to)
    if node.conversion.is_emulated(exact) or node.conversion.is_emulated(node.exact_type(0)):
        raise ValueError("the bits of a type that is held in a wider one are not available")
    dtype = node.dtype(to)
    if dtype.as_numpy() != exact:
        raise ValueError("the bits of a double are not available with downcast=True")
    return cast(x, dtype) if popxl.bool in (x.dtype, dtype) else ops.bitcast(x, dtype)
