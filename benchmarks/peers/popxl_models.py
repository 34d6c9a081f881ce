"""The workloads' models as a PopXL user would write them, with only the ops that Graphcore's PopXL has."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

import popxl
from popxl import Tensor, ops

Weights = dict[str, Tensor]

HEAD_WIDTH = 64


def _dense(p: Weights, name: str, x: Tensor) -> Tensor:
    return x @ p[f"{name}.w"] + p[f"{name}.b"]


def _norm(p: Weights, name: str, x: Tensor) -> Tensor:
    return ops.layer_norm(x, p[f"{name}.gain"], p[f"{name}.b"])


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return ops.nll_loss(ops.softmax(logits, axis=-1), labels)


def _mlp(p: Weights, x: Tensor, labels: Tensor) -> Tensor:
    for layer in range(len(p) // 2):
        x = _dense(p, str(layer), ops.gelu(x) if layer else x)
    return _cross_entropy(x, labels)


def _cnn(p: Weights, x: Tensor, labels: Tensor) -> Tensor:
    for layer in range(2):
        x = ops.conv(x, p[f"{layer}.w"], padding=(1, 1, 1, 1)) + p[f"{layer}.b"].reshape((-1, 1, 1))
        x = ops.max_pool(ops.relu(x), (2, 2), stride=(2, 2))
    return _cross_entropy(_dense(p, "2", x.transpose((0, 2, 3, 1)).reshape((len(x), -1))), labels)


def _block(p: Weights, i: int, x: Tensor, batch: int, cached: bool) -> Tensor:
    """`x` has a row per token."""
    length = len(x) // batch
    qkv = ops.split(_dense(p, f"{i}.qkv", _norm(p, f"{i}.norm1", x)), 3, axis=1)
    q, k, v = (t.reshape((batch, length, -1, HEAD_WIDTH)).transpose((0, 2, 1, 3)) for t in qkv)
    if cached:
        last = popxl.constant(p[f"{i}.k"].shape[2] - 1, popxl.uint32)
        k = ops.dynamic_update_(p[f"{i}.k"], last, k, axes=[2], sizes=[1], no_overlap=True)
        v = ops.dynamic_update_(p[f"{i}.v"], last, v, axes=[2], sizes=[1], no_overlap=True)
    scores = (q @ k.transpose((0, 1, 3, 2))) * HEAD_WIDTH**-0.5
    if not cached:
        scores = scores + np.where(np.tri(length), 0, -1e4)
    mixed = (ops.softmax(scores, axis=-1) @ v).transpose((0, 2, 1, 3)).reshape(x.shape)
    x = x + _dense(p, f"{i}.out", mixed)
    return x + _dense(p, f"{i}.down", ops.gelu(_dense(p, f"{i}.up", _norm(p, f"{i}.norm2", x))))


def _blocks(p: Weights, x: Tensor, cached: bool) -> Tensor:
    rows = x.reshape((-1, x.shape[-1]))
    for i in range(sum(name.endswith(".qkv.w") for name in p)):
        rows = _block(p, i, rows, len(x), cached)
    return rows


def _transformer(p: Weights, x: Tensor, target: Tensor) -> Tensor:
    error = _blocks(p, x, cached=False).reshape(x.shape) - target
    return ops.mean(error * error)


def _decode(p: Weights, x: Tensor) -> Tensor:
    return (_norm(p, "norm", _blocks(p, x, cached=True)) @ p["head.w"]).reshape((*x.shape[:2], -1))


MODELS: dict[str, Callable[..., Tensor]] = {
    "mlp_small": _mlp,
    "mlp_large": _mlp,
    "cnn": _cnn,
    "transformer": _transformer,
    "decode": _decode,
}
