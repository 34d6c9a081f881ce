"""The optimiser of one compiled program, and its state under PopTorch's names."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

import popxl
from poptorch._logging import logger
from poptorch.errors import Error
from poptorch.lowering.hyperparameters import KINDS, PARAM_NAMES, Hyperparameters
from poptorch.optim.base import LOSS_SCALING, DeviceState
from popxl.tensor import Variable
from popxl_addons.optimizers import clip_global_norm
from popxl_addons.optimizers import loss_scaling as scaling

_ABSENT = {"momentum": 0.0, "velocity_scaling": 1.0}  # what a group means by leaving these out
_SCALER_NAMES = {
    scaling.FACTOR: "lossScaleUpdateFactor",
    scaling.UPDATES: "lossScaleUpdateCount",
    scaling.SKIPPED: "lossScaleSkippedUpdates",
}


def listed(names: list[str]) -> str:
    """The first twenty, for a message."""
    return ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")


def _param_name(setting: str, weight: str) -> str:
    return f"{PARAM_NAMES[setting]}___specific___{weight}"


class DeviceOptimizer:
    """Makes the addons' optimiser for these weights, with one variable for each number of each group.

    Attributes:
        rule: That optimiser.
        values: What the variables hold.
    """

    def __init__(
        self, weights: dict[str, Variable], group_of: Mapping[str, int], values: Hyperparameters
    ) -> None:
        self.values, self._group_of = values, group_of
        members: dict[int, list[str]] = {}
        for name, index in group_of.items():
            members.setdefault(index, []).append(name)
        self._compiled = {index: values.groups[index] for index in members}
        self._numbers = {
            index: {
                key: _scalar(value, f"{index}.{key}") for key, value in group.items() if key in PARAM_NAMES
            }
            for index, group in self._compiled.items()
        }
        limit = values.extras["max_grad_norm"]
        self._limit = None if limit == math.inf else _scalar(limit, "max_grad_norm")
        self.rule = KINDS[values.kind].rule(
            weights,
            lr=0.0,
            overrides={tuple(names): values.groups[i] | self._numbers[i] for i, names in members.items()},
            hooks=[] if self._limit is None else [clip_global_norm(self._limit)],
            tunable=["loss_scaling"],
            loss_scaling=values.extras["loss_scaling"],
            independent_groups=True,
        )

    def can_take(self, values: Hyperparameters) -> bool:
        """Whether values for the same groups differ only in numbers that have variables."""
        if self._limit is None and values.extras["max_grad_norm"] != math.inf:
            return False
        return values.extras["accum_type"] == self.values.extras["accum_type"] and all(
            key in self._numbers[index] or compiled.get(key, _ABSENT.get(key)) == value
            for index, compiled in self._compiled.items()
            for key, value in values.groups[index].items()
        )

    def send(self, session: popxl.Session, values: Hyperparameters) -> None:
        """Write the numbers that have changed."""
        old, data = self.values, dict[Variable, Any]()
        if values.extras["loss_scaling"] != old.extras["loss_scaling"]:  # first, since it may be refused
            self.rule.set(session, loss_scaling=values.extras["loss_scaling"])
        if self._limit is not None and values.extras["max_grad_norm"] != old.extras["max_grad_norm"]:
            data[self._limit] = np.float32(values.extras["max_grad_norm"])
        is_rescaled = False
        for index, variables in self._numbers.items():
            before, after = old.groups[index], values.groups[index]
            for key, variable in variables.items():
                if (value := after.get(key, _ABSENT.get(key))) != before.get(key, _ABSENT.get(key)):
                    data[variable] = np.float32(value)
                    is_rescaled |= key == "velocity_scaling"
        state = self.read(session) if is_rescaled else None
        if data:
            session.write_variables_data(data)
        self.values = values
        if state is not None:
            self.write(session, state)

    def read(self, session: popxl.Session) -> DeviceState:
        """A copy of the state, and the numbers that it goes with."""
        variables = self._state()
        data = session.get_tensors_data(variables.values())
        state = {}
        for name, variable in variables.items():
            array = data[variable]
            state[name] = torch.from_numpy(np.array(array, np.int64 if array.dtype.kind == "u" else None))
        numbers = {LOSS_SCALING: self.values.extras["loss_scaling"]}
        for weight, index in self._group_of.items():
            group = self.values.groups[index]
            numbers |= {_param_name(key, weight): group[key] for key in group if key in PARAM_NAMES}
        return DeviceState(state, {name: torch.tensor(n, dtype=torch.float32) for name, n in numbers.items()})

    def write(self, session: popxl.Session, state: DeviceState) -> None:
        """Upload the entries of a state, all or none."""
        variables, data = self._state(), {}
        if unknown := [name for name in state.ipu_state if name not in variables]:
            logger.warning(f"the optimiser has no state named {listed(unknown)}, so that is not loaded")
        for name, variable in variables.items():
            if (value := state.ipu_state.get(name)) is None:
                continue
            shape = tuple(variable.shape_on_host)
            if tuple(value.shape) != shape and not value.numel() == math.prod(shape) == 1:
                raise Error(
                    f"the optimiser's {name} has the shape {shape}, but the loaded one has {tuple(value.shape)}"
                )
            if name.startswith("Accl___"):
                value = self._rescaled(name.removeprefix("Accl___"), value, state)
            wide = value.float() if value.dtype == torch.bfloat16 else value
            data[variable] = wide.numpy().astype(variable.dtype.as_numpy()).reshape(shape)
        session.write_variables_data(data)

    def _rescaled(self, weight: str, velocity: torch.Tensor, state: DeviceState) -> torch.Tensor:
        """A velocity is held times its scaling, which need not be the one that it was read with."""
        now = float(np.float32(self.values.groups[self._group_of[weight]].get("velocity_scaling", 1.0)))
        unsaid = 1.0 if _param_name("lr", weight) in state.ipu_param else now
        then = float(state.ipu_param.get(_param_name("velocity_scaling", weight), unsaid))
        return velocity if then == now else velocity.double() * (now / then)

    def _state(self) -> dict[str, Any]:
        prefixes, found = KINDS[self.values.kind].prefixes, {}
        for key, variable in self.rule.state.to_dict().items():
            weight, _, slot = key.removeprefix("params.").rpartition(".")
            if key in _SCALER_NAMES:
                found[_SCALER_NAMES[key]] = variable
            elif key.startswith("params."):
                found[prefixes[slot] + weight] = variable
        return found


def _scalar(value: float, name: str) -> Variable:
    return popxl.variable(value, popxl.float32, f"optimizer.{name}")
