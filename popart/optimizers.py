"""Describes how a TrainingSession updates its weights. The updates themselves are those of popxl_addons."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from popart.enums import AdamMode, AdaptiveMode, DataType, SGDAccumulatorAndMomentum, WeightDecayMode
from popxl.errors import CoreError

# What popxl_addons calls each hyperparameter.
SETTINGS = {
    "learningRate": "lr",
    "lossScaling": "loss_scaling",
    "maxWeightNorm": "max_weight_norm",
    "velocityScaling": "velocity_scaling",
    "weightDecay": "weight_decay",
    **{name: name for name in ("alpha", "beta1", "beta2", "dampening", "eps", "momentum", "nesterov")},
}

_WITHOUT_DEFAULT = ("lossScaling", "nesterov")  # the keys that do not start with "default"


class OptimizerValue(NamedTuple):
    """A hyperparameter. One that is not const can be changed by `updateOptimizerFromHost`."""

    value: float
    const: bool = True

    def val(self) -> float:
        """The number."""
        return self.value

    def isConst(self) -> bool:
        """Whether it is fixed for the life of a session."""
        return self.const


Values = dict[str, OptimizerValue]


@dataclass(init=False)
class ClipNormSettings:
    """Scales the gradients of some weights together, so that their joint L2 norm is at most `maxNorm`.

    `weightIds` is None for all the weights.
    """

    weightIds: list[str] | None
    maxNorm: float

    def __init__(self, weightIds: Iterable[str] | None, maxNorm: float) -> None:
        if isinstance(weightIds, str):
            raise TypeError(f"weightIds must be a list of ids: use [{weightIds!r}]")
        if not isinstance(maxNorm, numbers.Real):
            raise CoreError(f"maxNorm must be a number, not {maxNorm!r}")
        _check_range("maxNorm", "max_norm", float(maxNorm))
        self.weightIds, self.maxNorm = None if weightIds is None else list(weightIds), float(maxNorm)

    @classmethod
    def clipWeights(cls, weightIds: Iterable[str], maxNorm: float) -> ClipNormSettings:
        """Clip these weights' gradients."""
        return cls(weightIds, maxNorm)

    @classmethod
    def clipAllWeights(cls, maxNorm: float) -> ClipNormSettings:
        """Clip every weight's gradient."""
        return cls(None, maxNorm)


def _check_range(key: str, setting: str, value: float) -> None:
    from popxl_addons.optimizers.settings import range_problem

    if problem := range_problem(setting, value):
        raise CoreError(f"{key} {problem}")


def _default_key(name: str) -> str:
    return name if name in _WITHOUT_DEFAULT else f"default{name[0].upper()}{name[1:]}"


def _parsed(given: Mapping[str, Any], names: Mapping[str, str]) -> Values:
    """Checked values by name, from a dict whose keys `names` translates."""
    if not isinstance(given, Mapping):
        raise CoreError(f"hyperparameters must be a dict of (value, isConst) tuples, not {given!r}")
    values = {}
    for key, pair in given.items():
        if key not in names:
            raise CoreError(f"there is no hyperparameter {key!r} here. The keys are {', '.join(names)}")
        if not (isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[0], numbers.Real | np.bool_)):
            raise CoreError(f"{key} must be a tuple (value, isConst), such as (0.1, True), not {pair!r}")
        _check_range(key, SETTINGS[names[key]], float(pair[0]))
        values[names[key]] = OptimizerValue(float(pair[0]), bool(pair[1]))
    return values


class Optimizer:
    """The base of `SGD`, `Adam` and `Adaptive`.

    Attributes:
        defaults: Each hyperparameter, under its name without "default".
        specifics: What `insertSpecific` was given for each weight.
        clip_norm_settings: The groups of gradients that are clipped.
        accum_type: What gradients are added up in. `DataType.UNDEFINED`, here and for state, means each weight's type.
    """

    _DEFAULTS: ClassVar[Mapping[str, float]] = {}
    accum_type: DataType

    def __init__(
        self, values: Mapping[str, Any] | None = None, clip_norm_settings: Iterable[ClipNormSettings] = ()
    ) -> None:
        self.defaults: Values = {name: OptimizerValue(value) for name, value in self._DEFAULTS.items()}
        names = {_default_key(name): name for name in self._DEFAULTS}
        self.defaults.update(_parsed({} if values is None else values, names))
        self._check(self.defaults)
        self.specifics: dict[str, Values] = {}
        self._choices: dict[str, Any] = {}
        self.clip_norm_settings = list(clip_norm_settings)
        if not all(isinstance(each, ClipNormSettings) for each in self.clip_norm_settings):
            raise TypeError(f"clip_norm_settings must hold ClipNormSettings, not {self.clip_norm_settings}")

    def insertSpecific(self, id: str, values: Mapping[str, Any]) -> None:
        """Give one weight its own values, under keys without "default". Do it before the session is made."""
        own = _parsed(values, {name: name for name in self._DEFAULTS if name != "lossScaling"})
        own = {**self.specifics.get(id, {}), **own}
        self._check({**self.defaults, **own})
        self.specifics[id] = own

    def getLossScalingVal(self) -> float:
        """What the loss's gradient is multiplied by."""
        return self.defaults["lossScaling"].value

    def values_for(self, weight: str | None) -> Values:
        """The hyperparameters of one weight, or the defaults."""
        return self.defaults if weight is None else {**self.defaults, **self.specifics.get(weight, {})}

    def check_replacement(self, new: Optimizer) -> None:
        """Refuse an optimiser that would need another program."""
        if not isinstance(new, Optimizer):
            raise TypeError(f"expected an optimiser, such as popart.SGD, not {new!r}")
        structure = new._structure()
        for what, old in self._structure().items():  # the class comes first, and decides the other keys
            if structure[what] != old:
                raise CoreError(
                    f"a session cannot change its optimiser's {what}, from {old} to {structure[what]}"
                )
        for weight in (None, *self.specifics):
            values = new.values_for(weight)
            for name, before in self.values_for(weight).items():
                subject = _default_key(name) if weight is None else f"{name} of {weight!r}"
                after = values[name]
                if before.const != after.const:
                    raise CoreError(f"{subject} was made with isConst={before.const}, which cannot change")
                if before.value != after.value and name == "nesterov":
                    raise CoreError(f"{subject} selects the update rule, and so cannot change")
                if before.value != after.value and before.const:
                    raise CoreError(
                        f"{subject} is const, so it cannot change from {before.value} to {after.value}. "
                        "Make the session with (value, False)"
                    )

    def _structure(self) -> dict[str, Any]:
        return {
            "class": next(
                kind.__name__ for kind in (SGD, Adam, Adaptive, Optimizer) if isinstance(self, kind)
            ),
            "clipping": self.clip_norm_settings,
            "specific tensors": sorted(self.specifics),
            **self._choices,
        }

    def _choose(self, kind: type, **choices: Any) -> None:
        """Check arguments that no later optimiser may change, and keep them as attributes."""
        for name, value in choices.items():
            if kind is DataType and value not in (DataType.FLOAT, DataType.FLOAT16, DataType.UNDEFINED):
                raise CoreError(f"optimiser state is DataType.FLOAT, FLOAT16 or UNDEFINED, not {value!r}")
            if not isinstance(value, kind):
                raise TypeError(f"expected a popart.{kind.__name__} as {name}, not {value!r}")
        self._choices.update(choices)
        vars(self).update(choices)

    def _check(self, values: Values) -> None:
        """Refuse values that are each in range, but do not work together."""


def _check_learning_rate(values: Values) -> None:
    if values["learningRate"] == (0, True):
        raise CoreError("a const learning rate of 0 would never change a weight. Use (0, False)")


class SGD(Optimizer):
    """Gradient descent with momentum. `values` maps keys such as `"defaultLearningRate"` to (value, isConst).

    The two types are those of the accumulated gradient and of the velocity. `accumulatorAndMomentum` has no effect:
    they are always separate tensors. `pyd` is another name for `values`.
    """

    accl1_type: DataType

    _DEFAULTS: ClassVar[Mapping[str, float]] = {
        "learningRate": 0.1,
        "weightDecay": 0.0,
        "momentum": 0.0,
        "dampening": 0.0,
        "velocityScaling": 1.0,
        "lossScaling": 1.0,
        "nesterov": 0.0,
    }

    def __init__(
        self,
        values: Mapping[str, Any] | None = None,
        clip_norm_settings: Iterable[ClipNormSettings] = (),
        accumulatorAndMomentum: SGDAccumulatorAndMomentum = SGDAccumulatorAndMomentum.Combined,
        accumType: DataType = DataType.UNDEFINED,
        accl1Type: DataType = DataType.UNDEFINED,
        debugContext: str = "",
        *,
        pyd: Mapping[str, Any] | None = None,
    ) -> None:
        if values is not None and pyd is not None:
            raise TypeError("give the hyperparameters as `values` or as `pyd`, but not as both")
        super().__init__(values if pyd is None else pyd, clip_norm_settings)
        self._choose(SGDAccumulatorAndMomentum, accumulatorAndMomentum=accumulatorAndMomentum)
        self._choose(DataType, accum_type=accumType, accl1_type=accl1Type)

    def _check(self, values: Values) -> None:
        _check_learning_rate(values)
        if values["nesterov"].value and values["dampening"].value:
            raise CoreError(f"Nesterov momentum needs a dampening of 0, not {values['dampening'].value}")


class ConstSGD(SGD):
    """`SGD` without momentum, whose values never change."""

    def __init__(
        self,
        learning_rate: float,
        weight_decay: float = 0,
        loss_scaling: float = 1,
        clip_norm_settings: Iterable[ClipNormSettings] = (),
    ) -> None:
        values = {
            "defaultLearningRate": learning_rate,
            "defaultWeightDecay": weight_decay,
            "lossScaling": loss_scaling,
        }
        super().__init__({key: (value, True) for key, value in values.items()}, clip_norm_settings)


class Adam(Optimizer):
    """Adam, AdaMax or LAMB. `values` maps keys such as `"defaultBeta1"` to (value, isConst).

    The three types are those of the accumulated gradient and of the two moments. `DataType.UNDEFINED` means the
    weight's. `scaled_optimizer_state` has no effect: the moments are always free of loss scaling.
    """

    mode: AdamMode
    weight_decay_mode: WeightDecayMode
    accl1_type: DataType
    accl2_type: DataType

    _DEFAULTS: ClassVar[Mapping[str, float]] = {
        "learningRate": 0.1,
        "weightDecay": 0.0,
        "beta1": 0.9,
        "beta2": 0.999,
        "eps": 1e-6,
        "maxWeightNorm": 10.0,
        "lossScaling": 1.0,
    }

    def __init__(
        self,
        values: Mapping[str, Any] | None = None,
        mode: AdamMode = AdamMode.Adam,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: DataType = DataType.FLOAT,
        accl1_type: DataType = DataType.FLOAT,
        accl2_type: DataType = DataType.FLOAT,
        clip_norm_settings: Iterable[ClipNormSettings] = (),
        scaled_optimizer_state: bool = False,
        debugContext: str = "",
    ) -> None:
        super().__init__(values, clip_norm_settings)
        self._choose(AdamMode, mode=mode)
        self._choose(WeightDecayMode, weight_decay_mode=weight_decay_mode)
        self._choose(DataType, accum_type=accum_type, accl1_type=accl1_type, accl2_type=accl2_type)


class Adaptive(Optimizer):
    """RMSProp, AdaGrad or AdaDelta. `values` maps keys such as `"defaultAlpha"` to (value, isConst).

    The four types are those of the accumulated gradient, the past squares, the second average and the momentum.
    `DataType.UNDEFINED` means the weight's.
    """

    mode: AdaptiveMode
    weight_decay_mode: WeightDecayMode
    accl1_type: DataType
    accl2_type: DataType
    accl3_type: DataType
    rmsprop_tf_variant: bool

    _DEFAULTS: ClassVar[Mapping[str, float]] = {
        "learningRate": 0.01,
        "weightDecay": 0.0,
        "alpha": 0.99,
        "momentum": 0.0,
        "eps": 1e-6,
        "lossScaling": 1.0,
    }

    def __init__(
        self,
        values: Mapping[str, Any] | None = None,
        mode: AdaptiveMode = AdaptiveMode.RMSProp,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: DataType = DataType.UNDEFINED,
        accl1_type: DataType = DataType.FLOAT,
        accl2_type: DataType = DataType.FLOAT,
        accl3_type: DataType = DataType.UNDEFINED,
        rmsprop_tf_variant: bool = False,
        debugContext: str = "",
    ) -> None:
        super().__init__(values)
        self._choose(AdaptiveMode, mode=mode)
        self._choose(WeightDecayMode, weight_decay_mode=weight_decay_mode)
        self._choose(DataType, accum_type=accum_type, accl1_type=accl1_type)
        self._choose(DataType, accl2_type=accl2_type, accl3_type=accl3_type)
        self._choose(bool, rmsprop_tf_variant=bool(rmsprop_tf_variant))

    def _check(self, values: Values) -> None:
        _check_learning_rate(values)
        for name in ("eps", "lossScaling"):
            if values[name].value <= 0:
                raise CoreError(f"{name} must be above 0, not {values[name].value}")
