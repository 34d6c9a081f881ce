"""Gives nodes their IPUs and pipeline stages, from the attributes that PopART's builder writes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from onnx import NodeProto

from popxl import Tensor
from popxl.importers.onnx.analysis import nested_nodes
from popxl.importers.onnx.padded import Padded
from popxl.importers.onnx.values import Value, items_of

IPU_ATTRIBUTE, STAGE_ATTRIBUTE = "__ipu_number", "__pipeline_stage"


class NodePlacement(NamedTuple):
    """An IPU and a pipeline stage. Either may be left open."""

    ipu: int | None = None
    stage: int | None = None


def node_placement(node: NodeProto) -> NodePlacement:
    """What a node's attributes `__ipu_number` and `__pipeline_stage` say."""
    numbers = {attribute.name: attribute.i for attribute in node.attribute}
    return NodePlacement(numbers.get(IPU_ATTRIBUTE), numbers.get(STAGE_ATTRIBUTE))


def value_placement(value: Value) -> NodePlacement:
    """Where a tensor is made. An input of the graph lives where it is first used."""
    value = value.data if isinstance(value, Padded) else value
    op = value.producer or next(iter(value.consumers), None) if isinstance(value, Tensor) else None
    return NodePlacement() if op is None else NodePlacement(op.ipu, op.stage)


class Placer:
    """Completes the marks of a model's nodes. If no node names a stage, a stage is an IPU's number, as in PopART."""

    def __init__(self, nodes: Iterable[NodeProto]) -> None:
        marks = set(map(node_placement, nested_nodes(nodes)))
        self._has_stages = any(mark.stage is not None for mark in marks)
        staged = [mark for mark in map(self._staged, marks) if mark.stage is not None]
        self._first = min(staged, key=lambda mark: (mark.stage, mark.ipu is None), default=None)

    def _staged(self, mark: NodePlacement) -> NodePlacement:
        return mark if self._has_stages else mark._replace(stage=mark.ipu)

    def place(self, node: NodeProto, followed: Iterable[Value] | None) -> NodePlacement:
        """A node's own marks, and for the rest the latest stage among some values, or else the first stage."""
        own = self._staged(node_placement(node))
        if followed is None or self._first is None:
            return own
        read = (value_placement(item) for value in followed for item in items_of(value))
        staged = [each for each in read if each.stage is not None]
        latest = max(staged, key=lambda each: each.stage or 0, default=self._first)
        return NodePlacement(*(b if a is None else a for a, b in zip(own, latest, strict=True)))
