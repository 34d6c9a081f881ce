"""Elementary functions. Those that popxl lacks are composed so as to keep relative accuracy and gradients."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from popxl import Tensor, ops
from popxl.importers.onnx.operators.arithmetic import unary
from popxl.importers.onnx.values import (
    cast,
    scalar,
    widened,
)

_HUGE = 1e18  # its square is still a float32


def in_float(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """A function of several steps whose float16 result is rounded only once."""
    return lambda x: cast(function(widened(x)), x.dtype)


def log1p(x: Tensor) -> Tensor:
    """`log(1 + x)`, corrected for what the sum lost."""
    total = x + 1
    lost = ops.detach((x - (total - 1)) / total)
    return ops.log(total) + ops.where(ops.isfinite(lost), lost, scalar(0, x))


def expm1(x: Tensor) -> Tensor:
    """`exp(x) - 1`, without cancellation near 0."""
    half = ops.tanh(ops.clip(x, -1, 1) * 0.5)
    near = ops.where(ops.less(ops.abs(x), scalar(1e-20, x)), x, 2 * half / (1 - half))
    return ops.where(ops.less(ops.abs(x), scalar(0.5, x)), near, ops.exp(x) - 1)


def _angle(sine: Tensor, cosine: Tensor) -> Tensor:
    """The angle of a point in the right half plane. Each step adds the tangent of the error, which cubes it."""
    angle = sine / (ops.abs(sine) + cosine) * (math.pi / 2)
    for _ in range(3):
        angle = ops.detach(angle)
        s, c = ops.sin(angle), ops.cos(angle)
        angle = angle + (sine * c - cosine * s) / (cosine * c + sine * s)
    return angle


def _asinh(x: Tensor) -> Tensor:
    sign = ops.where(ops.less(x, scalar(0, x)), scalar(-1, x), scalar(1, x))
    size = x * sign
    bounded = ops.minimum(size, scalar(_HUGE, x))
    near = log1p(bounded + bounded * bounded / (1 + ops.sqrt(1 + bounded * bounded)))
    return sign * (near + ops.log(ops.maximum(size / _HUGE, scalar(1, x))))


unary("Cos", ops.cos, np.cos)
unary("Erf", lambda x: in_float(ops.erf)(x) if x.dtype.is_int else ops.erf(x))
unary("Exp", ops.exp, np.exp)
unary("Log", ops.log, np.log)
unary("Sin", ops.sin, np.sin)
unary("Sqrt", ops.sqrt, np.sqrt)
unary("Tanh", ops.tanh, np.tanh)

_COMPOSED: dict[str, Callable[[Tensor], Tensor]] = {
    "Acos": lambda x: 2 * _angle(ops.sqrt(1 - x), ops.sqrt(1 + x)),
    "Acosh": lambda x: 2 * _asinh(ops.sqrt((x - 1) * 0.5)),
    "Asin": lambda x: _angle(x, ops.sqrt((1 - x) * (1 + x))),
    "Asinh": _asinh,
    "Atan": lambda x: _angle(ops.clip(x, -_HUGE, _HUGE), scalar(1, x)),
    "Atanh": lambda x: (log1p(x) - log1p(-x)) * 0.5,
    "Cosh": lambda x: (ops.exp(x) + ops.exp(-x)) * 0.5,
    "Expm1": expm1,
    "Log1p": log1p,
    "Sinh": lambda x: (expm1(x) - expm1(-x)) * 0.5,
    "Tan": lambda x: ops.sin(x) / ops.cos(x),
}
for _name, _function in _COMPOSED.items():
    unary(_name, in_float(_function))
