"""Turns the annotations of nodes into places, and checks that a pipeline can have them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from poptorch.errors import Error
from poptorch.tracing.state import Annotations, Placement
from popxl import Graph, editing
from popxl.importers.torch.source_lines import line_of, note_of


class _Flow(NamedTuple):
    source: Any
    reader: Any


class Placer:
    """Follows the nodes as they are converted."""

    def __init__(self) -> None:
        self._last = Placement(0, 0)
        self._placements: dict[Any, Placement] = {}  # of the nodes that are not constants
        self._flows: list[_Flow] = []

    def placement(self, node: Any, operands: Sequence[Any]) -> Placement:
        """Where a node goes. One that is in no block, or that PyTorch made to renew a view, follows its operands."""
        annotations: Annotations | None = note_of(node)
        if annotations and annotations.placement and not node.meta.get("is_functional_regenerated"):
            self._last = annotations.placement
            return self._last
        return max((self._placements[t] for t in operands if t in self._placements), default=self._last)

    def inner_ipu(self, node: Any, outer: int, is_pipelined: bool) -> int:
        """The IPU of a node in a loop or a branch that starts on `outer`."""
        placement = getattr(note_of(node), "placement", None)
        if placement is None or placement.ipu == outer:
            return outer
        if is_pipelined:
            raise Error(
                f"this op is on IPU {placement.ipu}, in a for_loop or cond that starts on IPU {outer}, but a pipeline "
                "cannot split one into stages. Use ShardedExecution",
                line_of(node),
            )
        return int(placement.ipu)

    def record(self, node: Any, operands: Sequence[Any], placement: Placement, has_ops: bool) -> None:
        """Note a node that has been converted, and is not a constant."""
        annotations = note_of(node)
        if annotations and annotations.placement is None and has_ops:
            raise Error(
                "this op is in no block, since the last `with Block(...)` or BlockFunction has ended. "
                "Move it into that block, or open another",
                line_of(node),
            )
        self._placements[node] = placement
        if annotations:
            self._flows += [_Flow(source, node) for source in operands]

    def check_pipeline(self, parameters: Mapping[Any, str]) -> None:
        """Raise if data flows to an earlier stage, or if several IPUs read one of these placeholders."""
        if len({placement.ipu for placement in self._placements.values()}) < 2:
            return
        first_readers: dict[Any, Any] = {}
        for source, reader in self._flows:
            here = self._placements[reader]
            if source in parameters:
                first = first_readers.setdefault(source, reader)
                if (ipu := self._placements[first].ipu) != here.ipu:
                    raise Error(
                        f"{parameters[source]} is used here on IPU {here.ipu}, and at {line_of(first)} on IPU {ipu}, "
                        f"but the stages of a pipeline that share a weight must be on one IPU. {_ADVICE}",
                        line_of(reader),
                    )
            elif (there := self._placements.get(source, here)).stage > here.stage:
                raise Error(
                    f"this op is in stage {here.stage}, but reads what stage {there.stage} computes at "
                    f"{line_of(source)}, and data cannot flow backward in a pipeline. {_ADVICE}",
                    line_of(reader),
                )


_ADVICE = "To return to an earlier IPU, use PipelinedExecution(AutoStage.AutoIncrement), or list the stages"


def scopes_of(annotations: Annotations | None, module_path: str) -> list[str]:
    """The parts of a module's path, with each `NameScope` after the module that opened it."""
    parts = module_path.split(".") if module_path else []
    scopes = list(parts)
    for scope in reversed(annotations.scopes if annotations else ()):
        opener = scope.module_path.split(".") if scope.module_path else []
        scopes.insert(len(opener) if parts[: len(opener)] == opener else 0, scope.name)
    return scopes


def place_remaining(graph: Graph) -> None:
    """Put the importer's own copies, of constants and of what is overwritten, with their source or the next op."""
    following = next((op for op in reversed(graph.ops) if op.stage is not None), None)
    for op in reversed(graph.ops):
        if op.stage is not None:
            following = op
            continue
        producers = (t.producer for t in op.inputs if t.producer and t.producer.stage is not None)
        beside = next(producers, following)
        op.tags[editing.STAGE_TAG] = beside.stage if beside else 0
        if op.ipu != (ipu := beside.ipu if beside else 0):
            editing.set_ipu([op], ipu)
