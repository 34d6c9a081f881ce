"""Adds up a batch's gradients, reduces them over the replicas, and has the optimiser update the weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import popxl
from popxl import RemoteBuffer, ReplicaGrouping, Tensor, editing, ops
from popxl.extending import recording
from popxl.ops import collectives
from popxl.ops.utils import cast_if_needed
from popxl.tensor import Variable
from popxl_addons._shared import accumulator_dtype_for, place_of
from popxl_addons.optimizers import Optimizer, Parameter, reduce_over_replicas
from popxl_addons.trainer.plan import StepPlan
from popxl_addons.trainer.storage import Storage


class Update:
    """What happens to the gradients, wherever the weights, the optimiser's state and the accumulators are.

    Attributes:
        optimizer: What the plan made.
        state: The storage of its state, by the weight's name and the slot.
        totals: The accumulators, by the weight's name.
    """

    def __init__(
        self, plan: StepPlan, trained: Mapping[str, Variable], weights: Mapping[str, Storage], undo: ExitStack
    ) -> None:
        assert plan.optimizer is not None
        self._plan, self._trained, self._weights = plan, trained, weights
        self.optimizer = plan.optimizer(dict(trained))
        if not isinstance(self.optimizer, Optimizer):
            raise TypeError(f"the plan's optimizer must return an addons Optimizer, not {self.optimizer!r}")
        self.optimizer.set_precision(master_weights=plan.master_weights, loss_scaling=plan.loss_scaling)
        self.totals: dict[str, Storage] = {}
        self.state: dict[str, dict[str, Storage]] = {name: {} for name in trained}
        for key, t in self.optimizer.state.to_dict().items():
            name, _, slot = key.removeprefix("params.").rpartition(".")
            if key.startswith("params.") and name in trained:
                location = plan.locations.overrides.get((name, slot), plan.locations.optimizer_state)
                if isinstance(t, Variable) and t.shape:
                    self.state[name][slot] = Storage.of(t, location, undo)
                else:  # counters and settings stay
                    self.state[name][slot] = Storage(t)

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
        grads, stand_ins = dict(gradients), {}
        for name, weight in self._weights.items():
            is_placed = weight.is_at_hand and self._trained[name].consumers
            with popxl.ipu(place_of(weight.held)[0] if is_placed else ipus[name]):
                stand_ins[name] = weight.read(
                    self._shards(name)
                )  # for the hooks. It is dropped if none reads it
        for name in self.totals:
            with popxl.ipu(ipus[name]):
                grads[name] = self._total(name)
        reduced = {name for name, total in self.totals.items() if total.shards}
        reduced.update(name for name, v in self._trained.items() if v.replica_grouping.group_size == 1)
        hooks = [reduce_over_replicas("add", lambda name, _: name not in reduced), self._average]
        self.optimizer.step(grads, parameters=stand_ins, hooks=hooks, around=self._fetched, **arguments)
        for name, total in self.totals.items():
            if isinstance(total.held, RemoteBuffer) and grads[name].consumers:
                self._load_late(name, grads[name])

    def _total(self, name: str) -> Tensor:
        total = self.totals[name]
        return total.read(self._shards(name) if total.shards else None)

    def _load_late(self, name: str, early: Tensor) -> None:
        """Load an accumulator just before its first use instead, or all would be on the chip at once."""
        first = editing.in_order(early.consumers)[0]
        with editing.inserting(before=first), editing.beside(early), recording(first.graph) as added:
            editing.replace_uses(early, self._total(name))
        editing.add_constraint(first.constraints, added)

    def _shards(self, name: str) -> ReplicaGrouping | None:
        """If any of a weight's tensors is sharded, each replica updates only its shard of all of them."""
        involved = (*self.state[name].values(), self._weights[name], self.totals.get(name))
        return next((storage.shards for storage in involved if storage and storage.shards), None)

    def _average(self, parameters: Sequence[Parameter]) -> None:
        plan = self._plan
        terms = plan.accumulation if plan.reduction == "mean" else 1
        for parameter in parameters if plan.reduction != "sum" else ():
            group = parameter.layout.replica_grouping
            parameter.scale_grad(
                1 / (terms * (group.num_replicas if plan.mean_over == "all" else group.group_size))
            )

    @contextmanager
    def _fetched(self, parameter: Parameter, state: dict[str, Tensor]) -> Iterator[None]:
        """Have only one weight and its state on the compute tiles at a time."""
        name, shards = parameter.name, self._shards(parameter.name)
        with ExitStack() as edits:
            parameter.weight = edits.enter_context(self._weights[name].editing(shards))
            for slot in (slot for slot, t in state.items() if t.shape):
                state[slot] = edits.enter_context(self.state[name][slot].editing(shards))
            yield


def _shard_of_sum(t: Tensor, group: ReplicaGrouping, shards: ReplicaGrouping) -> Tensor:
    if shards == group:
        return collectives.replicated_reduce_scatter(t, "add", group, True)
    return collectives.replica_sharded_slice(collectives.replicated_all_reduce(t, "add", group), shards)
