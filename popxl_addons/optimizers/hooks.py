"""Changes to the gradients before a step. `only` limits a hook to some parameters, as in `overrides`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import popxl
from popxl import ReplicaGrouping, Tensor, ops
from popxl.ops.collectives import CollectiveOps
from popxl.ops.utils import widened_to_float
from popxl_addons.optimizers.parameter import Hook, Parameter, summed_over, total_on
from popxl_addons.optimizers.settings import Number, Selector, checked_number, selected

__all__ = [
    "clip_global_norm",
    "clip_values",
    "global_norm",
    "l1_decay",
    "l2_decay",
    "map_gradients",
    "reduce_over_replicas",
]


def _chosen(parameters: Sequence[Parameter], only: Selector | None) -> list[Parameter]:
    by_name = {p.name: p for p in parameters}
    return [by_name[name] for name in selected(only, {p.name: p.layout.shape for p in parameters})]


def map_gradients(
    function: Callable[[Parameter], Tensor], only: Selector | None = None, elementwise: bool = False
) -> Hook:
    """Replace each gradient with `function(parameter)`, which runs on the parameter's IPU.

    An offloaded optimiser gives an `elementwise` function one flat chunk at a time, and may give it each several times.
    """

    def hook(parameters: Sequence[Parameter]) -> None:
        for parameter in _chosen(parameters, only):
            with popxl.ipu(parameter.ipu):
                if elementwise:
                    parameter.map_elements(function)
                else:
                    parameter.grad = function(parameter)

    return hook


def global_norm(parameters: Sequence[Parameter]) -> Tensor:
    """The L2 norm of all these gradients, across IPUs, shards and groups. It is on the first one's IPU."""
    terms: dict[tuple[ReplicaGrouping, ...], list[tuple[Tensor, int]]] = {}
    # A weight that the groups share must see one norm in all of them, or its copies would drift apart.
    are_alike = len({p.layout.replica_grouping for p in parameters}) == 1
    for p in parameters:
        spread = (p.layout if are_alike else p.layout._replace(independent=False)).spread
        terms.setdefault(spread, []).append((p.local_grad_square(), p.ipu))
    ipu = parameters[0].ipu
    with popxl.ipu(ipu):
        sums = [(summed_over(total_on(ipu, squares), spread), ipu) for spread, squares in terms.items()]
        return ops.sqrt(total_on(ipu, sums))


def clip_global_norm(max_norm: Number, only: Selector | None = None) -> Hook:
    """Scale the gradients together, so that their `global_norm` is at most `max_norm`."""
    max_norm = checked_number("max_norm", max_norm)

    def hook(parameters: Sequence[Parameter]) -> None:
        if chosen := _chosen(parameters, only):
            first = chosen[0]
            with popxl.ipu(first.ipu):
                factor = 1 / ops.clip(first.local(global_norm(chosen)) / first.local(max_norm), 1)
            for parameter in chosen:
                parameter.scale_grad(factor)

    return hook


def clip_values(limit: float, only: Selector | None = None) -> Hook:
    """Clip each element of the gradients to `[-limit, limit]`."""
    checked_number("limit", limit)
    return map_gradients(lambda p: ops.clip(p.grad, -limit, limit), only, True)


def l2_decay(rate: Number, only: Selector | None = None) -> Hook:
    """Add `rate * weight` to the gradients."""
    rate = checked_number("rate", rate)
    return map_gradients(lambda p: ops.scaled_add(p.grad, p.weight, b=p.local(rate)), only, True)


def l1_decay(rate: Number, only: Selector | None = None) -> Hook:
    """Add `rate * sign(weight)` to the gradients."""
    rate = checked_number("rate", rate)
    return map_gradients(
        lambda p: ops.scaled_add(p.grad, ops.sign(widened_to_float(p.weight)), b=p.local(rate)), only, True
    )


def reduce_over_replicas(op: CollectiveOps = "mean", only: Selector | None = None) -> Hook:
    """Take the `"mean"` or the sum (`"add"`) of each gradient over the replicas that hold the same weight.

    If the weight or its state is sharded, each replica gives its whole gradient and keeps its shard of the result.
    """
    if op not in ("add", "mean"):
        raise ValueError(f"op must be 'add' or 'mean', not {op!r}")

    def hook(parameters: Sequence[Parameter]) -> None:
        for parameter in _chosen(parameters, only):
            parameter.reduce_grad(op)

    return hook
