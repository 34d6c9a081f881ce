"""Hands a node's inputs to its rule in the forms that the rule asks for, or folds them if all are constants."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from popxl.importers.onnx.node import Conversion, Node
from popxl.importers.onnx.registry import Rule
from popxl.importers.onnx.values import FOLD_LIMIT, Value, evaluate, is_narrow_float, rounded_like, unrounded


def apply_rule(rule: Rule, node: Node, attributes: Mapping[str, Any]) -> tuple[Value, ...]:
    """The node's results."""
    if not (rule.in_float32 and is_narrow_float(node.inputs[0])):
        return _applied(rule, node, attributes)
    first, node.inputs = node.inputs[0], [unrounded(value) for value in node.inputs]
    return tuple(rounded_like(result, first) for result in _applied(rule, node, attributes))


def _applied(rule: Rule, node: Node, attributes: Mapping[str, Any]) -> tuple[Value, ...]:
    options = dict(attributes)
    inputs: list[Value] = [*node.inputs, *[None] * (len(rule.slots) - len(node.inputs))]
    for position, slot in enumerate(rule.slots):
        if slot.name in options:
            inputs[position] = np.asarray(options.pop(slot.name))
    if rule.rest is None:
        del inputs[len(rule.slots) :]
    kinds = [slot.kind for slot in map(rule.slot, range(len(inputs))) if slot]
    for kind, value in zip(kinds, inputs, strict=True):
        if isinstance(value, list) and kind != "Value":
            raise TypeError("it needs a tensor, but was given a sequence")

    def convert(node: Node) -> tuple[Value, ...]:
        given = zip(kinds, inputs, strict=True)
        arguments = [node.tensor(x) if kind == "Tensor" and x is not None else x for kind, x in given]
        results = rule.convert(node, *arguments, **rule.keywords(options))
        return results if isinstance(results, tuple) else (results,)

    with np.errstate(all="ignore"):
        if "Tensor" not in kinds or not _are_small_constants(inputs):
            return convert(node)
        if rule.fold is not None:
            if math.prod(np.broadcast_shapes(*(x.shape for x in inputs))) > FOLD_LIMIT:
                return convert(node)
            return (np.asarray(rule.fold(*inputs, **options)),)
        folding = Conversion(downcast=False, keep_bfloat16=node.conversion.keep_bfloat16)
        exact = dataclasses.replace(node, conversion=folding)
        unwanted = np.zeros((), np.bool_)  # a rule may give None for an output that the node skips
        folded = evaluate(lambda: [exact.tensor(unwanted if x is None else x) for x in convert(exact)])
        node.result_type = exact.result_type
        return convert(node) if folded is None else tuple(folded)


def _are_small_constants(inputs: Sequence[Value]) -> bool:
    return all(x is None or (isinstance(x, np.ndarray) and x.size <= FOLD_LIMIT) for x in inputs)
