"""Time the chip's float16 arithmetic: each program with stochastic rounding or half partials, beside it without."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import popxl
from benchmarks.timing import interleaved
from popxl import Tensor, ops

_STOCHASTIC = {"enableStochasticRounding": True}
_HALF = {"partialsTypeMatMuls": "half", "convolutionOptions": {"partialsType": "half"}}
SETTINGS: dict[str, dict[str, Any]] = {
    "plain": {},
    "stochastic rounding": _STOCHASTIC,
    "half partials": _HALF,
    "both": _STOCHASTIC | _HALF,
}

_BATCH, _LENGTH, _WIDTH, _HEADS = 4, 128, 512, 8
_BLOCK = [(_WIDTH, 3 * _WIDTH), (_WIDTH, _WIDTH), (_WIDTH, 4 * _WIDTH), (4 * _WIDTH, _WIDTH)]
_BLOCK_NORMS = [(_WIDTH,)] * 4
_FILTERS = [(32, 3, 3, 3), (64, 32, 3, 3), (64, 64, 3, 3), (128, 64, 3, 3), (128, 128, 1, 1)]


def _mean_square(x: Tensor) -> Tensor:
    return ops.mean(x * x)


def _transformer(x: Tensor, *weights: Tensor) -> Tensor:
    for first in range(0, len(weights), 8):
        qkv, out, up, down, *norms = weights[first : first + 8]
        heads = (ops.layer_norm(x, *norms[:2]) @ qkv).reshape((_BATCH, _LENGTH, 3, _HEADS, -1))
        q, k, v = (heads.transpose((2, 0, 3, 1, 4))[i] for i in range(3))
        attention = ops.softmax(q @ k.transpose((0, 1, 3, 2)) * q.shape[-1] ** -0.5, axis=-1)
        x = x + (attention @ v).transpose((0, 2, 1, 3)).reshape(x.shape) @ out
        x = x + ops.gelu(ops.layer_norm(x, *norms[2:]) @ up) @ down
    return _mean_square(x)


def _cnn(x: Tensor, *weights: Tensor) -> Tensor:
    for weight, stride in zip(weights, (1, 2, 1, 2, 1), strict=True):
        x = ops.relu(ops.conv(x, weight, (stride,) * 2, (weight.shape[-1] // 2,) * 4))
    return _mean_square(x)


def _training_step(loss: Callable[..., Tensor]) -> Callable[..., None]:
    def step(x: Tensor, *weights: Tensor) -> None:
        forward = x.ir.create_graph(loss, x, *weights)
        backward = popxl.transforms.autodiff(forward, grads_required=forward.inputs[1:])
        site = ops.call_with_info(forward, x, *weights)
        gradients = ops.call(backward.graph, 128.0, inputs_dict=backward.inputs_dict(site))
        for weight, gradient in zip(weights, gradients, strict=True):
            ops.scaled_add_(weight, gradient, b=-1e-6)

    return step


def _product(a: Tensor, b: Tensor, product: Tensor) -> None:
    ops.var_updates.copy_var_update_(product, a @ b)


def _decoding(x: Tensor, weight: Tensor, product: Tensor) -> None:
    _product(x, weight.T, product)


def _convolution(x: Tensor, weight: Tensor, y: Tensor) -> None:
    ops.var_updates.copy_var_update_(y, ops.conv(x, weight, padding=(1,) * 4))


PROGRAMS: dict[str, tuple[Callable[..., None], Sequence[tuple[int, ...]]]] = {
    "A float16 transformer's training step": (
        _training_step(_transformer),
        [(_BATCH * _LENGTH, _WIDTH), *(_BLOCK + _BLOCK_NORMS) * 2],
    ),
    "A float16 CNN's training step": (_training_step(_cnn), [(32, 3, 32, 32), *_FILTERS]),
    "A float16 matmul of 1024 by 1024": (_product, [(1024, 1024)] * 3),
    "A float16 x @ w.T of one row by 4096 by 4096": (_decoding, [(1, 4096), (4096, 4096), (1, 4096)]),
    "A lone float16 3x3 convolution": (_convolution, [(8, 64, 32, 32), (64, 64, 3, 3), (8, 64, 32, 32)]),
}


def runner(
    build: Callable[..., None], shapes: Sequence[tuple[int, ...]], settings: dict[str, Any]
) -> Callable[[], object]:
    """Runs what `build` makes of random float16 variables, under some options."""
    ir, rng = popxl.Ir(), np.random.default_rng(0)
    for name, value in settings.items():
        setattr(ir.options, name, value)
    with ir.main_graph, popxl.in_sequence():
        scales = [1, *(math.prod(shape[1:]) ** -0.5 for shape in shapes[1:])]
        build(
            *(popxl.variable(rng.normal(0, s, n), popxl.float16) for s, n in zip(scales, shapes, strict=True))
        )
    return popxl.Session(ir, "cpu").__enter__().run


def main() -> None:
    """Print each program's time, and the ratios to it."""
    for name, program in PROGRAMS.items():
        seconds = interleaved({label: runner(*program, settings) for label, settings in SETTINGS.items()})
        plain = seconds.pop("plain")
        ratios = ", ".join(f"{label} {value / plain:.2f}" for label, value in seconds.items())
        print(f"{name} takes {plain * 1e3:.3g} ms. Times that: {ratios}")


if __name__ == "__main__":
    main()
