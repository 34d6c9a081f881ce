"""Converts the nodes of a model itself, each on its IPU and with its name scopes and line."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from popxl import editing, ops
from popxl.context import gcg, ipu, name_scope
from popxl.errors import UnsupportedOpError
from popxl.extending import SourceLine, open_blocks, recording
from popxl.importers.torch import marker_ops
from popxl.importers.torch.converters.registry import Unsupported, dtype_of
from popxl.importers.torch.front_end import FrontEnd, Place
from popxl.importers.torch.source_lines import line_of
from popxl.importers.torch.tracing.exported import Exported, own_path
from popxl.importers.torch.translation.decompositions import match_kernel_gradients
from popxl.importers.torch.translation.dependencies import Dependencies, forget_overwritten
from popxl.importers.torch.translation.gradients import is_graph_tensor
from popxl.importers.torch.translation.translator import MISSING, SharedState, Translator, Values, is_static
from popxl.tensor import Tensor


class _SourceTranslator(Translator):
    """Gives each of the model's own nodes its line and name scopes, also in a branch, a loop or backward code."""

    def __init__(
        self, shared: SharedState, front_end: FrontEnd, seed: Tensor | None = None, outer: Sequence[str] = ()
    ) -> None:
        super().__init__(shared, seed)
        self._front_end = front_end
        self._scopes = self._outer = list(outer)  # those of the op that calls this graph, which reports add

    def nested(self, seed: Tensor | None = None) -> Translator:
        """A translator for another graph of the same import, such as a branch or a gradient."""
        return _NestedTranslator(self.shared, self._front_end, seed, self._scopes)

    def convert(self, node: Any, values: Values) -> Any:
        """The value of one node, given those of its operands."""
        if self._inlining:
            return super().convert(node, values)
        self._scopes = list(self._front_end.scopes(node, ["", *module_paths(node)][-1]))
        with editing.at_line(*line_of(node)), contextlib.ExitStack() as blocks:
            is_inside = self._scopes[: len(self._outer)] == self._outer
            for name in self._scopes[len(self._outer) if is_inside else 0 :]:
                blocks.enter_context(name_scope(name))
            return super().convert(node, values)


class _NestedTranslator(_SourceTranslator):
    """Lets a branch or a loop span IPUs."""

    def convert(self, node: Any, values: Values) -> Any:
        """The value of one node, given those of its operands."""
        if self._inlining:
            return super().convert(node, values)
        with ipu(self._front_end.inner_ipu(node, open_blocks().ipu)), editing.unchecked_placement():
            return super().convert(node, values)


class ModelTranslator(_SourceTranslator):
    """Carries on past the nodes that it cannot convert, so that one error can list them all.

    Attributes:
        place: That of the last node.
        callers: For each op, the submodules that were being called, outermost first.
        problems: By op and reason, and then by line, the submodules that could not be converted.
    """

    _names_ops = False

    def __init__(self, exported: Exported, front_end: FrontEnd) -> None:
        _postpone_hooks_of_weights(exported.graph)
        match_kernel_gradients(exported.graph)
        forget_overwritten(exported.graph)
        super().__init__(SharedState(Dependencies(exported.graph, exported.gradients)), front_end)
        self.place = Place(front_end.first_ipu)
        self.callers: dict[Any, list[str]] = {}
        self.problems: dict[tuple[str, str], dict[SourceLine, list[str]]] = {}

    def replica_seed(self) -> Tensor:
        """The seed that random ops derive theirs from."""
        return self.shared.seeds.for_replica()

    def convert(self, node: Any, values: Values) -> Any:
        """The value of one node, given those of its operands."""
        if self._inlining:
            return super().convert(node, values)
        paths = module_paths(node)
        read = self.shared.dependencies.operands(node)
        operands = [t for t in read if any(map(is_graph_tensor, pytree.tree_leaves(values[t])))]
        previous, self.place = self.place, self._front_end.place(node, operands, paths)
        if self.place != previous:
            self._constants.clear()  # a mask is cheaper to broadcast again than to copy
        name = getattr(node.target, "__name__", "op").partition(".")[0]
        with _placed(self.place) as added, editing.as_one_op(name):
            try:
                value = super().convert(node, values)
            except Unsupported as reason:
                key = "torch.cond" if node.target is marker_ops.cond else str(node.target), str(reason)
                self.problems.setdefault(key, {}).setdefault(line_of(node), []).append(["", *paths][-1])
                return _placeholder(node.meta.get("val"))
        self.callers.update(dict.fromkeys(added, paths))
        self._front_end.converted(node, operands, self.place, value, added)
        return value

    def raise_if_unsupported(self, title: str) -> None:
        """Raise the error for all that could not be converted."""
        lines = []
        for (name, reason), paths_by_line in self.problems.items():
            lines.append(f"\n  {name}" + (f": {reason}" if reason else ""))
            for source, paths in paths_by_line.items():
                others = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
                lines.append(f"\n    at {source}" + (f", in {paths[0]}{others}" if paths[0] else ""))
        if lines:
            error = UnsupportedOpError(f"{title} uses ops that cannot be converted:{''.join(lines)}")
            vars(error)["source"] = next(source for sources in self.problems.values() for source in sources)
            raise error


def _postpone_hooks_of_weights(graph: Any) -> None:
    """Move each to the weight's first use, so that the hook does not decide the weight's IPU."""
    positions = {node: index for index, node in enumerate(graph.nodes)}
    for node in graph.find_nodes(op="call_function", target=marker_ops.with_backward):
        if len(node.args[0]) == 1 and node.args[0][0].op == "placeholder" and len(node.users) == 1:
            (item,) = node.users
            if first := min(item.users, key=positions.__getitem__, default=None):
                for moved in (node, item):
                    first.prepend(moved)
                    moved.meta["nn_module_stack"] = first.meta.get("nn_module_stack")
                    moved.meta["custom"] = first.meta.get("custom")


@contextlib.contextmanager
def _placed(place: Place) -> Iterator[list[Any]]:
    """A block whose ops go to a place. It yields the list of them."""
    staged = recording(gcg()) if place.stage is None else editing.tagging(editing.STAGE_TAG, place.stage)
    with ipu(place.ipu), staged as added:
        yield added


def module_paths(node: Any) -> list[str]:
    """The submodules that were being called, outermost first."""
    return [own_path(path) for path, _ in (node.meta.get("nn_module_stack") or {}).values()]


def _placeholder(example: Any) -> Any:
    """A stand-in for the result of a failed node, so that its users can still be checked."""
    with contextlib.suppress(Unsupported):
        if isinstance(example, torch.Tensor) and is_static(example):
            return ops.init(tuple(example.shape), dtype_of(example.dtype))
    return MISSING
