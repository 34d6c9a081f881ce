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
from popxl.importers.torch import markers
from popxl.importers.torch.converters.table import Declined, dtype_of
from popxl.importers.torch.decomposing import close_bounds
from popxl.importers.torch.dependencies import Dependencies
from popxl.importers.torch.draws import Draws
from popxl.importers.torch.origins import line_of, own_path
from popxl.importers.torch.placing import Placer
from popxl.importers.torch.translating import MISSING, Import, Translator, Values, is_static


class ModelTranslator(Translator):
    """It carries on past the nodes that it cannot convert, so that one error can list them all."""

    _names_ops = False

    def __init__(self, graph: Any, gradients: Mapping[int, Any], placer: Placer) -> None:
        _postpone_hooks_of_weights(graph)
        # Export has decomposed this one already.
        close_bounds(node for node in graph.nodes if "multi_margin_loss" in str(node.meta.get("torch_fn")))
        draws = Draws(placer)
        super().__init__(Import(Dependencies(graph, gradients), draws), placer, draws.replica_seed)
        self._problems: dict[tuple[str, str], dict[SourceLine, list[str]]] = {}

    def convert(self, node: Any, values: Values) -> Any:
        """The value of one node, given those of its operands."""
        if self._opened:
            return super().convert(node, values)
        paths = [own_path(path) for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
        path, source = paths[-1] if paths else "", line_of(node)
        self.placer.enter(paths)
        with ipu(self.placer.ipu), editing.at_line(*source), _scopes(path):
            try:
                return super().convert(node, values)
            except Declined as declined:
                key = "torch.cond" if node.target is markers.cond else str(node.target), str(declined)
                self._problems.setdefault(key, {}).setdefault(source, []).append(path)
                return _stand_in(node.meta.get("val"))

    def check(self, title: str) -> None:
        """Raise the error for all that could not be converted."""
        lines = []
        for (name, reason), places in self._problems.items():
            lines.append(f"\n  {name}" + (f": {reason}" if reason else ""))
            for source, paths in places.items():
                others = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
                lines.append(f"\n    at {source}" + (f", in {paths[0]}{others}" if paths[0] else ""))
        if lines:
            raise UnsupportedOpError(f"{title} uses ops that cannot be converted:{''.join(lines)}")


def _postpone_hooks_of_weights(graph: Any) -> None:
    """A weight lives where it is first used, and its hook is no use."""
    positions = {node: index for index, node in enumerate(graph.nodes)}
    for node in graph.find_nodes(op="call_function", target=markers.with_backward):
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


def _stand_in(example: Any) -> Any:
    """Something to convert the users of a failed node with."""
    with contextlib.suppress(Declined):
        if isinstance(example, torch.Tensor) and is_static(example):
            return ops.init(tuple(example.shape), dtype_of(example.dtype))
    return MISSING
