"""The five optimisers. An argument that is None takes its default, which is torch's if torch has one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch

from poptorch._logging import logger
from poptorch.optim.base import Optimizer
from popxl_addons.optimizers.settings import checked_constant

MAX_WEIGHT_NORM = 65500.0
IGNORED_VELOCITY_SCALING = "velocity_scaling is ignored without use_combined_accum=True"


def _arguments(scope: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's hyperparameters, from its `locals()`."""
    return {name: value for name, value in scope.items() if name not in ("self", "params", "__class__")}


class SGD(Optimizer, torch.optim.SGD):  # type: ignore[misc]
    """`torch.optim.SGD`, except that on the device every step is dampened, with or without momentum.

    `loss_scaling` multiplies the loss, and `max_grad_norm` clips the unscaled gradients by their joint norm. With
    `use_combined_accum`, the velocity is held times `velocity_scaling`.
    """

    _GROUP_EXTRAS: ClassVar[Mapping[str, float]] = {"velocity_scaling": 1.0}

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        momentum: float | None = None,
        dampening: float | None = None,
        weight_decay: float | None = None,
        nesterov: bool | None = None,
        maximize: bool | None = None,
        foreach: bool | None = None,
        differentiable: bool | None = None,
        loss_scaling: float | None = None,
        velocity_scaling: float | None = None,
        use_combined_accum: bool | None = None,
        accum_type: torch.dtype | None = None,
        velocity_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, _arguments(locals()))
        if velocity_scaling is not None and not use_combined_accum:
            logger.warning(IGNORED_VELOCITY_SCALING)


class Adam(Optimizer, torch.optim.Adam):  # type: ignore[misc]
    """`torch.optim.Adam`, with loss scaling, clipping and the dtypes of the accumulator and the moments."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool | None = None,
        foreach: bool | None = None,
        maximize: bool | None = None,
        capturable: bool | None = None,
        differentiable: bool | None = None,
        fused: bool | None = None,
        loss_scaling: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, _arguments(locals()))


class AdamW(Optimizer, torch.optim.AdamW):  # type: ignore[misc]
    """`torch.optim.AdamW`, extended as `Adam` is. As on IPUs, it corrects the bias whatever `bias_correction` says."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        amsgrad: bool | None = None,
        maximize: bool | None = None,
        foreach: bool | None = None,
        capturable: bool | None = None,
        differentiable: bool | None = None,
        fused: bool | None = None,
        loss_scaling: float | None = None,
        bias_correction: bool | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, _arguments(locals()))


class RMSprop(Optimizer, torch.optim.RMSprop):  # type: ignore[misc]
    """`torch.optim.RMSprop` or, on the device and with `use_tf_variant`, TensorFlow's.

    The first-order dtype is that of `Accl1___`, the mean square, and the second that of `Accl2___`, the mean.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | None = None,
        alpha: float | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        momentum: float | None = None,
        centered: bool | None = None,
        foreach: bool | None = None,
        maximize: bool | None = None,
        differentiable: bool | None = None,
        loss_scaling: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
        use_tf_variant: bool | None = None,
    ) -> None:
        super().__init__(params, _arguments(locals()))


class LAMB(Optimizer, torch.optim.Optimizer):  # type: ignore[misc]
    """AdamW's step `u`, scaled for each tensor by `min(norm(w), max_weight_norm) / norm(u)`, or 1 if either is 0."""

    _GROUP_EXTRAS: ClassVar[Mapping[str, float]] = {"max_weight_norm": MAX_WEIGHT_NORM}
    bias_correction: bool

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
        bias_correction: bool | None = None,
        loss_scaling: float | None = None,
        max_weight_norm: float | None = None,
        accum_type: torch.dtype | None = None,
        first_order_momentum_accum_type: torch.dtype | None = None,
        second_order_momentum_accum_type: torch.dtype | None = None,
    ) -> None:
        super().__init__(params, _arguments(locals()))

    def _construct(self, params: Iterable[Any], settings: dict[str, Any]) -> None:
        defaults: dict[str, Any] = {
            "lr": 1e-3,
            "betas": (0.9, 0.999),
            "eps": 1e-8,
            "weight_decay": 0.01,
            **settings,
        }
        numbers = defaults | dict(zip(("beta1", "beta2"), defaults["betas"], strict=True))
        for name in ("lr", "beta1", "beta2", "eps", "weight_decay"):
            checked_constant(name, float(numbers[name]))
        torch.optim.Optimizer.__init__(self, params, defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One eager update from each parameter's `grad`. Returns the closure's loss."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.grad is not None:
                        self._update(weight, weight.grad, group)
        return loss

    def _update(self, weight: torch.Tensor, grad: torch.Tensor, group: Mapping[str, Any]) -> None:
        wide = torch.promote_types(weight.dtype, torch.float32)  # eps is 0 in float16
        state, (beta1, beta2), w, g = self.state[weight], group["betas"], weight.to(wide), grad.to(wide)
        step = state["step"] = state.get("step", 0) + 1
        m = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * g
        v = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * g * g
        if self.bias_correction:
            m, v = m / (1 - beta1**step), v / (1 - beta2**step)
        direction = m / (v.sqrt() + group["eps"]) + group["weight_decay"] * w
        size, length = w.norm().clamp(max=group["max_weight_norm"]), direction.norm()
        weight.copy_(w - group["lr"] * (size / length if size and length else 1) * direction)
