"""Converts a node for which a Python function stands in."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx

from popxl.editing import StandIn
from popxl.importers.onnx import narrowing
from popxl.importers.onnx.files import read_tensor
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.problems import STRINGS, Blocked, any_unknown


def convert_with(stand_in: StandIn, node: Node, attributes: Mapping[str, Any]) -> None:
    """Bind the node's outputs. The function sees the model's own integer widths, and arrays for tensor attributes."""
    if any(value is STRINGS for value in node.inputs):
        raise ValueError("string tensors are not supported")
    if any_unknown(node.inputs):
        raise Blocked
    inputs = [
        None if value is None else node.tensor(narrowing.in_64_bits(value, node.scope.emulated_type(name)))
        for name, value in zip(node.proto.input, node.inputs, strict=True)
    ]
    named = {
        name: read_tensor(value, node.conversion.model_path) if isinstance(value, onnx.TensorProto) else value
        for name, value in attributes.items()
    }
    wanted = {index: name for index, name in enumerate(node.proto.output) if name}
    try:
        results = stand_in.apply(inputs, (), named, max(wanted, default=-1) + 1)
    except Exception as error:  # the fault may be the function's, and not the node's
        raise ValueError(f"its stand-in raised {type(error).__name__}: {error}") from error
    for index, name in wanted.items():
        node.scope.bind(name, results[index])
