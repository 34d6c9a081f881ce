"""Traces a loop's body or a pair of branches in line, where they may capture and overwrite any tensor."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from popxl.importers.torch import marker_ops
from popxl.importers.torch.aten_ops import aten, storages, written_nodes
from popxl.importers.torch.tracing.stop_gradients import _add_node
from popxl.importers.torch.tracing.trace_editor import TraceEditor

Tensors = list[Any]


def trace_loop(
    editor: TraceEditor, count: int, body: Callable[[Tensors], Tensors], initial: Tensors
) -> Tensors:
    """The last values of `values = body(values)`, which must keep their types. Its writes are carried too."""
    token = marker_ops.branch_on(torch.ones((), dtype=torch.bool))
    start = editor.node_of(token)
    carried = [marker_ops.carry(token, t, number) for number, t in enumerate(initial)]
    before = editor.last()
    following = body(carried)
    written, last = _written_since(start), editor.last()
    # The spare gives even an idle loop a result.
    results = marker_ops.loop(token, [*following, token], count, [])
    end = editor.node_of(results[-1]).args[0]
    end.update_arg(1, [*end.args[1][:-1], *written])
    end.graph.erase_node(editor.node_of(results[-1]))
    end.meta["val"] = [*end.meta["val"][:-1], *map(_new_like, written)]
    first = before.next
    for number, root in enumerate(written, len(initial)):
        with end.graph.inserting_before(first):  # after the other carries, which may start from this tensor
            _overwrite(start, root, _new_value(start, root, marker_ops.carry, start, root, number))
        _overwrite(end, root, _new_value(end, root, operator.getitem, end, number))
    _place_with(first, editor._after(last))
    return list(results[:-1])


def trace_branches(
    editor: TraceEditor,
    condition: Any,
    branches: Sequence[Callable[[], Tensors]],
    unified: Callable[[Tensors, Tensors], tuple[Tensors, Tensors]],
) -> Tensors:
    """The results of the first branch or else the second, once `unified` has given them the same types.

    What a branch overwrites gets its old value back when the branch ends.
    """
    token, results = marker_ops.branch_on(condition), []
    start = editor.node_of(token)
    for branch in branches:
        first = editor.last()
        results.append([t.clone() for t in branch()])
        for root in _written_since(first):
            with start.graph.inserting_before(start):
                old = _new_value(start, root, aten.clone.default, root)
            _overwrite(start, root, old)
    then, otherwise = unified(*results)
    last = editor.last()
    chosen = list(marker_ops.cond(token, then, otherwise)) if then else []
    _place_with(start.next, editor._after(last))
    return chosen


def _place_with(first: Any, nodes: Iterable[Any]) -> None:
    """A loop or a conditional is where its first op is, wherever the later ones have moved."""
    for node in nodes:
        node.meta["custom"] = first.meta.get("custom") or {}


def _written_since(start: Any) -> list[Any]:
    """For each storage that is older than a node and is overwritten after it, the node that made it."""
    nodes = list(start.graph.nodes)
    position = nodes.index(start)
    written = storages(*(target for node in nodes[position + 1 :] for target in written_nodes(node)))
    roots = []
    for node in nodes[:position] if written else ():
        if isinstance(node.meta.get("val"), torch.Tensor) and (own := storages(node) & written):
            roots.append(node)
            written -= own
    return roots


def _new_like(node: Any) -> Any:
    with disable_proxy_modes_tracing(), torch._C.DisableTorchFunction():
        return torch.empty_like(node.meta["val"])


def _new_value(origin: Any, like: Any, op: Any, *args: Any) -> Any:
    node = _add_node(origin, like, op, *args)
    node.meta["val"] = _new_like(like)
    return node


def _overwrite(origin: Any, target: Any, value: Any) -> None:
    _add_node(origin, target, aten.copy_.default, target, value)
