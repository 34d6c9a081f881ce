"""Gives each forward op its stage, by the model's marks or by cost."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from onnx import NodeProto

import popxl
from popart.lowering.micro_batch import MicroBatch
from popart.lowering.settings import Settings
from popart.model_files import IPU_ATTRIBUTE, STAGE_ATTRIBUTE
from popxl import Op, editing
from popxl.errors import CoreError, OutOfMemoryError
from popxl.extending import VirtualGraphMode

_STAGE_TAG = "popart_stage"


def _title(node: NodeProto) -> str:
    return f"the {node.op_type} node {node.name or next(iter(node.output), '')!r}"


def _mark(node: NodeProto, name: str) -> int | None:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), None)


def _stage(op: Op) -> int:
    return int(op.tags.get(_STAGE_TAG, 0))


class Placement:
    """Checks the marks on a model's nodes, follows them to the nodes' ops, and then stages those."""

    def __init__(self, nodes: Iterable[NodeProto], settings: Settings) -> None:
        self._settings, self._is_pipelined = settings, settings.options.enablePipelining
        mode = settings.options.virtualGraphMode
        self._is_manual = mode in (VirtualGraphMode.Manual, VirtualGraphMode.ExecutionPhases)
        marked = [n for n in nodes if n.op_type != "Constant" and _mark(n, IPU_ATTRIBUTE) is not None]
        has_stages = self._is_pipelined and any(_mark(node, STAGE_ATTRIBUTE) is not None for node in marked)
        self._attribute = STAGE_ATTRIBUTE if has_stages else IPU_ATTRIBUTE
        self._ipus: dict[int, int] = {}  # by the user's number for the stage
        for node in marked if self._is_manual else ():
            self._take_in(node)
        self._indices = {number: index for index, number in enumerate(sorted(self._ipus))}
        if self._is_pipelined and self._ipus and max(self._ipus) - min(self._ipus) >= len(self._ipus):
            remark = "" if has_stages else ". Without pipelineStage, a node's stage is its virtual graph"
            raise CoreError(
                f"pipeline stages must be numbered without gaps, but are {sorted(self._ipus)}{remark}"
            )

    def _take_in(self, node: NodeProto) -> None:
        ipu, stage = _mark(node, IPU_ATTRIBUTE), _mark(node, self._attribute)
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

    def note(self, node: NodeProto, node_ops: list[Op]) -> None:
        """Tag the ops that a node became. A node that was folded has none, and needs no marks."""
        if not self._is_manual or not node_ops:
            return
        if _mark(node, IPU_ATTRIBUTE) is None:
            raise CoreError(
                f"{_title(node)} has no virtual graph, which every node needs when virtualGraphMode is Manual. "
                "Add it inside `with builder.virtualGraph(n):`"
            )
        if (stage := _mark(node, self._attribute)) is None:
            raise CoreError(f"{_title(node)} has no pipeline stage, though other nodes have")
        for op in node_ops:
            op.tags[_STAGE_TAG] = self._indices[stage]

    def check_flow(self, batch: MicroBatch) -> None:
        """Refuse marks under which values cannot flow down a pipeline."""
        if not (self._is_manual and self._is_pipelined):
            return
        numbers = sorted(self._ipus)
        for op in batch.graph.ops:
            for source in (t.producer for t in op.inputs):
                if source is not None and _stage(source) > _stage(op):
                    raise CoreError(
                        f"{op.tags['onnx_node']!r} is in pipeline stage {numbers[_stage(op)]}, but needs "
                        f"{source.tags['onnx_node']!r} from the later stage {numbers[_stage(source)]}"
                    )
        for name, t in batch.inputs.items():
            ipus = sorted({self._ipus[numbers[_stage(op)]] for op in t.consumers})
            if len(ipus) > 1:
                raise CoreError(
                    f"in a pipeline, an input is streamed to one IPU, but {name!r} is read on the IPUs {ipus}. "
                    "Pass it through an identity node on the first"
                )

    def apply(self, batch: MicroBatch) -> None:
        """Fill in the batch's stages and their IPUs."""
        if self._settings.options.virtualGraphMode is VirtualGraphMode.Auto:
            _shard(batch.graph, self._settings)
            batch.ipus = sorted({op.ipu for op in batch.graph.ops}) or [0]
            for op in batch.graph.ops:
                batch.assign(op, batch.ipus.index(op.ipu))
        else:
            batch.ipus = [self._ipus[number] for number in self._indices] or [0]
            for op in batch.graph.ops:
                batch.assign(op, _stage(op))
        if self._is_pipelined:
            self._check_pipeline(batch.ipus)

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
    if count == 1:
        return
    try:
        popxl.transforms.auto_shard(graph, count, chip)
    except OutOfMemoryError:  # that is for prepareDevice to report
        popxl.transforms.auto_shard(graph, count, chip.replace(tile_bytes=sys.maxsize // 2**20))
    for op in graph.ops:
        if op.kind == "ipu_copy":
            editing.replace_uses(op.outputs[0], op.inputs[0])
            editing.erase_ops(op)
        elif op.called_graphs:
            editing.set_ipu(op, op.ipu)  # a long loop's body may have been spread
