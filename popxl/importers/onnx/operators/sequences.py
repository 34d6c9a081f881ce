"""Sequences and optionals. They exist only at import: as a list of values, and as a value or None."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from popxl.importers.axes import reshaped
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.operators.shapes import concat, parts_of
from popxl.importers.onnx.registry import operator
from popxl.importers.onnx.values import Operand, Value, ints
from popxl.ops.checks import check_axis
from popxl.utils import Array


def _position(sequence: Value, position: Array, extra: int = 0) -> int:
    (index,) = ints(position)
    if not -len(sequence) <= index < len(sequence) + extra:
        raise ValueError(f"the position {index} is out of range for a sequence of {len(sequence)}")
    return index + len(sequence) if index < 0 else index


def _items(sequence: Value) -> list[Operand]:
    if not isinstance(sequence, list):
        raise TypeError("it needs a sequence, but was given a tensor")
    return sequence


@operator("SequenceEmpty")
def _sequence_empty(node: Node, *, dtype: int = 1) -> Value:
    return []


@operator("SequenceConstruct")
def _sequence_construct(node: Node, *items: Operand) -> Value:
    return list(items)


@operator("SequenceLength")
def _sequence_length(node: Node, sequence: Value) -> Array:
    return np.array(len(_items(sequence)), np.int64)


@operator("SequenceAt")
def _sequence_at(node: Node, sequence: Value, position: Array) -> Operand:
    return _items(sequence)[_position(sequence, position)]


@operator("SequenceInsert")
def _sequence_insert(node: Node, sequence: Value, item: Operand, position: Array | None = None) -> Value:
    index = len(_items(sequence)) if position is None else _position(_items(sequence), position, extra=1)
    return [*sequence[:index], item, *sequence[index:]]


@operator("SequenceErase")
def _sequence_erase(node: Node, sequence: Value, position: Array | None = None) -> Value:
    index = _position(_items(sequence), np.array(-1) if position is None else position)
    return sequence[:index] + sequence[index + 1 :]


@operator("SplitToSequence")
def _split_to_sequence(
    node: Node, x: Operand, split: Array | None = None, *, axis: int = 0, keepdims: int = 1
) -> Value:
    axis = check_axis(axis, len(x.shape))
    if split is not None and split.ndim:
        return parts_of(x, ints(split), axis)
    length, step = x.shape[axis], 1 if split is None else split.item()
    parts = parts_of(x, [min(step, length - start) for start in range(0, length, step)], axis)
    if split is None and not keepdims:
        return [reshaped(part, x.shape[:axis] + x.shape[axis + 1 :]) for part in parts]
    return parts


def stacked(node: Node, items: Sequence[Operand], axis: int) -> Operand:
    """Values of one shape, side by side along a new axis."""
    axis = check_axis(axis, len(items[0].shape) + 1)
    return concat(node, *(x.reshape((*x.shape[:axis], 1, *x.shape[axis:])) for x in items), axis=axis)


@operator("ConcatFromSequence")
def _concat_from_sequence(node: Node, sequence: Value, *, axis: int, new_axis: int = 0) -> Operand:
    if not _items(sequence):
        raise ValueError("the sequence is empty")
    return stacked(node, sequence, axis) if new_axis else concat(node, *sequence, axis=axis)


@operator("Optional")
def _optional(node: Node, x: Value = None, *, type: Any = None) -> Value:
    return x


@operator("OptionalHasElement")
def _optional_has_element(node: Node, x: Value = None) -> Array:
    return np.array(x is not None)


@operator("OptionalGetElement")
def _optional_get_element(node: Node, x: Value) -> Value:
    if x is None:
        raise ValueError("the optional is empty")
    return x
