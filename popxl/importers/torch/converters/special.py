"""Special functions, and ops on the representation of floats."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable

import numpy as np

from popxl import dtypes, ops
from popxl.importers.torch.converters.registry import Call, as_tensor, converts
from popxl.ops.composite import polynomial, scalar
from popxl.ops.utils import widened
from popxl.tensor import Tensor


def _below(t: Tensor, limit: float) -> Tensor:
    return ops.less(t, scalar(limit, t))


def _series(ratio: Callable[[int], float], count: int, t: Tensor) -> Tensor:
    """A power series that starts at 1, given the ratio of each coefficient to the one before."""
    ratios = map(ratio, range(1, count))
    return polynomial(list(itertools.accumulate(ratios, operator.mul, initial=1.0)), t)  # type: ignore[no-any-return]


def _scaled_bessel(t: Tensor, order: int) -> Tensor:
    """The modified Bessel function of the first kind, times `exp(-abs(t))`."""
    x, reach = ops.abs(t), 20 if t.dtype is dtypes.float64 else 10
    near = _series(lambda k: reach**2 / (4 * k * (k + order)), 2 * reach, ops.square(x / reach)) * ops.exp(-x)
    far = _series(lambda k: ((2 * k - 1) ** 2 - 4 * order) / (8 * k), reach, 1 / x) / math.sqrt(math.tau)
    far = far * ops.rsqrt(x)
    if order:
        near, far = near * t / 2, far * ops.sign(t)
    return ops.where(_below(x, reach), near, far)


def _bessel(t: Tensor, order: int) -> Tensor:
    root = ops.exp(ops.abs(t) / 2)
    return _scaled_bessel(t, order) * root * root


def _scaled_erfc(t: Tensor) -> Tensor:
    far = _series(lambda k: 0.5 - k, 17, 1 / (t * t)) / t / math.sqrt(math.pi)
    return ops.where(_below(t, 8), ops.exp(t * t) * ops.erfc(t), far)


def _hypot(a: Tensor, b: Tensor) -> Tensor:
    a, b = ops.abs(a), ops.abs(b)
    larger = ops.maximum(a, b)
    ratio = ops.masked_fill(ops.minimum(a, b) / larger, ops.equal(larger, scalar(0, larger)), 0)
    return ops.masked_fill(larger * ops.sqrt(1 + ratio * ratio), ops.isinf(a) | ops.isinf(b), math.inf)


_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "lgamma": ops.lgamma,
    "digamma": ops.digamma,
    "erfinv": ops.erfinv,
    "special_ndtri": lambda t: ops.erfcinv(t * 2) * -math.sqrt(2),
    "special_erfcx": _scaled_erfc,
    "i0 special_modified_bessel_i0": lambda t: _bessel(t, 0),
    "special_i1 special_modified_bessel_i1": lambda t: _bessel(t, 1),
    "special_i0e": lambda t: _scaled_bessel(t, 0),
    "special_i1e": lambda t: _scaled_bessel(t, 1),
    "hypot": _hypot,
    "angle": lambda t: ops.where(ops.isnan(t), t, ops.cast(_below(t, 0), t.dtype) * math.pi),
}
for _names, _formula in _FORMULAS.items():
    converts(_names, values_only=True)(lambda c, *ts, f=_formula: f(*map(widened, c.promoted(*ts))))


@converts("polygamma", values_only=True)
def _polygamma(c: Call, n: int, t: Tensor) -> Tensor:
    t = widened(*c.promoted(t))
    if n != 1:
        return ops.polygamma(t, n)
    # PyTorch's is finite at a negative integer, because the sine of a rounded multiple of pi is not 0.
    is_pole = _below(t, 0) & ops.equal(t, ops.round(t))
    return ops.where(is_pole, ops.square(math.pi / ops.sin(t * math.pi)), ops.polygamma(t, 1))


def _bits(t: Tensor) -> Tensor:
    return ops.bitcast(t, dtypes.dtype.as_dtype(f"int{8 * t.dtype.itemsize}"))


@converts("nextafter", values_only=True)
def _next_after(c: Call, t: Tensor, target: Tensor) -> Tensor:
    t, target = as_tensor(t, c.dtype), as_tensor(target, c.dtype)
    is_zero = ops.equal(t, scalar(0, t))
    start = ops.where(is_zero, ops.sign(target), t)  # a zero takes the target's sign
    bits, is_inward = _bits(start), ops.equal(ops.less(t, target), ops.signbit(start))
    bits = ops.where(is_zero, bits - _bits(ops.abs(start)), bits)
    stepped = ops.bitcast(ops.where(is_inward, bits - 1, bits + 1), c.dtype)
    return ops.masked_fill(
        ops.where(ops.equal(t, target), target, stepped), ops.isnan(t) | ops.isnan(target), math.nan
    )


@converts("frexp.Tensor", values_only=True)
def _frexp(c: Call, t: Tensor) -> tuple[Tensor, Tensor]:
    t = widened(t)
    limits = np.finfo(t.dtype.as_numpy())
    is_subnormal = _below(ops.abs(t), float(limits.tiny))
    bits = _bits(ops.where(is_subnormal, t * 2.0**64, t))
    shift = scalar(limits.nmant, bits)
    exponent = ops.bitwise_and(ops.shift_right(bits, shift), scalar(2**limits.nexp - 1, bits)) + limits.minexp
    mantissa = ops.bitcast(bits - ops.shift_left(exponent, shift), t.dtype)
    exponent = ops.where(is_subnormal, exponent - 64, exponent)
    has_none = ops.equal(t, scalar(0, t)) | ~ops.isfinite(t)
    return ops.where(has_none, t, mantissa), ops.masked_fill(exponent, has_none, 0)
