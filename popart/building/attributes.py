"""The Builder's methods that read and write the attributes of its nodes."""

from __future__ import annotations

import abc
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, helper

from popart.building.operators import attribute_proto
from popxl.errors import CoreError

Outputs = str | Iterable[str]

# What a value, or each item of a list, must be an instance of. The first that suits decides.
_KINDS = (
    (numbers.Integral | np.bool_, AttributeProto.INT, AttributeProto.INTS),
    (numbers.Real, AttributeProto.FLOAT, AttributeProto.FLOATS),
    (str, AttributeProto.STRING, AttributeProto.STRINGS),
)


def ids_of(outputs: Outputs) -> list[str]:
    """One id or several, as a list."""
    return [outputs] if isinstance(outputs, str) else list(outputs)


def find_attribute(node: NodeProto, name: str) -> AttributeProto | None:
    """A node's attribute of this name."""
    return next((each for each in node.attribute if each.name == name), None)


def inferred_attribute(name: str, value: Any) -> AttributeProto:
    """An attribute whose type follows from its value."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    is_list = isinstance(value, list | tuple | range)
    for required, single, listed in _KINDS:
        if all(isinstance(item, required) for item in (value if is_list else [value])):
            return attribute_proto(name, listed if is_list else single, value)
    raise TypeError(f"`{name}` must be an integer, a float, a string or a list of one of them, not {value!r}")


def _getter(kind: int) -> Callable[..., Any]:
    title = AttributeProto.AttributeType.Name

    def get(self: NodeAttributes, attributeName: str, nodeOutputNames: Outputs) -> Any:
        attribute = self._attribute(attributeName, nodeOutputNames)
        if attribute.type != kind:
            raise CoreError(f"the attribute {attributeName!r} is {title(attribute.type)}, not {title(kind)}")
        if kind == AttributeProto.STRINGS:
            return [each.decode() for each in attribute.strings]
        return (
            attribute.s.decode() if kind == AttributeProto.STRING else helper.get_attribute_value(attribute)
        )

    get.__doc__ = f"The value of a node's attribute, whose type must be {title(kind)}."
    return get


class NodeAttributes(abc.ABC):
    """A part of `Builder`. A node is named by a set of its outputs' ids."""

    _producers: dict[str, NodeProto]

    def addNodeAttribute(self, attributeName: str, attributeValue: Any, nodeOutputNames: Outputs) -> None:
        """Give a node an integer, a float, a string or a list of one of them. Types are worked out again."""
        node = self._node(nodeOutputNames)
        if find_attribute(node, attributeName) is not None:
            raise CoreError(f"the {node.op_type} node already has the attribute {attributeName!r}")
        node.attribute.append(inferred_attribute(attributeName, attributeValue))
        self._infer_again(node)

    def removeNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> None:
        """Take an attribute from a node. Types are worked out again."""
        node = self._node(nodeOutputNames)
        node.attribute.remove(self._attribute(attributeName, node.output))
        self._infer_again(node)

    def nodeHasAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> bool:
        """Whether a node has an attribute."""
        return attributeName in self.getAllNodeAttributeNames(nodeOutputNames)

    def getAllNodeAttributeNames(self, nodeOutputNames: Outputs) -> list[str]:
        """The names of a node's attributes."""
        return [each.name for each in self._node(nodeOutputNames).attribute]

    getInt64NodeAttribute = _getter(AttributeProto.INT)
    getInt64VectorNodeAttribute = _getter(AttributeProto.INTS)
    getFloatNodeAttribute = _getter(AttributeProto.FLOAT)
    getFloatVectorNodeAttribute = _getter(AttributeProto.FLOATS)
    getStringNodeAttribute = _getter(AttributeProto.STRING)
    getStringVectorNodeAttribute = _getter(AttributeProto.STRINGS)

    @abc.abstractmethod
    def _infer_again(self, changed: NodeProto) -> None:
        """Work out the types of a node's outputs, and of all that follows from them."""

    def _producer(self, output: str) -> NodeProto:
        if output not in self._producers:
            raise CoreError(f"no node of the builder makes {output!r}")
        return self._producers[output]

    def _node(self, outputs: Outputs) -> NodeProto:
        names = list(filter(None, ids_of(outputs)))
        nodes = list(map(self._producer, names))
        if not nodes or not set(names) <= set(nodes[0].output):
            raise CoreError(f"{sorted(names)} are not the outputs of one node")
        return nodes[0]

    def _attribute(self, name: str, outputs: Outputs) -> AttributeProto:
        node = self._node(outputs)
        if (found := find_attribute(node, name)) is None:
            raise CoreError(
                f"the {node.op_type} node that makes {node.output[0]!r} has no attribute {name!r}"
            )
        return found
