"""A loss scale that follows the gradients' overflows."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl.compiler import Numerics
from popxl.extending import as_int
from popxl.ops.collectives import replicated_all_reduce
from popxl.ops.var_updates import copy_var_update_
from popxl_addons._shared import place_of
from popxl_addons.optimizers.parameter import Parameter, total_on
from popxl_addons.optimizers.settings import Number, checked_number

_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class DynamicLossScaling:
    """As `loss_scaling`, it skips each step whose gradients hold an infinity or NaN, and adjusts the scale.

    The rule and the defaults are those of `torch.amp.GradScaler`, which has no `min_scale`.

    Attributes:
        initial_scale: The scale of the first step.
        growth_factor: What multiplies the scale after `growth_interval` steps in a row that were not skipped.
        backoff_factor: What multiplies it after a skipped step.
        growth_interval: See `growth_factor`.
        min_scale: Where backing off stops, so that a run of bad batches cannot take the scale to 0.
    """

    initial_scale: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    min_scale: float = 2.0**-14

    def __post_init__(self) -> None:
        for name in ("initial_scale", "growth_factor", "backoff_factor", "min_scale"):
            if isinstance(checked_number(name, getattr(self, name)), Tensor):
                raise TypeError(f"{name} must be a number, not a tensor")
        if not 1 <= as_int(self.growth_interval, "growth_interval") < 2**32:
            raise ValueError(f"growth_interval must be from 1 to 2**32 - 1, not {self.growth_interval}")
        if self.initial_scale < self.min_scale:
            raise ValueError(f"initial_scale, {self.initial_scale}, is below min_scale, {self.min_scale}")

    def adjust(
        self, parameters: Sequence[Parameter], scale: Tensor, streak: Tensor, skipped: Tensor
    ) -> Tensor:
        """Overwrite the scale and the counts of steps. Returns whether the gradients are finite on all replicas."""
        if Numerics.of(scale.ir.options).overflow == "saturate":
            warnings.warn(
                'dynamic loss scaling cannot see a float16 overflow while debug.nanOverflowMode is "false", which '
                'saturates it. Set that to "true", or use a fixed scale',
                RuntimeWarning,
                stacklevel=3,
            )
        ipu, _ = place_of(scale, streak, skipped)
        counts = [(p.local_overflows(), p.ipu) for p in parameters]
        with popxl.ipu(ipu):
            zero, one, interval = (popxl.constant(n, streak.dtype) for n in (0, 1, self.growth_interval))
            overflowed = ops.cast(replicated_all_reduce(total_on(ipu, counts)), popxl.bool)
            longer = ops.where(overflowed, zero, streak + one)
            grows = ops.logical_not(ops.greater(interval, longer))
            has_room = ops.greater(popxl.constant(_LARGEST / self.growth_factor, scale.dtype), scale)
            growth, same = (popxl.constant(n, scale.dtype) for n in (self.growth_factor, 1))
            raised = scale * ops.where(ops.logical_and(grows, has_room), growth, same)
            lowered = ops.clip(scale * self.backoff_factor, self.min_scale)
            copy_var_update_(scale, ops.where(overflowed, lowered, raised))
            copy_var_update_(streak, ops.where(grows, zero, longer))
            ops.add_(skipped, ops.cast(overflowed, skipped.dtype))
            return ops.logical_not(overflowed)


LossScaling: TypeAlias = Number | Literal["dynamic"] | DynamicLossScaling


def checked_loss_scaling(value: object) -> Number | DynamicLossScaling:
    """A fixed scale, or the settings of a dynamic one."""
    if isinstance(value, str):
        if value != "dynamic":
            raise ValueError(
                f'loss_scaling must be a number, "dynamic" or a DynamicLossScaling, not {value!r}'
            )
        return DynamicLossScaling()
    return value if isinstance(value, DynamicLossScaling) else checked_number("loss_scaling", value)
