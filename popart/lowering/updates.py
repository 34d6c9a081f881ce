"""Carries out a popart optimiser with one of popxl_addons."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import popxl
from popart import reserved
from popart.enums import AdamMode, DataType, MeanReductionStrategy, ReductionType, WeightDecayMode
from popart.lowering.loops import Loops
from popart.lowering.settings import Settings
from popart.optimizers import Adam, Optimizer, Values
from popxl import Tensor
from popxl.tensor import Variable
from popxl_addons import optimizers

# What popxl_addons calls each hyperparameter.
_SETTINGS = {
    "beta1": "beta1",
    "beta2": "beta2",
    "dampening": "dampening",
    "eps": "eps",
    "learningRate": "lr",
    "lossScaling": "loss_scaling",
    "maxWeightNorm": "max_weight_norm",
    "momentum": "momentum",
    "nesterov": "nesterov",
    "velocityScaling": "velocity_scaling",
    "weightDecay": "weight_decay",
}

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


def accumulator_dtype(optimizer: Optimizer, weight: Tensor) -> popxl.dtype:
    """What a weight's gradients are added up in."""
    return _state_dtype(optimizer.accum_type if isinstance(optimizer, Adam) else DataType.FLOAT, weight)


def gradient_factors(settings: Settings) -> tuple[float, float]:
    """What multiplies each gradient as it is accumulated, and what multiplies the total over the replicas."""
    options = settings.options
    if options.accumulationAndReplicationReductionType is ReductionType.Sum:
        return 1, 1
    if options.meanAccumulationAndReplicationReductionStrategy is MeanReductionStrategy.Running:
        return 1 / settings.accumulation, 1 / settings.replicas
    return 1, 1 / (settings.accumulation * settings.replicas)


class Updates:
    """Updates some weights together.

    Attributes:
        weights: Their variables, by id.
        state: The variables of their state, each with its weight's id, by the id that it has in a saved model.
    """

    def __init__(self, optimizer: Optimizer, weights: Mapping[str, Variable], settings: Settings) -> None:
        self.weights = weights
        # An id can be any text, but popxl_addons gives dots and wildcards a meaning.
        self._names = {id: f"w{index}_{re.sub(r'[^A-Za-z0-9]', '_', id)}" for index, id in enumerate(weights)}
        self._rule = _ADAMS[optimizer.mode] if isinstance(optimizer, Adam) else optimizers.SGD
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
            {self._names[id]: weight for id, weight in weights.items()},
            **self._translated(optimizer.defaults),
            **options,
            overrides={self._names[id]: self._overrides(optimizer, id) for id in weights},
            hooks=self._hooks(optimizer, settings),
            tunable=self._tunable,
        )
        held = self._optimizer.state.to_dict()
        self.state: dict[str, tuple[Any, str]] = {
            prefix + id: (held[key], id)
            for id, name in self._names.items()
            for slot, prefix in STATE_PREFIXES.items()
            if (key := f"params.{name}.{slot}") in held
        }

    def step(self, gradients: Mapping[str, Tensor], loops: Loops) -> None:
        """Add the ops of one update, for the gradients that one replica has added up."""
        self._optimizer.step(
            {name: gradients[id] for id, name in self._names.items()},
            parameters={name: loops.inside(self.weights[id]) for id, name in self._names.items()},
            state={key: loops.inside(t) for key, t in self._optimizer.state.to_dict().items()},
        )

    def set(self, session: popxl.Session, optimizer: Optimizer) -> None:
        """Send the values that are not const."""
        for id in (None, *self._specific):
            values = self._translated(optimizer.values_for(id))
            only = None if id is None else self._names[id]
            self._optimizer.set(session, only, **{key: values[key] for key in self._tunable})

    def _translated(self, values: Values) -> dict[str, Any]:
        unused = () if self._rule is optimizers.LAMB else ("maxWeightNorm",)
        return {_SETTINGS[key]: value.value for key, value in values.items() if key not in unused}

    def _overrides(self, optimizer: Optimizer, id: str) -> dict[str, Any]:
        own = self._translated(optimizer.values_for(id)) if id in self._specific else {}
        types = {"velocity_dtype": DataType.FLOAT}
        if isinstance(optimizer, Adam):
            types = {"first_order_dtype": optimizer.accl1_type, "second_order_dtype": optimizer.accl2_type}
        return own | {key: _state_dtype(data_type, self.weights[id]) for key, data_type in types.items()}

    def _hooks(self, optimizer: Optimizer, settings: Settings) -> list[optimizers.Hook]:
        def average(parameters: Sequence[optimizers.Parameter]) -> None:
            for parameter in parameters:
                parameter.scale_grad(gradient_factors(settings)[1])

        hooks = [optimizers.reduce_over_replicas("add"), average]
        for clip in optimizer.clip_norm_settings:
            ids: Collection[str] = self.weights if clip.weightIds is None else clip.weightIds
            hooks.append(
                optimizers.clip_global_norm(clip.maxNorm, [self._names[i] for i in ids if i in self.weights])
            )
        return hooks
