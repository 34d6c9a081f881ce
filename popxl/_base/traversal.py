"""Walks over any graph, without recursion."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)


def reachable(start: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """The nodes, their neighbours, and so on: breadth first, and each once."""
    reached = list(dict.fromkeys(start))
    seen = set(reached)
    for node in reached:
        for other in neighbours(node):
            if other not in seen:
                seen.add(other)
                reached.append(other)
    return reached


def post_order(
    root: Node,
    children: Callable[[Node], Iterable[Node]],
    on_cycle: Callable[[Node, Node], object] = lambda parent, child: None,
) -> list[Node]:
    """`root` and all below it, each after its children. `on_cycle` hears of an edge that leads back."""
    finished: dict[Node, None] = {}
    path = {root: iter(children(root))}
    while path:
        node = next(reversed(path))
        child = next(path[node], None)
        if child is None:
            del path[node]
            finished[node] = None
        elif child in path:
            on_cycle(node, child)
        elif child not in finished:
            path[child] = iter(children(child))
    return list(finished)
