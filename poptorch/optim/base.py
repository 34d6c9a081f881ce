"""What the five optimisers share: their extra attributes, and a state dict that holds the device's state."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch

from poptorch.errors import require

LOSS_SCALING = "lossScaling_FLOAT"  # its key in `ipu_param`

# The default of each argument that torch lacks and that holds for all groups.
EXTRAS: Mapping[str, Any] = {
    "loss_scaling": 1.0,
    "max_grad_norm": math.inf,
    "bias_correction": True,
    "use_combined_accum": False,
    "use_tf_variant": False,
    "accum_type": torch.float32,
    "velocity_accum_type": torch.float32,
    "first_order_momentum_accum_type": torch.float32,
    "second_order_momentum_accum_type": torch.float32,
}


def check_accum_types(attributes: Mapping[str, Any]) -> None:
    """Gradients and state are held in float32 or float16."""
    for name, value in attributes.items():
        if name.endswith("accum_type") and value not in (torch.float32, torch.float16):
            require(False, f"{name} must be torch.float32 or torch.float16, not {value!r}")


class DeviceState(NamedTuple):
    """The two entries that a state dict has besides torch's, each a dict of tensors by name."""

    ipu_state: dict[str, torch.Tensor]
    ipu_param: dict[str, torch.Tensor]

    def under(self, newer: DeviceState | None) -> DeviceState:
        """This state, with the entries that a newer one has replaced."""
        if newer is None:
            return self
        return DeviceState(self.ipu_state | newer.ipu_state, self.ipu_param | newer.ipu_param)


class Device(Protocol):
    """The executor's side of an optimiser."""

    def state(self) -> DeviceState | None:
        """What the next call starts from."""

    def load(self, state: DeviceState | None) -> None:
        """Have the next call use the optimiser's groups, and these entries."""


@dataclass
class Link:
    """Joins an optimiser to the device's state.

    Attributes:
        held: What was loaded, or left by an executor. It counts while there is no device.
        device: A weak reference to the executor's side.
    """

    held: DeviceState | None = None
    device: Callable[[], Device | None] | None = None

    def state(self) -> DeviceState | None:
        """What the next call starts from."""
        device = self.device() if self.device else None
        return device.state() if device else self.held

    def load(self, state: DeviceState | None) -> None:
        """Replace these entries."""
        if device := self.device() if self.device else None:
            device.load(state)
        else:
            self.held = self.held.under(state) if self.held else state


class VariableAttributes:
    """Which hyperparameters PopTorch would compile in as constants. Here any of them may change all the same.

    A momentum of 0 that is variable has a velocity from the start, so raising it later recompiles nothing.
    """

    def __init__(self, variable_attributes: Iterable[str], allowed_attributes: Iterable[str]) -> None:
        self._variable, self._allowed = set(variable_attributes), set(allowed_attributes)

    def isConstant(self, attr: str) -> bool:
        """Whether it was neither passed to the constructor nor marked as variable."""
        return attr not in self._variable

    def markAsConstant(self, attr: str) -> None:
        """Record that it will not change."""
        self._variable.discard(self._known(attr))

    def markAsVariable(self, attr: str) -> None:
        """Record that it may change."""
        self._variable.add(self._known(attr))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VariableAttributes) and vars(self) == vars(other)

    def _known(self, attr: str) -> str:
        if attr not in self._allowed:
            require(False, f"unknown attribute {attr!r}: the optimiser has {sorted(self._allowed)}")
        return attr


class Optimizer(torch.optim.Optimizer):  # type: ignore[misc]
    """The first base of PopTorch's optimisers.

    Attributes:
        variable_attrs: The record of which hyperparameters were given.
    """

    _GROUP_EXTRAS: ClassVar[Mapping[str, float]] = {}  # the defaults of what torch lacks and each group has

    def __init__(self, params: Iterable[Any], arguments: Mapping[str, Any]) -> None:
        """`arguments` are a subclass's own, where None stands for the default."""
        given = {name: value for name, value in arguments.items() if value is not None}
        extras = {name: given.get(name, EXTRAS[name]) for name in arguments if name in EXTRAS}
        check_accum_types(extras)
        self._construct(params, {k: v for k, v in given.items() if k not in (*EXTRAS, *self._GROUP_EXTRAS)})
        for name, value in extras.items():
            setattr(self, name, value)
        for name, default in self._GROUP_EXTRAS.items():
            self.defaults[name] = given.get(name, default)
            for group in self.param_groups:
                group.setdefault(name, self.defaults[name])
        self._link = Link()
        self.variable_attrs = VariableAttributes(given, [*self.defaults, *extras])

    def _construct(self, params: Iterable[Any], settings: dict[str, Any]) -> None:
        super().__init__(params, **settings)  # by keyword, since torch's order changes between releases

    def state_dict(self) -> dict[str, Any]:
        """torch's, with the device's `"ipu_state"` and `"ipu_param"`, which are None until an executor attaches."""
        state = self._link.state()
        own: dict[str, Any] = super().state_dict()
        return own | (_copied(state)._asdict() if state else dict.fromkeys(DeviceState._fields))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the groups and the loss scaling, and upload the state before the next call.

        Entries that `state` lacks keep their values.
        """
        if missing := [key for key in DeviceState._fields if key not in state]:
            raise RuntimeError(
                f"the state dict lacks {' and '.join(missing)}, so no poptorch.optim optimiser saved it. To load "
                'only its groups, set "ipu_state" and "ipu_param" to None'
            )
        parts = [state[key] for key in DeviceState._fields]
        loaded = None if all(part is None for part in parts) else _copied(part or {} for part in parts)
        super().load_state_dict(
            {key: value for key, value in state.items() if key not in DeviceState._fields}
        )
        scale = loaded.ipu_param.get(LOSS_SCALING) if loaded else None
        if scale is not None and float(scale) != float(np.float32(vars(self)["loss_scaling"])):
            self.loss_scaling = float(scale)
        self._link.load(loaded)

    def __getstate__(self) -> dict[str, Any]:
        # As in torch, hooks stay behind, and so does the `step` that a scheduler has wrapped.
        kept = {k: v for k, v in vars(self).items() if k != "step" and not k.startswith("_optimizer_")}
        return kept | {"_link": Link(self._link.state())}


def link_of(optimizer: object) -> Link | None:
    """Where an optimiser finds the device's state. A plain torch one never does."""
    return optimizer._link if isinstance(optimizer, Optimizer) else None


def _copied(parts: Iterable[Mapping[str, Any]]) -> DeviceState:
    return DeviceState(*({k: torch.as_tensor(v).detach().clone() for k, v in part.items()} for part in parts))
