"""Converts the nodes that read a `Padded` tensor, or get at run time an input that decides a shape.

A function here adapts an operator's ordinary rule, and returns None if the node is beyond it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from popxl import Tensor
from popxl.importers.onnx.calling import apply_rule
from popxl.importers.onnx.narrowing import in_64_bits
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.padded import Padded
from popxl.importers.onnx.problems import UnsupportedNode, any_unknown
from popxl.importers.onnx.registry import Rule, constant_positions
from popxl.importers.onnx.values import Value


@dataclasses.dataclass
class Call:
    """A node with its rule and its attributes. `origin` is the fault if a length that it introduces is kept."""

    rule: Rule
    node: Node
    attributes: Mapping[str, Any]
    origin: UnsupportedNode

    def __getitem__(self, name: str) -> Value:
        """An input or an attribute by its name in the rule, or else its default."""
        if name in self.attributes:
            return self.attributes[name]
        if name in self.rule.attributes:
            return self.rule.attributes[name].default
        position = [slot.name for slot in self.rule.slots].index(name)
        return self.node.inputs[position] if position < len(self.node.inputs) else None

    def run(self, *inputs: Value, fill: Any = 1, **attributes: Any) -> list[Tensor]:
        """The rule's results for other leading inputs. Padding is `fill`: 1 keeps quotients and slopes finite."""
        given = [*inputs, *self.node.inputs[len(inputs) :]]
        plain = [
            x if not isinstance(x, Padded) else x.data if fill is None else x.filled(fill) for x in given
        ]
        node = dataclasses.replace(self.node, inputs=plain)
        results = apply_rule(self.rule, node, {**self.attributes, **attributes})
        self.node.result_type = node.result_type
        return [node.tensor(y) for y in results]


Adapter = Callable[..., Any]

ADAPTERS: dict[str, Adapter] = {}

_DECIDE_LENGTHS = ("Compress", "ConstantOfShape", "Expand", "NonZero", "Range", "Slice")


def adapts(names: str) -> Callable[[Adapter], Adapter]:
    """Register a function of a `Call` and the node's inputs, for some of ONNX's own operators."""

    def register(function: Adapter) -> Adapter:
        ADAPTERS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def may_adapt(node: Node, domain: str) -> bool:
    """Whether it is too early to refuse a node for an input that is not known at import."""
    kind = node.proto.op_type
    if domain or kind not in ADAPTERS:
        return False
    if kind in ("Range", "Slice") and node.scope.is_repeated:  # unrolled, its bounds may be constants
        return False
    return kind in _DECIDE_LENGTHS or not any_unknown(node.inputs)


def adapted(call: Call, types: Sequence[Any]) -> tuple[Value, ...] | None:
    """A node's results, or None if it needs fixed shapes. `types` are those that its inputs stand for."""
    node, kind = call.node, call.origin.op_type
    if call.origin.domain or kind not in ADAPTERS or any(isinstance(x, list) for x in node.inputs):
        return None
    sizes = constant_positions("", kind)
    node.inputs = [x if i in sizes else in_64_bits(x, types[i]) for i, x in enumerate(node.inputs)]
    results = ADAPTERS[kind](call, *node.inputs)
    return results if results is None or isinstance(results, tuple) else (results,)
