"""Restates the nodes that PopART reads otherwise than ONNX defines them, so that no rule has to know."""

from __future__ import annotations

from typing import Any

from popxl.importers.onnx import registry
from popxl.importers.onnx.node import Node


def restate(node: Node, attributes: dict[str, Any]) -> None:
    """Change the attributes of one of ONNX's operators to those that give PopART's result."""
    op_type = node.proto.op_type
    schema, rule = registry.schema_of("", op_type, node.opset), registry.RULES.get(("", op_type))
    if schema is not None and rule is not None:  # programs label nodes with attributes of their own
        known = {
            *map(registry.parameter_name, schema.attributes),
            *rule.attributes,
            *(s.name for s in rule.slots),
        }
        for label in attributes.keys() - known:
            del attributes[label]
    if op_type.startswith("Reduce") and attributes.get("axes") == []:
        attributes["noop_with_empty_axes"] = 1
    if op_type == "Resize" and attributes.get("nearest_mode", node.opset < 11 and "pytorch") == "pytorch":
        attributes["nearest_mode"] = "floor"
        if attributes.get("mode", "nearest") == "nearest":
            attributes["coordinate_transformation_mode"] = "asymmetric"
    if op_type == "ConvTranspose" and attributes.get("output_shape"):  # an odd crop goes the other way
        auto_pad = attributes.get("auto_pad", "NOTSET")
        if auto_pad in ("NOTSET", "", "VALID", "SAME_LOWER", "SAME_UPPER"):
            attributes["auto_pad"] = "SAME_LOWER" if auto_pad == "SAME_UPPER" else "SAME_UPPER"
