"""Carries out a popart optimiser with one of popxl_addons."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import popxl
from popart import reserved
from popart.enums import AdamMode, DataType, WeightDecayMode
from popart.lowering.forward import weight_name
from popart.optimizers import SETTINGS, Adam, Optimizer, Values
from popxl import Tensor
from popxl.tensor import Variable
from popxl_addons import optimizers

# What goes before a weight's id to name each part of its state.
STATE_PREFIXES = {
    "velocity": reserved.reservedAcclPrefix(),
    "first_order": reserved.reservedAccl1Prefix(),
    "second_order": reserved.reservedAccl2Prefix(),
    "step": reserved.reservedStepPrefix(),
}

_ADAMS = {
    AdamMode.Adam: optimizers.Adam,
    AdamMode.AdamNoBias: optimizers.Adam,
    AdamMode.AdaMax: optimizers.AdaMax,
    AdamMode.Lamb: optimizers.LAMB,
    AdamMode.LambNoBias: optimizers.LAMB,
}


def _state_dtype(data_type: DataType, weight: Tensor) -> popxl.dtype:
    if data_type is DataType.UNDEFINED or weight.dtype is popxl.float64:
        return weight.dtype
    return popxl.dtype.as_dtype(data_type)


def accumulator_dtype(optimizer: Optimizer) -> popxl.dtype | None:
    """What gradients are added up in. None means each weight's dtype."""
    data_type = optimizer.accum_type if isinstance(optimizer, Adam) else DataType.FLOAT
    return None if data_type is DataType.UNDEFINED else popxl.dtype.as_dtype(data_type)


class Updates:
    """Makes the trainer's optimiser, and changes its values.

    Attributes:
        trained: The variables that it updates, by id.
        state: The variables of their state, by the id that each has in a saved model.
    """

    def __init__(self, optimizer: Optimizer, weight_ids: Iterable[str]) -> None:
        self._given, self._ids = optimizer, {weight_name(id): id for id in weight_ids}
        self._rule = _ADAMS[optimizer.mode] if isinstance(optimizer, Adam) else optimizers.SGD

    def create(self, variables: Mapping[str, Variable]) -> optimizers.Optimizer:
        """The optimiser for the weights that get a gradient."""
        optimizer = self._given
        weights = self.trained = {self._ids[name]: variable for name, variable in variables.items()}
        self._specific = [id for id in optimizer.specifics if id in weights]
        every = [optimizer.values_for(id) for id in (None, *self._specific)]
        varying = self._translated(
            {key: value for each in every for key, value in each.items() if not value.const}
        )
        self._tunable = varying.keys() - {"nesterov"}
        options: dict[str, Any] = {"always_dampen": True}
        if isinstance(optimizer, Adam):
            options = {
                "bias_correction": optimizer.mode not in (AdamMode.AdamNoBias, AdamMode.LambNoBias),
                "decoupled_weight_decay": optimizer.weight_decay_mode is WeightDecayMode.Decay,
            }
        self._optimizer = self._rule(
            variables or {"none": popxl.variable(0.0)},  # anchored gradients still need the loss scaling
            **self._translated(optimizer.defaults),
            **options,
            overrides={weight_name(id): self._overrides(optimizer, id) for id in weights},
            hooks=self._clipping(),
            tunable=self._tunable,
        )
        held = self._optimizer.state.to_dict()
        self.state: dict[str, Any] = {
            prefix + id: held[key]
            for id in weights
            for slot, prefix in STATE_PREFIXES.items()
            if (key := f"params.{weight_name(id)}.{slot}") in held
        }
        return self._optimizer

    def set(self, session: popxl.Session, optimizer: Optimizer) -> None:
        """Send the values that are not const."""
        for id in (None, *self._specific):
            values = self._translated(optimizer.values_for(id))
            only = None if id is None else weight_name(id)
            self._optimizer.set(session, only, **{key: values[key] for key in self._tunable})

    def _translated(self, values: Values) -> dict[str, Any]:
        unused = () if self._rule is optimizers.LAMB else ("maxWeightNorm",)
        return {SETTINGS[key]: value.value for key, value in values.items() if key not in unused}

    def _overrides(self, optimizer: Optimizer, id: str) -> dict[str, Any]:
        own = self._translated(optimizer.values_for(id)) if id in self._specific else {}
        types = {"velocity_dtype": DataType.FLOAT}
        if isinstance(optimizer, Adam):
            types = {"first_order_dtype": optimizer.accl1_type, "second_order_dtype": optimizer.accl2_type}
        return own | {key: _state_dtype(data_type, self.trained[id]) for key, data_type in types.items()}

    def _clipping(self) -> Iterable[optimizers.Hook]:
        for clip in self._given.clip_norm_settings:
            ids = self.trained if clip.weightIds is None else clip.weightIds
            names = [weight_name(id) for id in ids if id in self.trained]
            yield optimizers.clip_global_norm(clip.maxNorm, names)
