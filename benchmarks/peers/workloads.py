"""The benchmark workloads: data, cost and model, independent of any framework.

A model is written against `ops`, which each peer implements with its own fastest operators.
Matrices are (in, out) and filters (out, in, height, width); a peer may store them in any layout.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

import numpy as np

Tensor = Any
Tensors = dict[str, Tensor]
Shapes = dict[str, tuple[int, ...]]
Call = Callable[[list[np.ndarray]], np.ndarray]

SGD_RATE, ADAM_RATE, BETA1, BETA2, EPSILON = 1e-2, 1e-3, 0.9, 0.999, 1e-8


@dataclass(frozen=True)
class Workload:
    """One model with its sizes and its optimiser."""

    model: Callable[..., Tensor]
    optimiser: Literal["sgd", "adam"] | None  # None: inference
    weights: Shapes
    inputs: Shapes
    flops: float  # per step, in matrix products and convolutions
    steps: int = 1  # per call; above 1, the inputs have a leading axis of this length
    cache: Shapes = field(default_factory=dict)
    gradient_given: bool = False  # the input is the model's gradient: only the optimiser runs

    def data(self) -> tuple[Tensors, Tensors, list[np.ndarray]]:
        """The weights, the cache and the inputs, which are the same in every process."""
        weights, cache = _materialise(self.weights, 0.02, seed=0), _materialise(self.cache, 1.0, seed=1)
        return weights, cache, list(_materialise(self.inputs, 1.0, seed=2).values())

    def traffic(self) -> int:
        """Bytes that one step must read or write, activations aside."""
        passes = {None: 1, "sgd": 2, "adam": 6}[self.optimiser]
        return 4 * (passes * _size(self.weights) + _size(self.cache) + _size(self.inputs) // self.steps)


def _size(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _materialise(shapes: Shapes, std: float, seed: int) -> Tensors:
    """Seeded arrays, 64-byte aligned so that a peer can use them without copying."""
    rng, arrays = np.random.default_rng(seed), {}
    for name, shape in shapes.items():
        raw = np.empty(math.prod(shape) + 16, np.float32)
        array = raw[-raw.ctypes.data % 64 // 4 :][: math.prod(shape)].reshape(shape)
        rng.standard_normal(dtype=np.float32, out=array)
        array *= std
        array += name.endswith(".gain")
        arrays[name] = rng.integers(10, size=shape, dtype=np.int32) if name == "labels" else array
    return arrays


def _dense(name: str, inputs: int, outputs: int) -> Shapes:
    return {f"{name}.w": (inputs, outputs), f"{name}.b": (outputs,)}


def _norm(name: str, width: int) -> Shapes:
    return {f"{name}.gain": (width,), f"{name}.b": (width,)}


def _blocks(count: int, width: int) -> Shapes:
    shapes: Shapes = {}
    for i in range(count):
        shapes |= _norm(f"{i}.norm1", width) | _norm(f"{i}.norm2", width)
        shapes |= _dense(f"{i}.qkv", width, 3 * width) | _dense(f"{i}.out", width, width)
        shapes |= _dense(f"{i}.up", width, 4 * width) | _dense(f"{i}.down", 4 * width, width)
    return shapes


def _block(ops: Any, p: Tensors, i: int, x: Tensor, cache: Tensors | None = None) -> Tensor:
    def dense(name: str, h: Tensor) -> Tensor:
        return ops.linear(h, p[f"{i}.{name}.w"], p[f"{i}.{name}.b"])

    def norm(name: str, h: Tensor) -> Tensor:
        return ops.layer_norm(h, p[f"{i}.{name}.gain"], p[f"{i}.{name}.b"])

    batch, length, _ = x.shape
    qkv = ops.split3(dense("qkv", norm("norm1", x)))
    q, k, v = (t.reshape(batch, length, -1, 64).swapaxes(1, 2) for t in qkv)
    if cache is not None:
        k = cache[f"{i}.k"] = ops.write_last(cache[f"{i}.k"], k)
        v = cache[f"{i}.v"] = ops.write_last(cache[f"{i}.v"], v)
    x = x + dense("out", ops.attention(q, k, v, cache is None).swapaxes(1, 2).reshape(x.shape))
    return x + dense("down", ops.gelu(dense("up", norm("norm2", x))))


def _mlp(widths: tuple[int, ...], batch: int, optimiser: Literal["sgd", "adam"], steps: int) -> Workload:
    layers = list(pairwise(widths))

    def model(ops: Any, p: Tensors, x: Tensor, labels: Tensor) -> Tensor:
        for i in range(len(layers)):
            x = ops.linear(ops.gelu(x) if i else x, p[f"{i}.w"], p[f"{i}.b"])
        return ops.cross_entropy(x, labels)

    weights = {k: s for i, layer in enumerate(layers) for k, s in _dense(str(i), *layer).items()}
    lead = (steps, batch) if steps > 1 else (batch,)
    flops = batch * sum((6 if i else 4) * a * b for i, (a, b) in enumerate(layers))
    return Workload(model, optimiser, weights, {"x": (*lead, widths[0]), "labels": lead}, flops, steps)


def _cnn(ops: Any, p: Tensors, x: Tensor, labels: Tensor) -> Tensor:
    x = x.swapaxes(1, 2).swapaxes(2, 3)  # NCHW to NHWC
    for i in range(2):
        x = ops.conv_relu_pool(x, p[f"{i}.w"], p[f"{i}.b"])
    return ops.cross_entropy(ops.linear(x.reshape(len(x), -1), p["2.w"], p["2.b"]), labels)


def _transformer(ops: Any, p: Tensors, x: Tensor, target: Tensor) -> Tensor:
    for i in range(4):
        x = _block(ops, p, i, x)
    return ((x - target) ** 2).mean()


def _decode(ops: Any, p: Tensors, cache: Tensors, x: Tensor) -> Tensor:
    for i in range(12):
        x = _block(ops, p, i, x, cache)
    return ops.linear(ops.layer_norm(x, p["norm.gain"], p["norm.b"]), p["head.w"], None)


WORKLOADS = {
    "mlp_small": _mlp((64, 128, 10), batch=32, optimiser="sgd", steps=100),
    "mlp_large": _mlp((784, 1024, 1024, 10), batch=256, optimiser="adam", steps=1),
    "cnn": Workload(
        _cnn,
        "sgd",
        weights={"0.w": (32, 3, 3, 3), "0.b": (32,), "1.w": (64, 32, 3, 3), "1.b": (64,)}
        | _dense("2", 4096, 10),
        inputs={"x": (64, 3, 32, 32), "labels": (64,)},
        flops=64 * (4 * 32 * 32 * 27 * 32 + 6 * 16 * 16 * 288 * 64 + 6 * 4096 * 10),
    ),
    "transformer": Workload(
        _transformer,
        "adam",
        weights=_blocks(4, 256),
        inputs={"x": (8, 128, 256), "target": (8, 128, 256)},
        flops=6 * 4 * 8 * 128 * (12 * 256**2 + 129 * 256),  # the causal half of attention only
    ),
    "decode": Workload(
        _decode,
        None,
        weights=_blocks(12, 768) | _norm("norm", 768) | {"head.w": (768, 50257)},
        inputs={"x": (1, 1, 768)},
        flops=2 * 768 * (12 * (12 * 768 + 2 * 128) + 50257),
        cache={f"{i}.{kind}": (1, 12, 128, 64) for i in range(12) for kind in "kv"},
    ),
    "adam": Workload(
        lambda ops, p, gradient: p["w"] @ gradient,
        "adam",
        weights={"w": (2**24,)},
        inputs={"gradient": (2**24,)},
        flops=0,
        gradient_given=True,
    ),
}
