"""Where gradients can flow, judged from a graph's structure alone."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from popxl import dtypes
from popxl._base.traversal import reachable
from popxl._ir import Tensor


def is_continuous(t: Tensor) -> bool:
    """Whether a tensor holds floats or complex numbers, so that leaving out its gradient would lose something."""
    return not t.dtype.is_int and t.dtype is not dtypes.bool


def reached_from(results: Iterable[Tensor], carried: Mapping[Tensor, Tensor] | None = None) -> set[Tensor]:
    """What the gradients of `results` may reach. In a loop body, `carried` gives the output that feeds an input."""
    feeding, visited = carried or {}, set()

    def operands(t: Tensor) -> Iterable[Tensor]:
        op, is_exact = t.producer, not is_continuous(t)
        if op is None:
            return [feeding[t]] if t in feeding else []
        if not op.differentiable or (op, is_exact) in visited:
            return []
        visited.add((op, is_exact))
        return [u for u in op.inputs if is_continuous(u) or (is_exact and u.dtype.is_int)]

    return set(reachable(results, operands))


def varying_with(sources: Iterable[Tensor], carried: Mapping[Tensor, Tensor]) -> set[Tensor]:
    """The tensors of a loop body whose gradients may reach `sources`, in this iteration or an earlier one."""
    fed: dict[Tensor, list[Tensor]] = {}
    for inner, output in carried.items():
        fed.setdefault(output, []).append(inner)
    visited = set()

    def results(t: Tensor) -> Iterable[Tensor]:
        users = [op for op in t.consumers if op.differentiable and op not in visited]
        visited.update(users)
        return [*fed.get(t, ()), *(u for op in users for u in op.outputs if u.dtype is not dtypes.bool)]

    return set(reachable(sources, results))
