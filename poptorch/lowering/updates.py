"""Keeps an executor's program in step with its torch optimiser."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

import popxl
from poptorch import optim
from poptorch._logging import logger
from poptorch.enums import MeanReductionStrategy, ReductionType
from poptorch.errors import Error
from poptorch.lowering.device_optimizer import DeviceOptimizer, listed
from poptorch.lowering.hyperparameters import DTYPES, KINDS, PARAM_NAMES, Hyperparameters, kind_of
from poptorch.optim.base import DeviceState, Link, link_of
from poptorch.optim.optimizers import IGNORED_VELOCITY_SCALING
from popxl.tensor import Variable
from popxl_addons import optimizers

if TYPE_CHECKING:
    from poptorch.options import Options

_WATCHED = (*PARAM_NAMES, "betas", "nesterov", "maximize", "centered")  # in each group
_SCHEDULERS_KEYS = {"step", "initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}
_SCALING_FIELDS = {
    "binEdgeLocation": "bin_edge",
    "thresholdUpperCountProportion": "threshold",
    "updatePeriod": "update_period",
}
_STRATEGY = "meanAccumulationAndReplicationReductionStrategy"


class Updates:
    """The optimiser of a training executor, from wrapping on. It outlasts each compiled program.

    Attributes:
        optimizer: The current torch optimiser.
        values: Its values when it was last set, which are those that the device uses.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer | None, module: torch.nn.Module, options: Options
    ) -> None:
        self.optimizer = optim.SGD(module.parameters(), lr=0.01) if optimizer is None else optimizer
        self.values = Hyperparameters.of(self.optimizer)
        self._module, self._options = module, options
        self._device: DeviceOptimizer | None = None  # of the latest compilation
        self._session: popxl.Session | None = None
        self._has_attached = False
        self._held: DeviceState | None = None  # newer than the device's
        self._is_due = False  # whether the next call has more to do than run
        self._is_outdated = False  # whether the values need another program
        self._needs_setting = False  # whether groups were loaded
        self._members: list[list[int]] = []  # the ids of each group's parameters
        self._compiled_members: list[list[int]] = []
        self._seen: list[Any] | None = None  # the values when last set, until a change is reported
        self._said: set[str] = set()
        self._reference = weakref.ref(self)
        self._choose_strategy(self.values)
        self._adopt(self.optimizer)
        self.set_optimizer(self.optimizer)

    def plan_fields(self, ir: popxl.Ir) -> dict[str, Any]:
        """The arguments of a `StepPlan` that concern the update, for the model that was traced into `ir`."""
        if isinstance(self.optimizer, optim.Optimizer) and self._owned() is None:
            self._adopt(self.optimizer)  # another executor has had it since
        if self._needs_setting:
            self.set_optimizer(self.optimizer)
        training, accum_type = self._options.Training, self.values.extras["accum_type"]
        if training.accumulation_and_replication_reduction_type == ReductionType.Sum:
            reduction = "sum"
        elif accum_type == torch.float16 or getattr(training, _STRATEGY) == MeanReductionStrategy.Running:
            reduction = "running_mean"
        else:
            reduction = "mean"
        return {
            "optimizer": self._build,
            "accumulator_dtype": DTYPES[accum_type],
            "loss_scaling": self._automatic_scaling(ir),
            "reduction": reduction,
        }

    def connect(self, session: popxl.Session) -> None:
        """Take the session that was compiled from `plan_fields`."""
        self._session, self._is_outdated, self._is_due = session, False, True
        self._has_attached |= session.is_attached

    def release(self) -> None:
        """Bring the state back, before the program is dropped."""
        self._keep(self.state())
        self._session = self._device = None

    def before_run(self) -> bool:
        """Upload what was loaded. Returns whether the program must first be compiled again."""
        if self._is_due:
            if self._needs_setting:
                self.set_optimizer(self.optimizer)
            if self._is_outdated:
                return True
            if self._held is not None and self._device is not None and self._session is not None:
                self._device.write(self._session, self._held)
            self._keep(None)
            self._is_due, self._has_attached = False, True
        if self._seen is not None and self._seen != self._glance():
            self._seen = None
            self._warn_once(
                "the optimiser's values have changed, but the device keeps the old ones until setOptimizer is called"
            )
        return False

    def set_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Take the values of this optimiser, or of another. One that is refused changes nothing."""
        values = Hyperparameters.of(optimizer)
        members = [list(map(id, group["params"])) for group in optimizer.param_groups]
        if self._session is not None and values.kind != self.values.kind:
            raise Error(
                f"the model is compiled for {self.values.kind}, so it cannot take {values.kind}. Call destroy() first"
            )
        self._choose_strategy(values)
        if self._session is not None and self._device is not None:
            self._is_outdated = members != self._compiled_members or not self._device.can_take(values)
            if not self._is_outdated:
                self._device.send(self._session, values)
            self._is_due |= self._is_outdated
        if optimizer is not self.optimizer:
            if old := self._owned():  # were it to keep a copy of the state, its return would rewind that
                old.device = old.held = None
            if values.kind != self.values.kind:
                self._held = None
            self._adopt(optimizer)
        self.values, self._members, self._needs_setting = values, members, False
        self._seen = self._glance()
        self._warn_of_ignored_values()

    def state(self) -> DeviceState | None:
        """The state that the next call starts from."""
        if self._session is None or self._device is None or not self._has_attached:
            return self._held
        return self._device.read(self._session).under(self._held)

    def load(self, state: DeviceState | None) -> None:
        """Have the next call use the optimiser's groups, and these entries of the state."""
        self._hold(state)
        self._needs_setting = True

    def saved(self) -> dict[str, Any]:
        """What a pickle of the optimiser lacks: the values that were last set, and a plain one's state."""
        if self._needs_setting:
            self.set_optimizer(self.optimizer)
        state = None if self._owned() else self.state()
        settings = [
            {key: value for key, value in each.items() if not key.endswith("type")}
            for each in (self.values.extras, *self.values.groups)
        ]
        return {"state": state and tuple(state), "settings": settings}

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Take what `saved` gave, before compiling."""
        if saved["state"] is not None:
            self._keep(DeviceState(*saved["state"]))
        current = (self.values.extras, *self.values.groups)
        if len(saved["settings"]) == len(current):
            dtypes = ({key: value for key, value in each.items() if key.endswith("type")} for each in current)
            extras, *groups = map(operator.or_, dtypes, saved["settings"])
            self.values = self.values._replace(groups=groups, extras=extras)

    def _hold(self, state: DeviceState | None) -> None:
        self._keep(self._held.under(state) if self._held else state)
        self._is_due = True

    def _keep(self, state: DeviceState | None) -> None:
        self._held = state
        if link := self._owned():
            link.held = state  # the optimiser may outlive the executor

    def _automatic_scaling(self, ir: popxl.Ir) -> optimizers.AutomaticLossScaling | None:
        keys, prefix = self._options._popart.options, "automaticLossScalingSettings."
        if not keys.get(f"{prefix}enabled"):
            return None
        if not any(t.dtype is popxl.float16 for graph in ir.graphs for op in graph.ops for t in op.outputs):
            self._warn_once(
                "automatic loss scaling has no effect, since the model computes nothing in float16"
            )
            return None
        given = {field: keys[prefix + key] for key, field in _SCALING_FIELDS.items() if prefix + key in keys}
        return optimizers.AutomaticLossScaling(**given)

    def _build(self, weights: dict[str, Variable]) -> optimizers.Optimizer:
        ids = {name: id(p) for name, p in self._module.named_parameters(remove_duplicate=False)}
        index_of = {member: index for index, members in enumerate(self._members) for member in members}
        group_of = {name: index_of.get(ids.get(name, 0), len(self._members)) for name in weights}
        if missing := [name for name, index in group_of.items() if index == len(self._members)]:
            self._warn_once(
                f"the optimiser lacks {listed(missing)}. As on IPUs, they are trained all the same, with "
                "its defaults. To freeze a parameter, set its requires_grad to False"
            )
        self._device, self._compiled_members = DeviceOptimizer(weights, group_of, self.values), self._members
        return self._device.rule

    def _adopt(self, optimizer: Any) -> None:
        self.optimizer, name = optimizer, type(optimizer).__name__
        optimizer._opt_called = True  # or a scheduler would warn that `step` was skipped
        self._known = set(vars(optimizer)), {key for group in optimizer.param_groups for key in group}
        kind = kind_of(optimizer)
        if type(optimizer) not in KINDS[kind].classes:
            self._warn_once(
                f"{name} acts as its base class {kind}, since the device never runs Python's step"
            )
        if optimizer.state:
            self._warn_once("the optimiser has state from eager steps, which the device does not start from")
        if link := link_of(optimizer):
            brought, link.device = link.state(), self._reference
            self._hold(brought)
        elif _warn_of_missing_state not in optimizer._optimizer_state_dict_pre_hooks.values():
            optimizer.register_state_dict_pre_hook(_warn_of_missing_state)

    def _owned(self) -> Link | None:
        """The optimiser's link, if its state dict is this executor's."""
        link = link_of(self.optimizer)
        return link if link and link.device is self._reference else None

    def _choose_strategy(self, values: Hyperparameters) -> None:
        training = self._options.Training
        if (
            values.extras["accum_type"] == torch.float16
            and not values.extras["use_combined_accum"]
            and training.accumulation_and_replication_reduction_type == ReductionType.Mean
            and getattr(training, _STRATEGY) != MeanReductionStrategy.Running
        ):
            if self._session is not None:
                raise ValueError(
                    "a float16 accum_type needs the Running strategy for the mean, but the model is already compiled "
                    "with another. Choose MeanReductionStrategy.Running in the options"
                )
            training._freeze(False)
            training.setMeanAccumulationAndReplicationReductionStrategy(MeanReductionStrategy.Running)
            training._freeze()

    def _glance(self) -> list[Any]:
        """Enough of the optimiser to notice a change, at little cost."""
        optimizer = self.optimizer
        scale = vars(optimizer).get("loss_scaling") if isinstance(optimizer, optim.Optimizer) else None
        seen = [tuple(map(group.get, _WATCHED)) for group in optimizer.param_groups]
        return [scale, seen]

    def _warn_of_ignored_values(self) -> None:
        optimizer, values = self.optimizer, self.values
        if values.kind == "AdamW" and not values.extras["bias_correction"]:
            self._warn_once(
                "AdamW corrects the bias of its moments despite bias_correction=False, as it does on IPUs"
            )
        if values.kind == "SGD" and not values.extras["use_combined_accum"]:
            usual = optimizer.defaults.get("velocity_scaling", 1.0)  # the constructor has spoken of that
            if any(group.get("velocity_scaling", usual) != usual for group in optimizer.param_groups):
                self._warn_once(IGNORED_VELOCITY_SCALING)
        for group in optimizer.param_groups:
            for key in sorted(group.keys() & values.extras.keys()):
                if group[key] not in (None, values.extras[key]):
                    self._warn_once(f"a group's own {key} is ignored: the optimiser's holds for all groups")
        if self._options._relax_optimizer_checks:
            return
        is_scheduled = hasattr(optimizer.step, "_wrapped_by_lr_sched")
        places = [("optimizer", vars(optimizer).keys() - self._known[0])]
        places += [
            (f"group {i}", group.keys() - self._known[1]) for i, group in enumerate(optimizer.param_groups)
        ]
        for index, (place, keys) in enumerate(places):
            self._known[min(index, 1)].update(keys)
            if new := [
                k for k in keys if not (str(k).startswith("_") or (is_scheduled and k in _SCHEDULERS_KEYS))
            ]:
                self._warn_once(
                    f"ignoring the unexpected {place} attribute {', '.join(sorted(map(str, new)))}, which appeared "
                    "after wrapping. options.relaxOptimizerAttributesChecks() silences this"
                )

    def _warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.warning(message)


def _warn_of_missing_state(optimizer: torch.optim.Optimizer) -> None:
    logger.warning(
        f"this state dict lacks the state on the device, which torch.optim.{type(optimizer).__name__} never sees. To "
        "save and resume it, use the class of poptorch.optim"
    )
