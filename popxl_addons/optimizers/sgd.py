"""Stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import popxl
from popxl import Tensor, ops
from popxl_addons.dot_tree import Named
from popxl_addons.optimizers.optimizer import Optimizer, Slots
from popxl_addons.optimizers.parameter import Parameter
from popxl_addons.optimizers.settings import Number, Settings, is_zero

__all__ = ["SGD"]


class SGD(Optimizer):
    """`torch.optim.SGD`: with `d = grad + weight_decay * w`, `v = momentum * v + (1 - dampening) * d`.

    Then `w -= lr * v` or, with `nesterov`, `w -= lr * (d + momentum * v)`. The velocity `v` is kept multiplied
    by `velocity_scaling`, which can save a float16 one from underflow. As in PyTorch, there is no dampening on the
    first step or without momentum, unless `always_dampen`. The other arguments are those of `Optimizer`.
    """

    elementwise = True

    def __init__(
        self,
        parameters: Named,
        lr: Number,
        momentum: Number = 0.0,
        dampening: Number = 0.0,
        weight_decay: Number = 0.0,
        nesterov: bool = False,
        *,
        always_dampen: bool = False,
        velocity_scaling: Number = 1.0,
        velocity_dtype: popxl.dtype = popxl.float32,
        **options: Any,
    ) -> None:
        settings = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": bool(nesterov),
            "always_dampen": bool(always_dampen),
            "velocity_scaling": velocity_scaling,
            "velocity_dtype": velocity_dtype,
        }
        super().__init__(parameters, settings, **options)

    def slots(self, settings: Settings, varying: Collection[str]) -> Slots:
        """A velocity if there is momentum, and a count of steps if the first is not dampened."""
        dampening = settings["dampening"]
        if settings["nesterov"] and not isinstance(dampening, Tensor) and dampening:
            raise ValueError(f"Nesterov momentum cannot have dampening, but that is {dampening}")
        slots: Slots = {}
        if "momentum" in varying or settings["momentum"]:
            slots["velocity"] = settings["velocity_dtype"]
            if ("dampening" in varying or dampening) and not settings["always_dampen"]:
                slots["step"] = None
        return slots

    def update(self, parameter: Parameter, state: Mapping[str, Tensor], settings: Settings) -> None:
        """One step of descent."""
        weight, direction = parameter.weight, parameter.grad
        lr, momentum, scaling = settings["lr"], settings["momentum"], settings["velocity_scaling"]
        if not is_zero(settings["weight_decay"]):
            direction = ops.scaled_add(direction, weight, b=settings["weight_decay"])
        share = 1 - _dampening(direction, state, settings)
        if "velocity" not in state:
            ops.scaled_add_(weight, direction, b=-lr * share)
            return
        velocity = ops.scaled_add_(state["velocity"], direction, a=momentum, b=share * scaling)
        if settings["nesterov"]:
            ops.scaled_add_(weight, ops.scaled_add(direction, velocity, b=momentum / scaling), b=-lr)
        else:
            ops.scaled_add_(weight, velocity, b=-lr / scaling)


def _dampening(like: Tensor, state: Mapping[str, Tensor], settings: Settings) -> Number:
    dampening: Number = settings["dampening"]
    if "step" not in state:
        return dampening if settings["always_dampen"] else 0.0
    step = state["step"]
    applies = ops.sign(ops.cast(step, like.dtype) * settings["momentum"])
    step += 1
    return applies * dampening
