"""Adds up a batch's gradients, reduces them over the replicas, and has the optimiser update the weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import popxl
from popxl import ReplicaGrouping, Tensor, ops
from popxl.ops import collectives
from popxl.ops.utils import cast_if_needed
from popxl.tensor import Variable
from popxl_addons._shared import accumulator_dtype_for, place_of
from popxl_addons.optimizers import Location, Optimizer, Parameter, reduce_over_replicas
from popxl_addons.optimizers.storage import Storage
from popxl_addons.trainer.plan import StepPlan


class Update:
    """What happens to the gradients, wherever the weights, the optimiser's state and the accumulators are.

    Attributes:
        optimizer: What the plan made.
        state: The storage of its state, by the weight's name and the slot.
        totals: The accumulators, by the weight's name.
    """

    def __init__(
        self, plan: StepPlan, trained: Mapping[str, Variable], weights: Mapping[str, Storage]
    ) -> None:
        assert plan.optimizer is not None
        self._plan, self._trained, self._weights = plan, trained, weights
        self.optimizer = plan.optimizer(dict(trained))
        if not isinstance(self.optimizer, Optimizer):
            raise TypeError(f"the plan's optimizer must return an addons Optimizer, not {self.optimizer!r}")
        self.optimizer.set_precision(master_weights=plan.master_weights, loss_scaling=plan.loss_scaling)
        self.totals: dict[str, Storage] = {}
        locations = plan.locations
        self.optimizer.set_offload(
            None if locations.optimizer_state == Location() else locations.optimizer_state,
            {key: location for key, location in locations.overrides.items() if isinstance(key, tuple)},
        )
        self.state: dict[str, dict[str, Storage]] = {name: {} for name in trained}
        for key, storage in self.optimizer.storages().items():
            name, _, slot = key.removeprefix("params.").rpartition(".")
            if key.startswith("params.") and name in trained:
                self.state[name][slot] = storage

    def clear(self, name: str, is_watched: bool) -> None:
        """Make a weight's accumulator on the current IPU. One that `is_watched` holds only this replica's gradients."""
        plan, weight = self._plan, self._trained[name]
        dtype = accumulator_dtype_for(weight, plan.accumulator_dtype)
        location = plan.locations.overrides.get((name, "accumulator"), plan.locations.accumulators)
        if (
            is_watched or dtype is not dtype.compute_dtype
        ):  # the sum over replicas could overflow a narrow one
            location = dataclasses.replace(location, sharded=False)
        self.totals[name] = Storage.zeros(weight, dtype, location, f"Accum___{weight.name}")

    def accumulate(self, name: str, gradient: Tensor) -> None:
        """Add one micro-batch's gradient. A sharded accumulator takes its part of the sum over the replicas."""
        total, weight = self.totals[name], self._trained[name]
        if total.shards is not None:
            gradient = cast_if_needed(gradient, gradient.dtype.compute_dtype)
            gradient = _shard_of_sum(gradient, weight.replica_grouping, total.shards)
        factor = 1 / self._plan.accumulation if self._plan.reduction == "running_mean" else 1
        with total.editing(total.shards) as t:
            ops.var_updates.accumulate_(t, gradient, factor)

    def sum_so_far(self, name: str) -> Tensor:
        """The sum of the gradients that a watched accumulator has taken in."""
        total = self.totals[name].read()
        return total * self._plan.accumulation if self._plan.reduction == "running_mean" else total

    def apply(self, gradients: Mapping[str, Tensor], ipus: Mapping[str, int], **arguments: Any) -> None:
        """Add the optimiser's step, for these gradients or else the accumulators'. `ipus` has each weight's IPU."""
        homes = {
            name: place_of(weight.held)[0]
            if weight.is_at_hand and self._trained[name].consumers
            else ipus[name]
            for name, weight in self._weights.items()
        }
        grads: dict[str, Tensor | Storage] = dict(gradients)
        for name, total in self.totals.items():
            with popxl.ipu(ipus[name]):
                grads[name] = total if homes[name] == ipus[name] else total.read()
        reduced = {name for name, total in self.totals.items() if total.shards}
        reduced.update(name for name, v in self._trained.items() if v.replica_grouping.group_size == 1)
        hooks = [reduce_over_replicas("add", lambda name, _: name not in reduced), self._average]
        self.optimizer.step(grads, parameters=self._weights, hooks=hooks, ipus=homes, **arguments)

    def _average(self, parameters: Sequence[Parameter]) -> None:
        plan = self._plan
        terms = plan.accumulation if plan.reduction == "mean" else 1
        for parameter in parameters if plan.reduction != "sum" else ():
            group = parameter.layout.replica_grouping
            parameter.scale_grad(
                1 / (terms * (group.num_replicas if plan.mean_over == "all" else group.group_size))
            )


def _shard_of_sum(t: Tensor, group: ReplicaGrouping, shards: ReplicaGrouping) -> Tensor:
    if shards == group:
        return collectives.replicated_reduce_scatter(t, "add", group, True)
    return collectives.replica_sharded_slice(collectives.replicated_all_reduce(t, "add", group), shards)
