"""Operators that draw random numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.registry import operator
from popxl.importers.onnx.values import Operand, cast, numpy_dtype
from popxl.importers.tensors import uniform_below
from popxl.ops.composite import scalar
from popxl.ops.utils import widened_to_float
from popxl.utils import Array


class Uniform(NamedTuple):
    """The attributes of a uniform draw."""

    seed: float | None = None
    low: float = 0.0
    high: float = 1.0

    def draw(self, node: Node, shape: Sequence[int], dtype: popxl.dtype = popxl.float32) -> Tensor:
        """Below `high`, so that a probability of 1 is exact, and a draw that is scaled to an index is in range."""
        return uniform_below(node.new_seed(self.seed), shape, self.low, self.high, dtype)


class Normal(NamedTuple):
    """The attributes of a normal draw."""

    seed: float | None = None
    mean: float = 0.0
    scale: float = 1.0

    def draw(self, node: Node, shape: Sequence[int], dtype: popxl.dtype) -> Tensor:
        """New numbers."""
        return ops.random_normal(node.new_seed(self.seed), shape, self.mean, self.scale, dtype)


@operator("Dropout")
def _dropout(
    node: Node,
    x: Operand,
    ratio: Operand | None = None,
    training_mode: Array | None = None,
    *,
    seed: int | None = None,
) -> tuple[Operand, Operand]:
    is_training = (
        node.conversion.training if node.opset < 12 else training_mode is not None and training_mode.item()
    )
    ratio = np.array(0.5) if ratio is None else ratio
    if not is_training or (isinstance(ratio, np.ndarray) and not ratio.item()):
        return x, np.broadcast_to(np.ones((), bool if node.opset >= 10 else numpy_dtype(x)), x.shape)
    t = node.tensor(x)
    if isinstance(ratio, np.ndarray) and not node.wants(1):
        return ops.dropout(t, node.new_seed(seed), ratio.item()), np.ones((), bool)
    wide = widened_to_float(t)
    share = ops.detach(cast(node.tensor(ratio), wide.dtype)).reshape(())
    is_kept = ops.greater_equal(cast(Uniform(seed).draw(node, t.shape), wide.dtype), share)
    y = cast(ops.where(is_kept, wide / (1 - share), scalar(0, wide)), t.dtype)
    return y, is_kept if node.opset >= 10 else ops.cast(is_kept, t.dtype)


@operator("RandomNormal")
def _random_normal(node: Node, *, normal: Normal, shape: list[int], dtype: int = 1) -> Tensor:
    return normal.draw(node, shape, node.dtype(dtype))


@operator("RandomUniform")
def _random_uniform(node: Node, *, uniform: Uniform, shape: list[int], dtype: int = 1) -> Tensor:
    return uniform.draw(node, shape, node.dtype(dtype))


def _dtype_like(node: Node, x: Operand, dtype: int | None) -> popxl.dtype:
    return node.conversion.dtype(numpy_dtype(x)) if dtype is None else node.dtype(dtype)


@operator("RandomNormalLike")
def _random_normal_like(node: Node, x: Operand, *, normal: Normal, dtype: int | None = None) -> Tensor:
    return normal.draw(node, x.shape, _dtype_like(node, x, dtype))


@operator("RandomUniformLike")
def _random_uniform_like(node: Node, x: Operand, *, uniform: Uniform, dtype: int | None = None) -> Tensor:
    return uniform.draw(node, x.shape, _dtype_like(node, x, dtype))


@operator("Bernoulli")
def _bernoulli(node: Node, p: Operand, *, dtype: int | None = None, seed: float | None = None) -> Tensor:
    chance = widened_to_float(node.tensor(p))
    is_one = ops.less(cast(Uniform(seed).draw(node, p.shape), chance.dtype), chance)
    return ops.cast(is_one, _dtype_like(node, p, dtype))


@operator("Multinomial")
def _multinomial(
    node: Node, logits: Operand, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    """The largest logit after adding Gumbel noise is a sample."""
    batch, classes = logits.shape
    noise = -ops.log(-ops.log(Uniform(seed).draw(node, (batch, sample_size, classes))))
    noisy = ops.unsqueeze(cast(node.tensor(logits), popxl.float32), 1) + noise
    return cast(ops.argmax(noisy, 2), node.dtype(dtype))
