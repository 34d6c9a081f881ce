"""The optimisers that divide the gradient by the root of its past squares: RMSprop, AdaGrad and AdaDelta."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Mapping
from typing import Any

import popxl
from popxl import Tensor, ops
from popxl.ops.utils import cast_if_needed
from popxl.ops.var_updates import copy_var_update_
from popxl_addons.dot_tree import Named
from popxl_addons.optimizers.optimizer import Optimizer, Slots
from popxl_addons.optimizers.parameter import Parameter
from popxl_addons.optimizers.settings import Number, Settings, checked_constant, is_zero, times

__all__ = ["AdaDelta", "AdaGrad", "RMSprop"]

# The settings that all three take by keyword.
_OPTIONS: Settings = {
    "momentum": 0.0,
    "use_momentum": True,
    "decoupled_weight_decay": False,
    "tf_variant": False,
    "squares_dtype": popxl.float32,
    "average_dtype": popxl.float32,
    "velocity_dtype": popxl.float32,
}


def _blended(held: Tensor, kept: Number, new: Tensor, share: Number) -> Tensor:
    """Overwrite state with `kept * held + share * new`. Returns that before narrow state rounds it, perhaps to 0."""
    value = ops.scaled_add(cast_if_needed(held, new.dtype), new, a=kept, b=share)
    copy_var_update_(held, cast_if_needed(value, held.dtype))
    return value


def _root(squares: Tensor, settings: Settings) -> Tensor:
    eps: Number = settings["eps"]
    return ops.sqrt(squares + eps) if settings["tf_variant"] else ops.sqrt(squares) + eps


class _Adaptive(Optimizer):
    """Weight decay and momentum, around the direction that a subclass gives."""

    elementwise = True

    def __init__(self, parameters: Named, options: dict[str, Any], **settings: Any) -> None:
        for key, default in _OPTIONS.items():
            value = options.pop(key, default)
            settings.setdefault(key, bool(value) if isinstance(default, bool) else value)
        super().__init__(parameters, settings, **options)

    def slots(self, settings: Settings, varying: Collection[str]) -> Slots:
        """The past squares, and a velocity if there is momentum."""
        momentum, slots = settings["momentum"], {"squares": settings["squares_dtype"]}
        if settings["use_momentum"] and ("momentum" in varying or momentum):
            slots["velocity"] = settings["velocity_dtype"]
        elif not isinstance(momentum, Tensor) and momentum:
            raise ValueError(f"momentum is {momentum}, but use_momentum is False")
        return slots

    def initial_value(self, slot: str, settings: Settings) -> float:
        """TensorFlow starts the squares at 1."""
        return float(slot == "squares" and settings["tf_variant"])

    def update(self, parameter: Parameter, state: Mapping[str, Tensor], settings: Settings) -> None:
        """One step along the scaled gradient."""
        weight, grad, decay = parameter.weight, parameter.grad, settings["weight_decay"]
        if not settings["decoupled_weight_decay"] and not is_zero(decay):
            grad, decay = ops.scaled_add(grad, weight, b=decay), 0.0
        direction, lr = self._direction(grad, state, settings), self._rate(state, settings)
        if "velocity" in state:
            share, lr = (lr, 1.0) if settings["tf_variant"] else (1.0, lr)
            direction = _blended(state["velocity"], settings["momentum"], direction, share)
        if not is_zero(decay):
            direction = ops.scaled_add(direction, weight, b=decay)
        ops.scaled_add_(weight, direction, b=-lr)

    @abstractmethod
    def _direction(self, grad: Tensor, state: Mapping[str, Tensor], settings: Settings) -> Tensor:
        """Take the gradient into the state, and return it scaled."""

    def _rate(self, state: Mapping[str, Tensor], settings: Settings) -> Any:
        return settings["lr"]


class RMSprop(_Adaptive):
    """`torch.optim.RMSprop`: `w -= lr * grad / (sqrt(s) + eps)`, for a moving average `s` of the squared gradient.

    If `centered`, the square of the gradient's moving average is taken from `s`. With `tf_variant`, `s` starts at
    1, `eps` is under the root, and the velocity holds steps that are already multiplied by `lr`. Weight decay joins
    the gradient or, if `decoupled_weight_decay`, the step. These can be given by keyword too: `squares_dtype`,
    `average_dtype` and `velocity_dtype` (float32), `use_momentum` (False spares a parameter its velocity though
    `momentum` is tunable), and the arguments of `Optimizer`.
    """

    def __init__(
        self,
        parameters: Named,
        lr: Number = 1e-2,
        alpha: Number = 0.99,
        eps: Number = 1e-8,
        weight_decay: Number = 0.0,
        momentum: Number = 0.0,
        centered: bool = False,
        **options: Any,
    ) -> None:
        own = {"alpha": alpha, "momentum": momentum, "centered": bool(centered)}
        super().__init__(parameters, options, lr=lr, eps=eps, weight_decay=weight_decay, **own)

    def slots(self, settings: Settings, varying: Collection[str]) -> Slots:
        """The average square, the average gradient if centred, and a velocity if there is momentum."""
        slots = super().slots(settings, varying)
        return {**slots, "average": settings["average_dtype"]} if settings["centered"] else slots

    def _direction(self, grad: Tensor, state: Mapping[str, Tensor], settings: Settings) -> Tensor:
        alpha = settings["alpha"]
        squares = _blended(state["squares"], alpha, grad * grad, 1 - alpha)
        if "average" in state:
            mean = _blended(state["average"], alpha, grad, 1 - alpha)
            squares = ops.clip(squares - mean * mean, 0)  # rounding can take a steady gradient's below 0
        return grad / _root(squares, settings)


class AdaGrad(_Adaptive):
    """`torch.optim.Adagrad`: `w -= lr * grad / (sqrt(s) + eps)`, for the sum `s` of the squared gradients.

    After t steps, `lr` is divided by `1 + t * lr_decay`. It takes `momentum` and the other keywords of `RMSprop`.
    """

    def __init__(
        self,
        parameters: Named,
        lr: Number = 1e-2,
        lr_decay: Number = 0.0,
        weight_decay: Number = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: Number = 1e-10,
        **options: Any,
    ) -> None:
        own = {"lr_decay": lr_decay, "initial_accumulator_value": initial_accumulator_value}
        super().__init__(parameters, options, lr=lr, eps=eps, weight_decay=weight_decay, **own)

    def slots(self, settings: Settings, varying: Collection[str]) -> Slots:
        """The sum of squares, a count of steps if the rate decays, and a velocity if there is momentum."""
        if "initial_accumulator_value" in varying:
            raise ValueError("initial_accumulator_value is only where the state starts, so it cannot vary")
        slots = super().slots(settings, varying)
        return {**slots, "step": None} if "lr_decay" in varying or settings["lr_decay"] else slots

    def initial_value(self, slot: str, settings: Settings) -> float:
        """The sum starts at `initial_accumulator_value`, if that is given."""
        start = checked_constant("initial_accumulator_value", settings["initial_accumulator_value"])
        return start if slot == "squares" and start else super().initial_value(slot, settings)

    def _direction(self, grad: Tensor, state: Mapping[str, Tensor], settings: Settings) -> Tensor:
        return grad / _root(_blended(state["squares"], 1.0, grad * grad, 1.0), settings)

    def _rate(self, state: Mapping[str, Tensor], settings: Settings) -> Any:
        if "step" not in state:
            return settings["lr"]
        step, lr, decay = state["step"], settings["lr"], settings["lr_decay"]
        dtype = next((each.dtype for each in (lr, decay) if isinstance(each, Tensor)), step.dtype)
        rate = lr / (times(ops.cast(step, dtype), decay) + 1)
        step += 1
        return rate


class AdaDelta(_Adaptive):
    """`torch.optim.Adadelta`: `w -= lr * x`, with `x = grad * sqrt(u + eps) / sqrt(s + eps)`.

    `s` and `u` are moving averages of the squares of the gradient and of the earlier `x`. It takes `momentum` and the
    other keywords of `RMSprop`.
    """

    def __init__(
        self,
        parameters: Named,
        lr: Number = 1.0,
        rho: Number = 0.9,
        eps: Number = 1e-6,
        weight_decay: Number = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(parameters, options, lr=lr, rho=rho, eps=eps, weight_decay=weight_decay)

    def slots(self, settings: Settings, varying: Collection[str]) -> Slots:
        """Both averages, and a velocity if there is momentum."""
        return {**super().slots(settings, varying), "average": settings["average_dtype"]}

    def _direction(self, grad: Tensor, state: Mapping[str, Tensor], settings: Settings) -> Tensor:
        rho, eps = settings["rho"], settings["eps"]
        squares = _blended(state["squares"], rho, grad * grad, 1 - rho)
        steps = cast_if_needed(state["average"], grad.dtype)
        direction: Tensor = grad * ops.sqrt(steps + eps) / ops.sqrt(squares + eps)
        _blended(state["average"], rho, direction * direction, 1 - rho)
        return direction
