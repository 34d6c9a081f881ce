"""Restates the attributes and the broadcasting that opset 7 dropped, so that no rule has to know them."""

from __future__ import annotations

from typing import Any

from popxl.importers.onnx.node import Node
from popxl.importers.onnx.problems import any_unknown
from popxl.importers.onnx.values import along
from popxl.ops.checks import check_axis


def modernise(node: Node, attributes: dict[str, Any]) -> None:
    """Change a node's inputs and attributes to those that mean the same in opset 7."""
    op_type = node.proto.op_type
    attributes.pop("output_sequence", None)
    if attributes.pop("is_test", 0) and op_type == "Dropout":  # a batch norm's outputs tell its mode
        attributes["ratio"] = 0.0
    if op_type == "Upsample" and {"height_scale", "width_scale"} <= attributes.keys():
        attributes["scales"] = [1.0, 1.0, attributes.pop("height_scale"), attributes.pop("width_scale")]
        attributes["mode"] = attributes.get("mode", "nearest").replace("bilinear", "linear")
    if op_type == "PRelu" and len(node.inputs) == 2 and all(hasattr(x, "shape") for x in node.inputs):
        x, slope = node.inputs
        if len(x.shape) > 2 and slope.shape == x.shape[1:2]:  # a slope for each channel
            node.inputs = [x, along(slope, 1, len(x.shape))]
    if "broadcast" in attributes:
        is_broadcast, axis = attributes.pop("broadcast"), attributes.pop("axis", None)
        if is_broadcast and axis is not None and not any_unknown(node.inputs):
            a, b = node.inputs  # `axis` is where b's shape starts within a's
            following = len(a.shape) - len(b.shape) - check_axis(axis, len(a.shape))
            node.inputs = [a, b.reshape((*b.shape, *[1] * following))]
