"""The workloads on popxl: the streams, gradients and optimiser around each model."""

from __future__ import annotations

import numpy as np

import popxl
from benchmarks.peers.popxl_models import MODELS, Weights
from benchmarks.peers.workloads import (
    ADAM_RATE,
    BETA1,
    BETA2,
    EPSILON,
    SGD_RATE,
    WORKLOADS,
    Call,
    Tensors,
    Workload,
)
from popxl import Tensor, ops
from popxl.ops import var_updates


def _adam_state(weights: Tensors, dtype: popxl.dtype) -> Tensors:
    """The second moment stays float32, as it must to hold the squares of small gradients."""
    state = {}
    for name, array in weights.items():
        state[f"{name}:m"] = np.zeros(array.shape, dtype.as_numpy())
        state[f"{name}:v"] = np.zeros(array.shape, np.float32)
        state[f"{name}:step"] = np.zeros((), np.float32)
    return state


def _update(optimiser: str, name: str, gradient: Tensor, variables: Weights) -> None:
    if optimiser == "sgd":
        ops.scaled_add_(variables[name], gradient, b=-SGD_RATE)
        return
    m, v, step = (variables[f"{name}:{part}"] for part in ("m", "v", "step"))
    var_updates.accumulate_moving_average_(m, gradient, BETA1)
    var_updates.accumulate_moving_average_square_(v, gradient, BETA2)
    direction = var_updates.adam_updater(m, v, None, step, 0.0, BETA1, BETA2, EPSILON)
    ops.scaled_add_(variables[name], direction, b=-ADAM_RATE)


def _train(name: str, inputs: list[Tensor], variables: Weights) -> Tensor:
    """Add one step to the current graph, and return what goes to the host."""
    w = WORKLOADS[name]
    if w.gradient_given:
        _update(w.optimiser, "w", inputs[0], variables)
        return variables["w"][0]
    weights = {key: variables[key] for key in w.weights}
    graph = popxl.gir().create_graph(lambda *batch, **p: MODELS[name](p, *batch), *inputs, **weights)
    info = popxl.transforms.autodiff(graph, grads_required=graph.inputs[len(inputs) :])
    site = ops.call_with_info(graph, inputs, weights.values())
    for key, gradient in zip(
        weights, ops.call(info.graph, 1.0, inputs_dict=info.inputs_dict(site)), strict=True
    ):
        _update(w.optimiser, key, gradient, variables)
    return site.outputs[0]


def create_ir(
    name: str, weights: Tensors, cache: Tensors, dtype: popxl.dtype = popxl.float32
) -> tuple[popxl.Ir, list[popxl.HostToDeviceStream], popxl.DeviceToHostStream]:
    """The program of a workload, with its input streams and its output stream."""
    w, ir = WORKLOADS[name], popxl.Ir()
    ir.num_host_transfers = w.steps
    with ir.main_graph, popxl.in_sequence():
        variables = {key: popxl.variable(array, dtype, key) for key, array in {**weights, **cache}.items()}
        if w.optimiser == "adam":
            variables |= {
                key: popxl.variable(array, name=key) for key, array in _adam_state(weights, dtype).items()
            }
        streams = [
            popxl.h2d_stream(shape[w.steps > 1 :], popxl.int32 if key == "labels" else dtype, key)
            for key, shape in w.inputs.items()
        ]

        def step(**variables: popxl.TensorByRef) -> None:
            inputs = [ops.host_load(stream) for stream in streams]
            result = _train(name, inputs, variables) if w.optimiser else MODELS[name](variables, *inputs)
            ops.host_store(popxl.d2h_stream(result.shape, result.dtype, "result"), result)

        if w.steps == 1:
            step(**variables)
        else:
            ops.repeat(ir.create_graph(step, **variables), w.steps, variables.values())
    return ir, streams, *ir.get_all_d2h_streams()


def build(w: Workload, weights: Tensors, cache: Tensors, half: bool = False) -> Call:
    """In float32, or in float16."""
    name = next(name for name, workload in WORKLOADS.items() if workload is w)
    ir, streams, result = create_ir(name, weights, cache, popxl.float16 if half else popxl.float32)
    session = popxl.Session(ir, "cpu").__enter__()
    return lambda inputs: session.run(dict(zip(streams, inputs, strict=True)))[result]
