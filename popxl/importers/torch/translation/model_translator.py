"""Converts the nodes of a model itself, each on its IPU and with its name scopes and line."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from popxl import editing, ops
from popxl.context import ipu, name_scope
from popxl.errors import UnsupportedOpError
from popxl.extending import SourceLine
from popxl.importers.torch import marker_ops
from popxl.importers.torch.converters.registry import Unsupported, dtype_of
from popxl.importers.torch.source_lines import line_of
from popxl.importers.torch.tracing.exported import Exported, own_path
from popxl.importers.torch.translation.decompositions import match_kernel_gradients
from popxl.importers.torch.translation.dependencies import Dependencies
from popxl.importers.torch.translation.translator import MISSING, SharedState, Translator, Values, is_static
from popxl.tensor import Tensor


class ModelTranslator(Translator):
    """Carries on past the nodes that it cannot convert, so that one error can list them all.

    Attributes:
        ipu: The IPU of the last node. The next stays there unless it is in a submodule of `ipu_by_path`.
        problems: By op and reason, and then by line, the submodules that could not be converted.
    """

    _names_ops = False

    def __init__(self, exported: Exported, ipu_by_path: Mapping[str, int], first_ipu: int) -> None:
        _postpone_hooks_of_weights(exported.graph)
        match_kernel_gradients(exported.graph)
        super().__init__(SharedState(Dependencies(exported.graph, exported.gradients)))
        self._ipu_by_path, self.ipu = ipu_by_path, first_ipu
        self.problems: dict[tuple[str, str], dict[SourceLine, list[str]]] = {}

    def replica_seed(self) -> Tensor:
        """The seed that random ops derive theirs from."""
        return self.shared.seeds.for_replica()

    def convert(self, node: Any, values: Values) -> Any:
        """The value of one node, given those of its operands."""
        if self._inlining:
            return super().convert(node, values)
        paths = [own_path(path) for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
        path, source = paths[-1] if paths else "", line_of(node)
        self._choose_ipu(paths)
        name = getattr(node.target, "__name__", "op").partition(".")[0]
        with ipu(self.ipu), editing.at_line(*source), _scopes(path), editing.as_one_op(name):
            try:
                return super().convert(node, values)
            except Unsupported as reason:
                key = "torch.cond" if node.target is marker_ops.cond else str(node.target), str(reason)
                self.problems.setdefault(key, {}).setdefault(source, []).append(path)
                return _placeholder(node.meta.get("val"))

    def _choose_ipu(self, paths: list[str]) -> None:
        """Move to the IPU of the innermost assigned module, given those being called, outermost first."""
        previous = self.ipu
        for path in paths:
            parts = path.split(".") if path else []
            for length in range(len(parts) + 1):  # a ModuleList is never called, but may be assigned
                self.ipu = self._ipu_by_path.get(".".join(parts[:length]), self.ipu)
        if self.ipu != previous:
            self._constants.clear()  # a mask is cheaper to broadcast again than to copy

    def raise_if_unsupported(self, title: str) -> None:
        """Raise the error for all that could not be converted."""
        lines = []
        for (name, reason), paths_by_line in self.problems.items():
            lines.append(f"\n  {name}" + (f": {reason}" if reason else ""))
            for source, paths in paths_by_line.items():
                others = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
                lines.append(f"\n    at {source}" + (f", in {paths[0]}{others}" if paths[0] else ""))
        if lines:
            raise UnsupportedOpError(f"{title} uses ops that cannot be converted:{''.join(lines)}")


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


@contextlib.contextmanager
def _scopes(path: str) -> Iterator[None]:
    with contextlib.ExitStack() as scopes:
        for name in filter(None, path.split(".")):
            scopes.enter_context(name_scope(name))
        yield


def _placeholder(example: Any) -> Any:
    """A stand-in for the result of a failed node, so that its users can still be checked."""
    with contextlib.suppress(Unsupported):
        if isinstance(example, torch.Tensor) and is_static(example):
            return ops.init(tuple(example.shape), dtype_of(example.dtype))
    return MISSING
