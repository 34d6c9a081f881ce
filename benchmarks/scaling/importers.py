"""Both importers, on a stack of layers that each have weights. They need the `onnx` and `torch` extras."""

from __future__ import annotations

import numpy as np

import popxl
from benchmarks.scaling.measuring import Case, Meter
from benchmarks.scaling.programs import SHAPE


def onnx_model(size: int, meter: Meter) -> None:
    """Each layer also has shape arithmetic to fold."""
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
    model = helper.make_model(
        helper.make_graph(nodes, "layers", *ends, weights), opset_imports=[helper.make_opsetid("", 17)]
    )
    with meter("from_onnx"):
        popxl.from_onnx(model)


def torch_module(size: int, meter: Meter) -> None:
    """The time includes that of `torch.export`."""
    import torch

    pairs = [(torch.nn.Linear(SHAPE[1], SHAPE[1]), torch.nn.ReLU()) for _ in range(size // 2)]
    module = torch.nn.Sequential(*(part for pair in pairs for part in pair))
    with meter("from_torch"):
        popxl.from_torch(module, torch.ones(SHAPE))


CASES = {"onnx_model": Case(onnx_model, 2_000), "torch_module": Case(torch_module, 300)}
