"""Carries out a popart optimiser with one of popxl_addons."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import popxl
from popart import reserved
from popart.enums import AdamMode, AdaptiveMode, DataType, GradientTensorTrackingMethod, WeightDecayMode
from popart.lowering.forward import weight_name
from popart.optimizers import SETTINGS, SGD, Adam, Adaptive, Optimizer, Values
from popart.options import SessionOptions
from popxl import Tensor
from popxl.errors import CoreError
from popxl.tensor import Variable
from popxl_addons import optimizers
from popxl_addons.optimizers import AutomaticLossScaling, loss_scaling

_PREFIXES = {
    "velocity": reserved.reservedAcclPrefix(),
    "first_order": reserved.reservedAccl1Prefix(),
    "second_order": reserved.reservedAccl2Prefix(),
    "step": reserved.reservedStepPrefix(),
}
_ADAPTIVE_PREFIXES = {
    "squares": reserved.reservedAccl1Prefix(),
    "average": reserved.reservedAccl2Prefix(),
    "velocity": reserved.reservedAccl3Prefix(),
}
_SCALER_IDS = {loss_scaling.FACTOR: "lossScaleUpdateFactor", loss_scaling.UPDATES: "lossScaleUpdateCount"}


class _Rule(NamedTuple):
    """An optimiser of popxl_addons, its switches, and the hyperparameters that it names otherwise or lacks."""

    kind: Callable[..., optimizers.Optimizer]
    options: Mapping[str, Any] = {}
    renamed: Mapping[str, str | None] = {}


_NO_NORM = {"maxWeightNorm": None}
_RULES = {
    None: _Rule(optimizers.SGD, {"always_dampen": True}),
    AdamMode.Adam: _Rule(optimizers.Adam, {}, _NO_NORM),
    AdamMode.AdamNoBias: _Rule(optimizers.Adam, {"bias_correction": False}, _NO_NORM),
    AdamMode.AdaMax: _Rule(optimizers.AdaMax, {}, _NO_NORM),
    AdamMode.Lamb: _Rule(optimizers.LAMB),
    AdamMode.LambNoBias: _Rule(optimizers.LAMB, {"bias_correction": False}),
    AdaptiveMode.AdaGrad: _Rule(optimizers.AdaGrad, {}, {"alpha": None}),
    AdaptiveMode.RMSProp: _Rule(optimizers.RMSprop),
    AdaptiveMode.CenteredRMSProp: _Rule(optimizers.RMSprop, {"centered": True}),
    AdaptiveMode.AdaDelta: _Rule(optimizers.AdaDelta, {}, {"alpha": "rho"}),
}


def state_prefixes(optimizer: Optimizer) -> dict[str, str]:
    """What goes before a weight's id to name each slot of its state."""
    return _ADAPTIVE_PREFIXES if isinstance(optimizer, Adaptive) else _PREFIXES


def _state_types(optimizer: Optimizer) -> dict[str, DataType]:
    if isinstance(optimizer, Adaptive):
        types = optimizer.accl1_type, optimizer.accl2_type, optimizer.accl3_type
        return dict(zip(_ADAPTIVE_PREFIXES, types, strict=True))
    if isinstance(optimizer, Adam):
        return {"first_order": optimizer.accl1_type, "second_order": optimizer.accl2_type}
    assert isinstance(optimizer, SGD)
    return {"velocity": optimizer.accl1_type}


def _state_dtype(data_type: DataType, weight: Tensor) -> popxl.dtype:
    if data_type is DataType.UNDEFINED or weight.dtype is popxl.float64:
        return weight.dtype
    return popxl.dtype.as_dtype(data_type)


def accumulator_dtype(optimizer: Optimizer) -> popxl.dtype | None:
    """What gradients are added up in. None means each weight's dtype."""
    data_type = optimizer.accum_type
    return None if data_type is DataType.UNDEFINED else popxl.dtype.as_dtype(data_type)


def automatic_loss_scaling(
    options: SessionOptions, optimizer: Optimizer | None
) -> AutomaticLossScaling | None:
    """The trainer's rule for `automaticLossScalingSettings`, if they are enabled. Inference has no optimiser."""
    settings, methods = options.automaticLossScalingSettings, GradientTensorTrackingMethod
    if not settings.enabled:
        return None
    if optimizer is None:
        raise CoreError("automatic loss scaling is only for a TrainingSession")
    if optimizer.defaults["lossScaling"].const:
        raise CoreError("automatic loss scaling needs a lossScaling that is not const, as in (1.0, False)")
    method, ids = settings.gradientTensorTrackingMethod, settings.toTrackTensors
    if (method is methods.GradientsOfUserSpecifiedTensors) != bool(ids) or isinstance(ids, str):
        raise CoreError(
            "toTrackTensors must list ids if, and only if, gradientTensorTrackingMethod is "
            f"GradientsOfUserSpecifiedTensors, but they are {ids!r} and {method.name}"
        )
    for name in ("binEdgeLocation", "thresholdUpperCountProportion"):
        if not 0 <= getattr(settings, name) <= 1:
            raise CoreError(f"{name} must be from 0 to 1, not {getattr(settings, name)}")
    if not 1 <= settings.updatePeriod < 2**32:
        raise CoreError(f"updatePeriod must be from 1 to 2**32 - 1, not {settings.updatePeriod}")
    return AutomaticLossScaling(
        settings.binEdgeLocation,
        settings.thresholdUpperCountProportion,
        settings.updatePeriod,
        tuple(ids) if ids else "products" if method is methods.ConvAndMatmulGradients else "all",
    )


class Updates:
    """Makes the trainer's optimiser, and changes its values.

    Attributes:
        trained: The variables that it updates, by id.
    """

    def __init__(self, optimizer: Optimizer, weight_ids: Iterable[str]) -> None:
        self._given, self._ids = optimizer, {weight_name(id): id for id in weight_ids}
        self._rule = _RULES[getattr(optimizer, "mode", None)]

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
        options = dict(self._rule.options)
        if isinstance(optimizer, Adam | Adaptive):
            options["decoupled_weight_decay"] = optimizer.weight_decay_mode is WeightDecayMode.Decay
        if isinstance(optimizer, Adaptive):
            options["tf_variant"] = optimizer.rmsprop_tf_variant
        self._optimizer = self._rule.kind(
            variables or {"none": popxl.variable(0.0)},  # anchored gradients still need the loss scaling
            **self._translated(optimizer.defaults),
            **options,
            overrides={weight_name(id): self._overrides(optimizer, id) for id in weights},
            hooks=self._clipping(),
            tunable=self._tunable,
            independent_groups=True,
        )
        return self._optimizer

    @cached_property
    def state(self) -> dict[str, Any]:
        """The variables of the optimiser's state, by the id that each has in a saved model. Build the step first."""
        held = self._optimizer.state.to_dict()
        ids = {
            f"params.{weight_name(id)}.{slot}": prefix + id
            for id in self.trained
            for slot, prefix in state_prefixes(self._given).items()
        }
        return {id: held[key] for key, id in (ids | _SCALER_IDS).items() if key in held}

    def set(self, session: popxl.Session, optimizer: Optimizer) -> None:
        """Send the values that are not const."""
        for id in (None, *self._specific):
            values = self._translated(optimizer.values_for(id))
            if id is not None:
                del values["loss_scaling"]
            only = None if id is None else weight_name(id)
            self._optimizer.set(session, only, **{key: values[key] for key in self._tunable & values.keys()})

    def _translated(self, values: Values) -> dict[str, Any]:
        names = {**SETTINGS, **self._rule.renamed}
        return {name: value.value for key, value in values.items() if (name := names[key])}

    def _overrides(self, optimizer: Optimizer, id: str) -> dict[str, Any]:
        values = optimizer.values_for(id)
        own = self._translated(values) if id in self._specific else {}
        own.pop("loss_scaling", None)
        if isinstance(optimizer, Adaptive):
            own["use_momentum"] = values["momentum"] != (0, True)
        types = _state_types(optimizer).items()
        return own | {f"{slot}_dtype": _state_dtype(data_type, self.trained[id]) for slot, data_type in types}

    def _clipping(self) -> Iterable[optimizers.Hook]:
        for clip in self._given.clip_norm_settings:
            ids = self.trained if clip.weightIds is None else clip.weightIds
            names = [weight_name(id) for id in ids if id in self.trained]
            yield optimizers.clip_global_norm(clip.maxNorm, names)
