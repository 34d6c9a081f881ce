"""Which nodes of a traced graph a value needs. Branches, loops and backward code are inline in that graph."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from popxl.extending import reachable
from popxl.importers.torch import marker_ops
from popxl.importers.torch.aten_ops import aten


def forget_overwritten(graph: Any) -> None:
    """Stop a whole copy from reading what it overwrites, which a branch or a loop's body may have made."""
    if not graph.find_nodes(op="call_function", target=marker_ops.branch_on):
        return
    inside: set[Any] = set()  # the nodes of the loops that have ended
    for node in graph.nodes:
        if node.target is marker_ops.loop:
            earlier = node
            while (earlier := earlier.prev) is not node.args[0]:
                inside.add(earlier)
        elif node.target is aten.copy.default and _type_of(node) == _type_of(node.args[1]):
            node.target, node.args, node.kwargs = aten.clone.default, node.args[1:2], {}
        elif node.target is marker_ops.pass_gradient and node.args[1] in inside:  # a detached alias
            node.target, node.args = aten.detach.default, node.args[:1]


def _type_of(node: Any) -> Any:
    t = getattr(node, "meta", {}).get("val")
    return getattr(t, "shape", None), getattr(t, "dtype", None)


class Dependencies:
    """A `cond`, a `loop` or a `with_backward` owns a region: what its branches, body or backward code compute.

    A region computes for itself every node that it needs and that comes after its start. It captures the others.

    Args:
        graph: A graph with no writes.
        gradients: By the key of each `with_backward`, a node or None for each source, or why there are none.
    """

    def __init__(self, graph: Any, gradients: Mapping[int, Sequence[Any] | str] | None = None) -> None:
        self.gradients = gradients or {}
        self._positions: dict[Any, tuple[int, int]] = {}
        for index, node in enumerate(graph.nodes):
            is_item = node.target is operator.getitem  # an item is in the same region as its op
            self._positions[node] = (self._positions[node.args[0]][0] if is_item else index, index)
        self._regions: dict[Any, tuple[list[Any], list[Any]]] = {}

    def operands(self, node: Any) -> Sequence[Any]:
        """The nodes whose values converting a node takes."""
        if node.target is marker_ops.cond:
            return [node.args[0], *self.region(node)[1]]
        if node.target is marker_ops.loop:
            return [*(carry.args[1] for carry in self.carries(node)), *self.region(node)[1]]
        if node.target is marker_ops.function_call:
            return list(node.args[0])
        if node.target is marker_ops.with_backward:
            return [*node.all_input_nodes, *self.region(node)[1]]
        is_given = node.target in (marker_ops.incoming_gradients, marker_ops.carry)
        return [] if is_given else list(node.all_input_nodes)

    @staticmethod
    def carries(loop: Any) -> list[Any]:
        """The `carry` nodes of a loop. One that the body does not read may be missing."""
        return [user for user in loop.args[0].users if user.target is marker_ops.carry]

    def needed(self, wanted: Iterable[Any], is_known: Callable[[Any], bool]) -> list[Any]:
        """In order, the unknown nodes that the wanted ones depend on. That leaves out assertions."""

        def unknown(nodes: Iterable[Any]) -> list[Any]:
            return [node for node in nodes if node is not None and not is_known(node)]

        reached = reachable(unknown(wanted), lambda node: unknown(self.operands(node)))
        return sorted(reached, key=lambda node: self._positions[node][1])

    def region(self, owner: Any) -> tuple[list[Any], list[Any]]:
        """The nodes that a region computes, and those that it captures."""
        if owner not in self._regions:
            if owner.target is marker_ops.cond:
                start, results = owner.args[0], [*owner.args[1], *owner.args[2]]
            elif owner.target is marker_ops.loop:
                start, results = owner.args[:2]
            else:
                gradients = self.gradients[owner.args[2]]
                start, results = owner, [] if isinstance(gradients, str) else list(gradients)

            def is_before(node: Any) -> bool:  # true of the start, but not of its getitem nodes
                return self._positions[node] <= self._positions[start]

            inside = self.needed(results, is_before)
            read = [*filter(None, results), *(operand for node in inside for operand in self.operands(node))]
            captured = [node for node in read if is_before(node) and node is not owner]
            self._regions[owner] = inside, list(dict.fromkeys(captured))
        return self._regions[owner]
