"""The workloads on JAX, in the fastest form found."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.peers.workloads import (
    ADAM_RATE,
    BETA1,
    BETA2,
    EPSILON,
    SGD_RATE,
    Call,
    Tensor,
    Tensors,
    Workload,
)


def build(w: Workload, weights: Tensors, cache: Tensors) -> Call:
    """One jitted call per step, with the state donated."""

    def linear(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        y = x.reshape(-1, x.shape[-1]) @ matrix  # a 2-D product differentiates into faster code
        return (y if bias is None else y + bias).reshape(*x.shape[:-1], -1)

    def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:  # beats dot_product_attention
        scores = q @ k.swapaxes(2, 3) / q.shape[-1] ** 0.5
        return (
            jax.nn.softmax(jnp.where(np.tri(k.shape[2], dtype=bool), scores, -1e30) if causal else scores) @ v
        )

    def conv_relu_pool(x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:  # the reshape beats reduce_window
        y = (
            jax.lax.conv_general_dilated(
                x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "OIHW", "NHWC")
            )
            + bias
        )
        n, height, width, channels = y.shape
        return jax.nn.relu(y.reshape(n, height // 2, 2, width // 2, 2, channels).max((2, 4)))

    ops = SimpleNamespace(
        linear=linear,
        gelu=jax.nn.gelu,
        layer_norm=lambda x, gain, bias: jax.nn.standardize(x, epsilon=1e-5) * gain + bias,
        split3=lambda x: jnp.split(x, 3, -1),
        attention=attention,
        cross_entropy=lambda x, labels: (
            -(jax.nn.log_softmax(x) * jax.nn.one_hot(labels, x.shape[1])).sum(1).mean()
        ),
        write_last=lambda past, row: past.at[:, :, -1:].set(row),
        conv_relu_pool=conv_relu_pool,
    )

    def train(state: Any, batch: list[Tensor]) -> tuple[Any, Tensor]:
        p, m, v, count = state
        if w.gradient_given:
            loss, g = None, {"w": batch[0]}
        else:
            loss, g = jax.value_and_grad(lambda q: w.model(ops, q, *batch))(p)
        if w.optimiser == "sgd":
            return ({k: p[k] - SGD_RATE * g[k] for k in p}, m, v, count), loss
        count += 1
        rate, unbias = ADAM_RATE / (1 - BETA1**count), (1 - BETA2**count) ** -0.5
        m = {k: BETA1 * m[k] + (1 - BETA1) * g[k] for k in p}
        v = {k: BETA2 * v[k] + (1 - BETA2) * g[k] ** 2 for k in p}
        p = {k: p[k] - rate * m[k] / (jnp.sqrt(v[k]) * unbias + EPSILON) for k in p}
        return (p, m, v, count), p["w"][0] if w.gradient_given else loss

    def advance(state: Any, batch: list[Tensor], frozen: Tensors) -> tuple[Any, Tensor]:
        if w.optimiser is None:
            output = w.model(ops, frozen, state, *batch)
            return state, output
        return jax.lax.scan(train, state, batch) if w.steps > 1 else train(state, batch)

    moment = {k: np.zeros_like(a) for k, a in weights.items() if w.optimiser == "adam"}
    initial = ((weights, moment, moment, np.float32(0)), {}) if w.optimiser else (cache, weights)
    state, frozen = jax.device_put(jax.tree.map(np.copy, initial))
    step = jax.jit(advance, donate_argnums=0)

    def call(inputs: list[np.ndarray]) -> np.ndarray:
        nonlocal state
        state, output = step(state, inputs, frozen)
        return np.asarray(output)

    return call
