"""Dropout and other random ops. They follow PyTorch's distributions, but not its sequence of numbers."""

from __future__ import annotations

from typing import Any

from popxl import dtypes, ops
from popxl.importers.tensors import uniform_below
from popxl.importers.torch.converters.registry import Call, Operand, as_tensor, converts, filled
from popxl.tensor import Tensor


@converts("native_dropout")
def _dropout(c: Call, t: Tensor, p: float, training: bool | None) -> tuple[Tensor, Any]:
    if training is False or not p:
        return t, lambda: filled(t.shape, True, dtypes.bool)
    seed = c.seed()  # on an IPU, a mask also depends on the dtype
    return ops.dropout(t, seed, p), lambda: ops.dropout(filled(t.shape, 1, t.dtype), seed, p)


def _uniform(c: Call, dtype: dtypes.dtype, low: float = 0, high: float = 1) -> Tensor:
    return uniform_below(c.seed(), c.shape, low, high, dtype)


def _bernoulli(c: Call, p: Operand) -> Tensor:
    return ops.less(_uniform(c, dtypes.float32), as_tensor(p, dtypes.float32))


def _normal(c: Call, mean: float = 0, std: float = 1) -> Tensor:
    return ops.random_normal(c.seed(), c.shape, mean, std, c.dtype)


def _integers(c: Call, low: int, high: int) -> Tensor:
    return ops.random_uniform(c.seed(), c.shape, low, high - 1, c.dtype if c.dtype.is_int else dtypes.int64)


converts("rand rand_like")(lambda c, *_: _uniform(c, c.dtype))
converts("uniform")(lambda c, t, low, high, _: _uniform(c, c.dtype, low, high))
converts("randn randn_like")(lambda c, *_: _normal(c))
converts("normal_functional")(lambda c, t, mean, std, _: _normal(c, mean, std))
converts("prims::normal")(lambda c, shape, mean, std, *_: _normal(c, mean, std))
converts("bernoulli.default")(lambda c, p, _: _bernoulli(c, p))
converts("bernoulli.p bernoulli.Tensor")(lambda c, t, p, _: _bernoulli(c, p))
converts("randint.default")(lambda c, high, *_: _integers(c, 0, high))
converts("randint.low")(lambda c, low, high, *_: _integers(c, low, high))
converts("randint_like.default")(lambda c, t, high, *_: _integers(c, 0, high))
converts("randint_like.low_dtype")(lambda c, t, low, high, *_: _integers(c, low, high))
converts("randperm")(lambda c, *_: ops.argsort(_uniform(c, dtypes.float32)))


@converts("multinomial")
def _multinomial(c: Call, weights: Tensor, count: int, replacement: bool, _: Any) -> Tensor:
    """The class with the largest ratio of its weight to an exponential sample is drawn."""
    weights = as_tensor(ops.unsqueeze(weights, -2) if replacement else weights, dtypes.float32)
    shape = (*c.shape, weights.shape[-1]) if replacement else weights.shape
    ratios = weights / -ops.log(ops.random_uniform(c.seed(), shape, 2**-33, 1 - 2**-24))
    return ops.argmax(ratios, -1) if replacement else ops.argsort(ratios, -1, descending=True, k=count)
