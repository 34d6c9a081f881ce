"""Time what surrounds the kernels: a trivial run beside JAX, four replicas beside one, and idle threads."""

from __future__ import annotations

import time
from collections.abc import Callable

import jax
import numpy as np

import popxl
from benchmarks import overheads_float16
from benchmarks.timing import interleaved
from popxl import ops


def _trivial_run() -> None:
    ir, x = popxl.Ir(), np.ones(4, np.float32)
    with ir.main_graph:
        source, sink = popxl.h2d_stream(x.shape, popxl.float32), popxl.d2h_stream(x.shape, popxl.float32)
        ops.host_store(sink, ops.host_load(source) + 1)
    jitted = jax.jit(lambda t: t + 1)
    with popxl.Session(ir, "ipu_model") as session:
        np.testing.assert_equal(session.run({source: x})[sink], np.asarray(jitted(x)))
        seconds = interleaved(
            {"popxl": lambda: session.run({source: x})[sink], "jax": lambda: np.asarray(jitted(x))}
        )
    ours, theirs = seconds["popxl"] * 1e6, seconds["jax"] * 1e6
    print(
        f"A trivial run, NumPy to NumPy: {ours:.1f} us, jax.jit {theirs:.1f} us. Ours over theirs {ours / theirs:.2f}"
    )


def _training_step(replicas: int, batch: int, width: int, averaged: bool = False) -> Callable[[], object]:
    """One step of a three-layer MLP, in which every replica has a batch of its own."""
    ir, rng = popxl.Ir(replication=replicas), np.random.default_rng(0)

    def loss(x: popxl.Tensor, *weights: popxl.Tensor) -> popxl.Tensor:
        for weight in weights:
            x = ops.gelu(x @ weight)
        return ops.mean(x * x)

    with ir.main_graph, popxl.in_sequence():
        source = popxl.h2d_stream((batch, width), popxl.float32)
        weights = [
            popxl.variable(rng.normal(0, width**-0.5, (width, width)), popxl.float32) for _ in range(3)
        ]
        forward = ir.create_graph(loss, source.spec, *weights)
        backward = popxl.transforms.autodiff(forward, grads_required=forward.inputs[1:])
        site = ops.call_with_info(forward, ops.host_load(source), *weights)
        gradients = ops.call(backward.graph, 1.0, inputs_dict=backward.inputs_dict(site))
        for weight, gradient in zip(weights, gradients, strict=True):
            if averaged:
                gradient = ops.collectives.replicated_all_reduce(gradient, op="mean")
            ops.scaled_add_(weight, gradient, b=-0.01)
    feeds = {source: rng.standard_normal((replicas, batch, width)[replicas == 1 :], np.float32)}
    session = popxl.Session(ir, "cpu").__enter__()
    return lambda: session.run(feeds)


def _replicas(batch: int, width: int) -> None:
    programs = {"one": (1, False), "four": (4, False), "averaged": (4, True)}
    one, four, averaged = interleaved(
        {name: _training_step(count, batch, width, averaged) for name, (count, averaged) in programs.items()}
    ).values()
    print(
        f"Batch {batch}, width {width}: one replica takes {one * 1e3:.3g} ms. Four take {four / one:.2f} times "
        f"that, or {averaged / one:.2f} if they all-reduce their gradients"
    )


def _idle() -> None:
    step = _training_step(1, 256, 512)
    step()
    before = time.process_time()
    time.sleep(1)
    print(f"In the second after a run, the process used {(time.process_time() - before) * 1e3:.1f} ms of CPU")


def main() -> None:
    """Run all of them, and then those of float16 arithmetic."""
    _idle()
    _trivial_run()
    for batch, width in [(32, 128), (256, 256), (256, 1024)]:
        _replicas(batch, width)
    overheads_float16.main()


if __name__ == "__main__":
    main()
