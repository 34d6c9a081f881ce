"""Adam and its relatives."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import popxl
from popxl import ReplicaGrouping, Tensor, TensorByRef, ops
from popxl.extending import portable
from popxl.ops import var_updates
from popxl.ops.utils import cast_if_needed
from popxl_addons.dot_tree import Named
from popxl_addons.module import Module
from popxl_addons.optimizers.layout import Layout
from popxl_addons.optimizers.master_weights import MASTER, needs_master, updating
from popxl_addons.optimizers.optimizer import Optimizer, Slots
from popxl_addons.optimizers.parameter import Parameter, scalar_factory
from popxl_addons.optimizers.settings import Number, Settings, is_zero

__all__ = ["LAMB", "AdaMax", "Adam", "AdamOptimizerStep", "AdamW"]


def _adam_direction(weight: Tensor, grad: Tensor, state: Mapping[str, Tensor], settings: Settings) -> Tensor:
    """Take the gradient into both moments, and return the direction of the step, with decoupled decay."""
    beta1, beta2 = settings["beta1"], settings["beta2"]
    m = var_updates.accumulate_moving_average_(state["first_order"], grad, beta1)
    v = var_updates.accumulate_moving_average_square_(state["second_order"], grad, beta2)
    m = cast_if_needed(m, v.dtype) if m.dtype.itemsize < v.dtype.itemsize else m  # the result has its dtype
    decay, eps = settings["weight_decay"], settings["eps"]
    return var_updates.adam_updater(m, v, weight, state.get("step"), decay, beta1, beta2, eps)


class Adam(Optimizer):
    """`torch.optim.Adam`: `w -= lr * m / (sqrt(v) + eps)`, for moving averages of the gradient and its square.

    Weight decay joins the gradient or, if `decoupled_weight_decay`, the direction of the step. These can be given
    by keyword too: `bias_correction` (true), `first_order_dtype` and `second_order_dtype` (float32), and the
    arguments of `Optimizer`.
    """

    elementwise = True
    _OPTIONS: ClassVar[Settings] = {
        "decoupled_weight_decay": False,
        "bias_correction": True,
        "first_order_dtype": popxl.float32,
        "second_order_dtype": popxl.float32,
    }

    def __init__(
        self,
        parameters: Named,
        lr: Number = 1e-3,
        beta1: Number = 0.9,
        beta2: Number = 0.999,
        eps: Number = 1e-8,
        weight_decay: Number = 0.0,
        **options: Any,
    ) -> None:
        settings: dict[str, Any] = {"lr": lr, "beta1": beta1, "beta2": beta2, "eps": eps}
        settings["weight_decay"] = weight_decay
        for key, default in self._OPTIONS.items():
            value = options.pop(key, default)
            settings[key] = bool(value) if isinstance(default, bool) else value
        super().__init__(parameters, settings, **options)

    def slots(self, settings: Settings, varying: Collection[str]) -> Slots:
        """Both moments, and for bias correction a count of steps."""
        moments = {slot: settings[f"{slot}_dtype"] for slot in ("first_order", "second_order")}
        return {**moments, "step": None} if settings["bias_correction"] else moments

    def update(self, parameter: Parameter, state: Mapping[str, Tensor], settings: Settings) -> None:
        """One step along the corrected moments."""
        weight, grad = parameter.weight, parameter.grad
        if not settings["decoupled_weight_decay"] and not is_zero(settings["weight_decay"]):
            grad = ops.scaled_add(grad, weight, b=settings["weight_decay"])
            settings = {**settings, "weight_decay": 0.0}
        self._move(parameter, self._direction(weight, grad, state, settings), settings)

    _direction = staticmethod(_adam_direction)

    def _move(self, parameter: Parameter, direction: Tensor, settings: Settings) -> None:
        ops.scaled_add_(parameter.weight, direction, b=-settings["lr"])


class AdamW(Adam):
    """`torch.optim.AdamW`: `Adam` with decoupled weight decay, by default 0.01."""

    _OPTIONS: ClassVar[Settings] = {**Adam._OPTIONS, "decoupled_weight_decay": True}

    def __init__(
        self,
        parameters: Named,
        lr: Number = 1e-3,
        beta1: Number = 0.9,
        beta2: Number = 0.999,
        eps: Number = 1e-8,
        weight_decay: Number = 0.01,
        **options: Any,
    ) -> None:
        super().__init__(parameters, lr, beta1, beta2, eps, weight_decay, **options)


class LAMB(AdamW):
    """`AdamW`, with each parameter's step `u` scaled by `min(norm(w), max_weight_norm) / norm(u)`.

    That ratio is 1 if any of the three is 0. `max_weight_norm` is a keyword argument, by default infinite. The
    norms span all the shards and groups of a parameter.
    """

    norms = 2
    _OPTIONS: ClassVar[Settings] = {**AdamW._OPTIONS, "max_weight_norm": math.inf}

    def _move(self, parameter: Parameter, direction: Tensor, settings: Settings) -> None:
        norms = parameter.squared_norm(parameter.weight), parameter.squared_norm(direction)
        var_updates.adam_var_update(
            parameter.weight, direction, *norms, settings["lr"], settings["max_weight_norm"]
        )


class AdaMax(Adam):
    """`Adam` with `v = max(beta2 * v, abs(grad))` and the step `lr * m / (v + eps)`."""

    @staticmethod
    def _direction(weight: Tensor, grad: Tensor, state: Mapping[str, Tensor], settings: Settings) -> Tensor:
        beta1, decay, eps = settings["beta1"], settings["weight_decay"], settings["eps"]
        m = var_updates.accumulate_moving_average_(state["first_order"], grad, beta1)
        v = state["second_order"]
        peak = ops.maximum(cast_if_needed(v, grad.dtype) * settings["beta2"], ops.abs(grad))
        var_updates.copy_var_update_(v, cast_if_needed(peak, v.dtype))
        m = cast_if_needed(m, grad.dtype)
        if "step" in state:
            return var_updates.adamax_updater(m, peak, weight, state["step"], decay, beta1, eps)
        return ops.scaled_add(m / (peak + eps), weight, b=decay)


def _float32(value: Number) -> Number:
    return cast_if_needed(value, popxl.float32).reshape_(()) if isinstance(value, Tensor) else value


class AdamOptimizerStep(Module):
    """A step of AdamW for one variable. Its named inputs are `first_order`, `second_order` and `step`."""

    @portable()
    def build(
        self,
        var: TensorByRef,
        grad: Tensor,
        replica_grouping: ReplicaGrouping | None = None,
        *,
        lr: Number,
        beta1: Number = 0.9,
        beta2: Number = 0.999,
        eps: Number = 1e-5,
        weight_decay: Number = 0.01,
        first_order_dtype: popxl.dtype = popxl.float16,
        bias_correction: bool = True,
        loss_scaling: Number = 1,
        global_norm: Tensor | None = None,
        global_norm_max: Number | None = None,
        master_weights: bool = False,
    ) -> None:
        """Overwrite `var`. Each hyperparameter is a number or a tensor.

        The gradient is divided by `loss_scaling`, and scaled down if `global_norm` exceeds `global_norm_max`. The
        moments have the `replica_grouping`, and are sharded if `var` is. So is the float32 input `master`, which a
        16-bit `var` gets with `master_weights`.
        """
        if global_norm is not None and global_norm_max is None:
            raise AssertionError("clipping by `global_norm` needs a `global_norm_max`")
        layout, state = Layout.of(var, replica_grouping), {}
        for name, dtype in (("first_order", first_order_dtype), ("second_order", popxl.float32)):
            state[name] = self.add_variable_factory(layout.filled(name, dtype))
        if bias_correction:
            state["step"] = self.add_variable_factory(scalar_factory("step", 0))
        if master_weights and needs_master(var.dtype):
            state[MASTER] = self.add_variable_factory(layout.filled(MASTER, popxl.float32))
        with popxl.in_sequence(), popxl.editing.lasting_writes("the optimiser step"):
            scale = 1 / _float32(loss_scaling)
            if global_norm is not None and global_norm_max is not None:
                excess = _float32(global_norm) / _float32(global_norm_max)
                scale = scale / (ops.clip(excess, 1) if isinstance(excess, Tensor) else max(excess, 1))
            if isinstance(scale, Tensor) or scale != 1:
                grad = cast_if_needed(grad, popxl.float32) * scale
            settings = {"beta1": beta1, "beta2": beta2, "eps": eps, "weight_decay": weight_decay}
            with updating(var, state.get(MASTER)) as weight:
                ops.scaled_add_(weight, _adam_direction(weight, grad, state, settings), b=-_float32(lr))
