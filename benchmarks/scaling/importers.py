"""Both importers and `popart`, on a stack of layers that each have weights. They need the `onnx` and `torch` extras."""

from __future__ import annotations

from typing import Any

import numpy as np

import popxl
from benchmarks.scaling.measuring import Case, Meter
from benchmarks.scaling.programs import SHAPE


def _onnx_layers(size: int) -> Any:
    """A model of about `size` nodes. Each layer also has shape arithmetic to fold."""
    from onnx import TensorProto, helper, numpy_helper

    nodes, weights, layers = [], [], size // 5
    for index in range(layers):
        x, w, product, active, total, shape = (f"{name}{index}" for name in "xwpats")
        weights.append(numpy_helper.from_array(np.full(SHAPE, index, np.float32), w))
        nodes += [
            helper.make_node("MatMul", [x, w], [product]),
            helper.make_node("Relu", [product], [active]),
            helper.make_node("Add", [active, x], [total]),
            helper.make_node("Shape", [x], [shape]),
            helper.make_node("Reshape", [total, shape], [f"x{index + 1}"]),
        ]
    ends = ([helper.make_tensor_value_info(f"x{index}", TensorProto.FLOAT, SHAPE)] for index in (0, layers))
    return helper.make_model(
        helper.make_graph(nodes, "layers", *ends, weights), opset_imports=[helper.make_opsetid("", 17)]
    )


def onnx_model(size: int, meter: Meter) -> None:
    """The model is already in memory."""
    model = _onnx_layers(size)
    with meter("from_onnx"):
        popxl.from_onnx(model)


def popart_model(size: int, meter: Meter) -> None:
    """A Builder writes the layers, and a session trains them with Adam."""
    import popart

    builder = popart.Builder()
    with meter("Builder"):
        x = builder.addInputTensor("FLOAT", list(SHAPE))
        for _ in range(size // 2):
            w = builder.addInitializedInputTensor(np.ones(SHAPE, np.float32))
            x = builder.aiOnnx.relu([builder.aiOnnx.matmul([x, w])])
        loss = builder.aiGraphcore.l1loss([x], 1.0)
    with meter("TrainingSession"):
        optimizer, device = popart.Adam({}), popart.DeviceManager().createCpuDevice()
        flow = popart.DataFlow(1, [loss])
        popart.TrainingSession(builder.getModelProto(), flow, loss, optimizer, device).prepareDevice()


def torch_module(size: int, meter: Meter) -> None:
    """The time includes that of `torch.export`."""
    import torch

    pairs = [(torch.nn.Linear(SHAPE[1], SHAPE[1]), torch.nn.ReLU()) for _ in range(size // 2)]
    module = torch.nn.Sequential(*(part for pair in pairs for part in pair))
    with meter("from_torch"):
        popxl.from_torch(module, torch.ones(SHAPE))


CASES = {
    "onnx_model": Case(onnx_model, 2_000),
    "popart_model": Case(popart_model, 500),
    "torch_module": Case(torch_module, 300),
}
