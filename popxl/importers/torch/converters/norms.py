"""Normalisation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from popxl import dtypes, ops
from popxl.context import get_ir
from popxl.importers.axes import reshaped
from popxl.importers.torch.converters.registry import Call, Unsupported, as_tensor, converts, filled
from popxl.ops.utils import widened
from popxl.tensor import Tensor


def _parameter(t: Tensor | None, default: float, size: int, dtype: dtypes.dtype) -> Tensor:
    return filled((size,), default, dtype) if t is None else reshaped(as_tensor(t, dtype), (size,))


def _affine(t: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The operands of a norm whose parameters lie along axis 1. A narrower float may have float32 ones."""
    t = t if weight is None or weight.dtype is t.dtype else widened(t)
    return t, _parameter(weight, 1, t.shape[1], t.dtype), _parameter(bias, 0, t.shape[1], t.dtype)


@converts("layer_norm")
def _layer_norm(
    c: Call, t: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float, _: bool
) -> Tensor:
    rows = reshaped(t, (t.nelms // math.prod(shape), math.prod(shape)))
    return reshaped(ops.layer_norm(*_affine(rows, weight, bias), eps), c.shape)


@converts("rms_norm")
def _rms_norm(c: Call, t: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> Tensor:
    size = math.prod(shape)
    if eps is None:
        eps = float(np.finfo(t.dtype.compute_dtype.as_numpy()).eps)
    rows = reshaped(t, (*t.shape[: t.rank - len(shape)], size))
    return reshaped(ops.rms_norm(rows, _parameter(weight, 1, size, t.dtype), eps), c.shape)


@converts("group_norm")
def _group_norm(
    c: Call, t: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, _: bool
) -> Tensor:
    if get_ir().options.groupNormStridedChannelGrouping:
        raise Unsupported
    return ops.group_norm(*_affine(t, weight, bias), groups, eps)


def _saved(mean: Tensor, var: Tensor, eps: float) -> tuple[Any, Any]:
    """After its result, a batch norm returns two statistics for PyTorch's own gradient. They are empty in eval."""
    return lambda: ops.detach(mean), lambda: ops.rsqrt(widened(ops.detach(var)) + eps)


@converts("_native_batch_norm_legit_no_training")
def _batch_norm_eval(
    c: Call,
    t: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    var: Tensor,
    _: Any,
    eps: float,
) -> tuple[Any, ...]:
    t, weight, bias = _affine(t, weight, bias)
    y = ops.batch_norm_inference(t, weight, bias, as_tensor(mean, t.dtype), as_tensor(var, t.dtype), eps)
    return y, torch.empty(0, dtype=c.result.dtype), torch.empty(0, dtype=c.result.dtype)


@converts("_native_batch_norm_legit.no_stats")
def _batch_norm_untracked(
    c: Call, t: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, _: Any, eps: float
) -> tuple[Any, ...]:
    y, mean, var = ops.batch_norm_training(*_affine(t, weight, bias), eps)
    return y, *_saved(mean, var, eps)


@converts("_native_batch_norm_legit_functional")
def _batch_norm_tracked(
    c: Call,
    t: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Any, ...]:
    if not training:
        evaluated = _batch_norm_eval(c, t, weight, bias, running_mean, running_var, momentum, eps)
        return *evaluated, running_mean, running_var

    def blended(running: Tensor, batch: Tensor, correction: float) -> Tensor:
        return widened(running) * (1 - momentum) + widened(ops.detach(batch)) * (momentum * correction)

    y, mean, var = ops.batch_norm_training(*_affine(t, weight, bias), eps)
    count = t.nelms // t.shape[1]
    running = blended(running_mean, mean, 1), blended(running_var, var, count / max(count - 1, 1))
    return y, *_saved(mean, var, eps), *running
