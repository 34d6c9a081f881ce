"""The attributes with which PopART's builder gives a node its IPU and its pipeline stage."""

from __future__ import annotations

from typing import NamedTuple

from onnx import NodeProto

IPU_ATTRIBUTE, STAGE_ATTRIBUTE = "__ipu_number", "__pipeline_stage"


class NodePlacement(NamedTuple):
    """A node's IPU and pipeline stage. Each is None if the node does not say."""

    ipu: int | None
    stage: int | None


def node_placement(node: NodeProto) -> NodePlacement:
    """What a node's attributes `__ipu_number` and `__pipeline_stage` say."""
    numbers = {attribute.name: attribute.i for attribute in node.attribute}
    return NodePlacement(numbers.get(IPU_ATTRIBUTE), numbers.get(STAGE_ATTRIBUTE))
