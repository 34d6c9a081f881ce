"""Programs of awkward shapes, which are built, compiled, estimated, reported and exported."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable

import numpy as np

import popxl
from benchmarks.scaling.measuring import Case, Meter
from popxl import ops

SHAPE = (4, 4)

# Adds about `size` ops to the main graph, starting from a tensor, and returns the last result.
Workload = Callable[[popxl.Tensor, int], popxl.Tensor]


def weight() -> popxl.Tensor:
    """A new variable."""
    return popxl.variable(np.ones(SHAPE, np.float32))


def chain(x: popxl.Tensor, size: int) -> popxl.Tensor:
    """Each op uses the one before."""
    first = x
    for _ in range(size // 4):
        x = ops.relu(x @ first + first).T
    return x


def one_variable_in_sequence(x: popxl.Tensor, size: int) -> popxl.Tensor:
    """One variable is read and written throughout, ordered by `in_sequence`."""
    w = weight()
    with popxl.in_sequence():
        for _ in range(size // 2):
            x = x @ w
            ops.add_(w, x)
    return x


def one_variable_by_data(x: popxl.Tensor, size: int) -> popxl.Tensor:
    """The same, with each use taking the tensor that the last write returned."""
    w = weight()
    for _ in range(size // 2):
        x = x @ w
        w = ops.add_(w, x)
    return x


def many_calls(x: popxl.Tensor, size: int) -> popxl.Tensor:
    """One graph is called again and again."""
    layer, first = popxl.gir().create_graph(lambda x, w: ops.relu(x @ w), x, x), x
    for _ in range(size):
        (x,) = ops.call(layer, x, first)
    return x


def many_variables(x: popxl.Tensor, size: int) -> popxl.Tensor:
    """Every variable is read on the way out and updated on the way back, as in a training step."""
    weights = [weight() for _ in range(size // 3)]
    for w in weights:
        x = x @ w
    for w in reversed(weights):
        x = x @ w
        ops.scaled_add_(w, x, b=-0.01)
    return x


def wide_training_loop(x: popxl.Tensor, size: int) -> popxl.Tensor:
    """A loop's body takes every weight by reference, and calls a model of them all and its gradient."""

    def step(x: popxl.Tensor, *weights: popxl.TensorByRef) -> popxl.Tensor:
        model = popxl.gir().create_graph(lambda *factors: functools.reduce(ops.matmul, factors), x, *weights)
        info = popxl.transforms.autodiff(model, grads_required=model.inputs[1:])
        site = ops.call_with_info(model, x, weights)
        for w, gradient in zip(
            weights, ops.call(info.graph, x, inputs_dict=info.inputs_dict(site)), strict=True
        ):
            ops.scaled_add_(w, gradient, b=-0.01)
        return site.outputs[0]

    weights = [weight() for _ in range(size // 6)]
    return ops.repeat(popxl.gir().create_graph(step, x, *weights), 2, x, weights)[0]


def many_views(x: popxl.Tensor, size: int) -> popxl.Tensor:
    """The rows of one variable are passed by reference to one call, which writes each."""

    def add_to_each(x: popxl.Tensor, *rows: popxl.TensorByRef) -> None:
        for row in rows:
            ops.add_(row, x)

    table = popxl.variable(np.ones((size // 2, *SHAPE), np.float32))
    rows = [ops.slice_(table, row, row + 1) for row in range(size // 2)]
    ops.call(popxl.gir().create_graph(add_to_each, x, *rows), x, rows)
    return x


def deep_nesting(x: popxl.Tensor, size: int) -> popxl.Tensor:
    """Each graph calls the one before."""
    graph = popxl.gir().create_graph(ops.relu, x)
    for _ in range(size // 4):
        graph = popxl.gir().create_graph(lambda x, inner: ops.relu(ops.call(inner, x)[0] @ x + x), x, graph)
    return ops.call(graph, x)[0]


WORKLOADS = (
    chain,
    one_variable_in_sequence,
    one_variable_by_data,
    many_calls,
    many_variables,
    wide_training_loop,
    many_views,
    deep_nesting,
)
DIFFERENTIABLE = (chain, many_calls)


def every_stage(workload: Workload, size: int, meter: Meter) -> None:
    """The Session and the estimate hold the forward ops only."""
    ir = popxl.Ir()
    with meter("build"), ir.main_graph:
        result = workload(ops.host_load(popxl.h2d_stream(SHAPE, popxl.float32)), size)
        ops.host_store(popxl.d2h_stream(SHAPE, popxl.float32), result)
    with meter("Session"):
        popxl.Session(ir)
    with meter("estimate"):
        profile = popxl.estimate(ir)
    with tempfile.TemporaryDirectory() as folder, meter("report"):
        profile.summary()
        profile.save_html(f"{folder}/report.html")
        profile.save_trace(f"{folder}/trace.json")
    with tempfile.TemporaryDirectory() as folder, meter("export_poplar"):
        popxl.export_poplar(ir, folder)
    if workload in DIFFERENTIABLE:
        graph = popxl.Ir().create_graph(workload, result.spec, size)
        with meter("autodiff"):
            popxl.transforms.autodiff(graph)


def replicas(size: int, meter: Meter) -> None:
    """Every replica takes part in an all-reduce of a scalar, and in one of a vector."""
    ir = popxl.Ir(size)
    with ir.main_graph:
        for shape in ((), (256,)):
            w = popxl.variable(np.ones(shape, np.float32))
            ops.collectives.replicated_all_reduce_(w, "mean")
    with meter("Session"):
        session = popxl.Session(ir)
    with meter("run"), session:
        session.run()
    with meter("estimate"):
        popxl.estimate(ir)


CASES = {
    **{workload.__name__: Case(functools.partial(every_stage, workload), 10_000) for workload in WORKLOADS},
    "replicas": Case(replicas, 512),
}
