"""The workloads on PyTorch, in the fastest form found."""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from benchmarks.contest import THREADS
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


def build(w: Workload, weights: Tensors, cache: Tensors, compiled: bool = False) -> Call:
    """Eager, or with torch.compile."""

    def write_last(past: Tensor, row: Tensor) -> Tensor:
        past[:, :, -1:] = row
        return past

    def conv_relu_pool(x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
        x = x.permute(0, 3, 1, 2).contiguous(memory_format=torch.channels_last)
        return F.relu(F.max_pool2d(F.conv2d(x, kernel, bias, padding=1), 2)).permute(0, 2, 3, 1)

    # Stored (out, in) like nn.Linear, except where (in, out) is faster: eager inference and tiny layers.
    transposed = w.steps == 1 and (compiled or w.optimiser is not None)
    ops = SimpleNamespace(
        linear=F.linear if transposed else lambda x, matrix, bias: F.linear(x, matrix.T, bias),
        gelu=partial(F.gelu, approximate="tanh"),
        layer_norm=lambda x, gain, bias: F.layer_norm(x, gain.shape, gain, bias),
        split3=lambda x: x.chunk(3, -1),
        attention=lambda q, k, v, causal: F.scaled_dot_product_attention(q, k, v, is_causal=causal),
        cross_entropy=lambda x, labels: F.cross_entropy(x, labels.long()),
        write_last=write_last,
        conv_relu_pool=conv_relu_pool,
    )

    def place(array: np.ndarray) -> Tensor:
        tensor = torch.tensor(array)
        if tensor.ndim == 4:
            return tensor.contiguous(memory_format=torch.channels_last)
        return tensor.T.contiguous() if tensor.ndim == 2 and transposed else tensor

    def jit(function: Any, **options: bool) -> Any:
        return (
            torch.compile(function, fullgraph=True, dynamic=False, options=dict(options))
            if compiled
            else function
        )

    torch.set_num_threads(THREADS)
    p = {k: place(a) for k, a in weights.items()}
    group = 1  # steps per invocation of `step`
    if w.optimiser is None:
        if compiled:
            from torch._inductor import config

            config.freezing = True
        p = {k: torch.nn.Parameter(t, requires_grad=False) for k, t in p.items()}
        past = {k: torch.tensor(a) for k, a in cache.items()}
        step = torch.no_grad()(jit(lambda x: w.model(ops, p, past, x), max_autotune=True))
    elif compiled and w.optimiser == "sgd":  # gradient and update in one graph

        def descend(*batch: Tensor) -> Tensor:
            gradients, loss = torch.func.grad_and_value(lambda q: w.model(ops, q, *batch))(p)
            for k in p:
                p[k].sub_(SGD_RATE * gradients[k])
            return loss

        def unrolled(*batches: Tensor) -> Tensor:
            return torch.stack([descend(*(b[i] for b in batches)) for i in range(group)])

        group = min(w.steps, 10)
        step = jit(unrolled, cpp_wrapper=True) if group > 1 else jit(descend)
    else:  # the fused Adam kernel is faster than a compiled update
        leaves = [t.requires_grad_() for t in p.values()]
        optimiser: torch.optim.Optimizer
        if w.optimiser == "sgd":
            optimiser = torch.optim.SGD(leaves, SGD_RATE, fused=True)
        else:
            optimiser = torch.optim.Adam(leaves, ADAM_RATE, (BETA1, BETA2), EPSILON, fused=True)
        forward = jit(lambda *batch: w.model(ops, p, *batch))

        def step(*batch: Tensor) -> Tensor:
            optimiser.zero_grad()
            if w.gradient_given:
                p["w"].grad = batch[0]
            else:
                (loss := forward(*batch)).backward()
            optimiser.step()
            return p["w"].detach()[0].clone() if w.gradient_given else loss.detach()

    def call(inputs: list[np.ndarray]) -> np.ndarray:
        batch = [torch.from_numpy(a) for a in inputs]
        if w.steps == 1:
            return np.asarray(step(*batch))
        parts = zip(*(t.split(group) if group > 1 else t.unbind() for t in batch), strict=True)
        return torch.stack([step(*part) for part in parts]).flatten().numpy()

    return call
