"""Instantiates functions: a model's own, and those that define ONNX's operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, defs, helper

from popxl.importers.onnx.analysis import nested_nodes
from popxl.importers.onnx.values import Value, numpy_dtype


def has_body(schema: defs.OpSchema) -> bool:
    """Whether ONNX defines the operator in terms of others."""
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def type_proto(value: Value, exact: np.dtype[Any] | None = None) -> onnx.TypeProto:
    """The ONNX type of a value. `exact` is the emulated type that it holds, if any."""
    if value is None:
        return onnx.TypeProto()
    if isinstance(value, list):
        item = type_proto(value[0] if value else np.zeros(0, np.float32), exact)
        item.tensor_type.ClearField("shape")
        return helper.make_sequence_type_proto(item)
    return helper.make_tensor_type_proto(
        helper.np_dtype_to_tensor_dtype(exact or numpy_dtype(value)), value.shape
    )


def standard_body(
    schema: defs.OpSchema, node: NodeProto, opset: int, input_types: Sequence[onnx.TypeProto]
) -> onnx.FunctionProto:
    """The function that defines an operator for this node, with the operator's default attributes."""
    native: Any = schema  # its stubs lack these members
    is_dependent = native.has_context_dependent_function
    versions = (
        native.context_dependent_function_opset_versions if is_dependent else native.function_opset_versions
    )
    version = max((each for each in versions if each <= opset), default=min(versions))
    if is_dependent:
        types = [each.SerializeToString() for each in input_types]
        data = native.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), types
        )
    else:
        data = native.get_function_with_opset_version(version)
    if not data:
        raise ValueError("ONNX gives no definition of it for these types and attributes")
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(data)
    function.attribute_proto.extend(
        a.default_value for a in schema.attributes.values() if a.default_value.type
    )
    return function


def bound_nodes(function: onnx.FunctionProto, caller: NodeProto) -> list[NodeProto]:
    """Copies of a function's nodes, with the caller's attributes in place of references to them."""
    given = {attribute.name: attribute for attribute in (*function.attribute_proto, *caller.attribute)}
    copies = list(onnx.GraphProto(node=function.node).node)
    for node in list(nested_nodes(copies)):
        for attribute in [each for each in node.attribute if each.ref_attr_name]:
            name, reference = attribute.name, attribute.ref_attr_name
            if reference in given:
                attribute.CopyFrom(given[reference])
                attribute.name = name
            else:
                node.attribute.remove(attribute)
    return copies
