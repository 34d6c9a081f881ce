"""Gives each forward op its stage, by the model's marks or by cost, and its node's hints for the backward pass."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from onnx import NodeProto

import popxl
from popart.building.attributes import find_attribute
from popart.building.marks import LOCATION_ATTRIBUTE, PHASE_ATTRIBUTE, RECOMPUTE_ATTRIBUTE
from popart.lowering.settings import Settings, trainer_location
from popart.option_groups import TensorLocation
from popxl import Op, editing
from popxl.errors import CoreError, OutOfMemoryError
from popxl.extending import VirtualGraphMode
from popxl.importers.onnx import node_name, node_placement


def _title(node: NodeProto) -> str:
    return f"the {node.op_type} node {node_name(node)!r}"


class Placement:
    """Checks the marks on a model's nodes, and tags the nodes' ops with their stages."""

    def __init__(self, nodes: Iterable[NodeProto], settings: Settings) -> None:
        self._settings, self._is_pipelined = settings, settings.options.enablePipelining
        for name, location in settings.options.tensorLocationSettingsOverride.items():
            if not isinstance(location, TensorLocation):
                raise TypeError(f"the location of {name!r} must be a popart.TensorLocation, not {location!r}")
        mode = settings.options.virtualGraphMode
        self._is_manual = mode in (VirtualGraphMode.Manual, VirtualGraphMode.ExecutionPhases)
        marked = [n for n in nodes if n.op_type != "Constant" and self._ipu(n) is not None]
        self._has_stages = self._is_pipelined and any(node_placement(n).stage is not None for n in marked)
        self._ipus: dict[int, int] = {}  # by the user's number for the stage
        for node in marked if self._is_manual else ():
            self._add_stage(node)
        if self._is_pipelined and self._ipus and max(self._ipus) - min(self._ipus) >= len(self._ipus):
            remark = (
                "" if self._has_stages else ". Without pipelineStage, a node's stage is its virtual graph"
            )
            raise CoreError(
                f"pipeline stages must be numbered without gaps, but are {sorted(self._ipus)}{remark}"
            )

    def _ipu(self, node: NodeProto) -> int | None:
        ipu, options = node_placement(node).ipu, self._settings.options
        if ipu is not None or options.virtualGraphMode is not VirtualGraphMode.ExecutionPhases:
            return ipu
        phase, stages = find_attribute(node, PHASE_ATTRIBUTE), options.executionPhaseSettings.stages
        return int(phase.i % max(1, min(stages, self._settings.ipus_per_replica or stages))) if phase else 0

    def _stage(self, node: NodeProto) -> int | None:
        return node_placement(node).stage if self._has_stages else self._ipu(node)

    def _location(self, node: NodeProto) -> TensorLocation | None:
        """Where a node's outputs wait for the backward pass. An override in the options beats the node's mark."""
        overrides = self._settings.options.tensorLocationSettingsOverride
        if named := [overrides[name] for name in node.output if name in overrides]:
            return named[0]
        if (mark := find_attribute(node, LOCATION_ATTRIBUTE)) is None:
            return None
        try:
            return TensorLocation.deserialize(mark.ints)
        except ValueError:
            raise CoreError(
                f"{_title(node)} has the location {list(mark.ints)}, which means nothing"
            ) from None

    def _add_stage(self, node: NodeProto) -> None:
        ipu, stage = self._ipu(node), self._stage(node)
        assert ipu is not None
        available = self._settings.ipus_per_replica
        if ipu < 0 or (available is not None and ipu >= available):
            raise CoreError(
                f"{_title(node)} is on virtual graph {ipu}, but the number of IPUs for each replica is {available}"
            )
        if stage is not None and self._ipus.setdefault(stage, ipu) != ipu:
            raise CoreError(
                f"pipeline stage {stage} must be on one IPU, but {_title(node)} is on IPU {ipu}, and others on "
                f"IPU {self._ipus[stage]}"
            )

    def tag_ops(self, node: NodeProto, node_ops: list[Op]) -> None:
        """Tag the ops that a node became. A node that was folded has none, and needs no marks."""
        recompute, location = find_attribute(node, RECOMPUTE_ATTRIBUTE), self._location(node)
        for op in node_ops:
            if recompute is not None:
                op.tags["recompute" if recompute.i else "checkpoint"] = True
            if location is not None:
                op.tags["location"] = trainer_location(location, self._settings.all_replicas)
        if not self._is_manual or not node_ops:
            return
        if self._ipu(node) is None:
            raise CoreError(
                f"{_title(node)} has no virtual graph, which every node needs when virtualGraphMode is Manual. "
                "Add it inside `with builder.virtualGraph(n):`"
            )
        if (stage := self._stage(node)) is None:
            raise CoreError(f"{_title(node)} has no pipeline stage, though other nodes have")
        for op in node_ops:
            op.tags[editing.STAGE_TAG] = stage

    def check_flow(self, graph: popxl.Graph) -> None:
        """Refuse marks under which values cannot flow down a pipeline."""
        if not (self._is_manual and self._is_pipelined):
            return
        for op in graph.ops:
            for source in (t.producer for t in op.inputs):
                if source and (source.stage or 0) > (op.stage or 0):
                    raise CoreError(
                        f"{op.tags['onnx_node']!r} is in pipeline stage {op.stage}, but needs "
                        f"{source.tags['onnx_node']!r} from the later stage {source.stage}"
                    )

    def shard(self, graph: popxl.Graph) -> None:
        """In the mode Auto, choose each op's IPU. Then it is the op's stage too."""
        if self._settings.options.virtualGraphMode is VirtualGraphMode.Auto:
            _shard(graph, self._settings)
        for op in () if self._is_manual else graph.ops:
            op.tags[editing.STAGE_TAG] = self._ipus[op.ipu] = op.ipu
        if self._is_pipelined:
            self._check_pipeline(list(self._ipus.values()) or [0])

    def stage_ipus(self, graph: popxl.Graph) -> list[int]:
        """The IPU of each stage that has ops."""
        used = {op.stage for op in graph.ops}
        return [ipu for stage, ipu in sorted(self._ipus.items()) if stage in used] or [0]

    def _check_pipeline(self, ipus: list[int]) -> None:
        settings = self._settings
        if len(set(ipus)) < 2:
            raise CoreError(f"pipelining needs the model on at least 2 IPUs, but it is all on IPU {ipus[0]}")
        count = 2 * len(ipus) - 1 if settings.training else len(ipus)
        is_accumulating = settings.options.enableGradientAccumulation
        depth = settings.accumulation if is_accumulating else settings.batches
        if depth < count:
            option = "accumulationFactor" if is_accumulating else "batchesPerStep"
            remark = ", counting the backward ones" if settings.training else ""
            raise CoreError(
                f"the pipeline has {count} stages{remark}, so its depth, {option}, must be at least {count}, "
                f"not {depth}"
            )


def _shard(graph: popxl.Graph, settings: Settings) -> None:
    """Spread a graph over a replica's IPUs, leaving out the copies between them."""
    count, chip = settings.ipus_per_replica or 1, popxl.Chip.named(settings.device.chip or "gc200")
    shares = settings.options.virtualGraphSplitRatios or None
    if (
        shares
        and settings.ipus_per_replica is not None
        and (len(shares) != count or not all(0 < s <= 1 for s in shares))
    ):
        raise CoreError(
            f"virtualGraphSplitRatios must have a share above 0 and at most 1 for each of {count} IPUs, but is {shares}"
        )
    if count == 1:
        return
    try:
        popxl.transforms.auto_shard(graph, count, chip, shares=shares)
    except OutOfMemoryError:  # that is for prepareDevice to report
        popxl.transforms.auto_shard(
            graph, count, chip.replace(tile_bytes=sys.maxsize // 2**20), shares=shares
        )
    popxl.transforms.remove_ipu_copies(graph)
    for op in graph.ops:
        if op.called_graphs:
            editing.set_ipu(op, op.ipu)  # a long loop's body may have been spread
