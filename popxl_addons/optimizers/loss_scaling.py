"""Loss scales that follow the sizes of the gradients."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl.compiler import Numerics
from popxl.extending import as_int
from popxl.ops.collectives import replicated_all_reduce
from popxl.ops.composite import scalar
from popxl.ops.var_updates import copy_var_update_
from popxl_addons._shared import place_of
from popxl_addons.optimizers.parameter import Parameter, total_on
from popxl_addons.optimizers.settings import Number, Settings, checked_constant, checked_number

_LARGEST = float(np.finfo(np.float32).max)
_LARGEST_HALF = float(np.finfo(np.float16).max)
_FACTOR_LIMIT = 2.0**64  # so that no run of batches takes an automatic scale to 0 or infinity

# The keys of the optimiser's state.
SCALE, FACTOR = "defaults.loss_scaling", "loss_scaler.factor"
STREAK, SKIPPED, UPDATES = "loss_scaler.good_steps", "loss_scaler.skipped_steps", "loss_scaler.updates"

_State: TypeAlias = Mapping[str, tuple[int, popxl.dtype]]  # each scalar's first value


def _overflowed(parameters: Sequence[Parameter], skipped: Tensor, ipu: int) -> Tensor:
    """Whether a gradient holds an infinity or NaN on any replica. If so, the step is counted as skipped."""
    counts = [(p.local_overflows(), p.ipu) for p in parameters]
    overflowed = ops.cast(replicated_all_reduce(total_on(ipu, counts)), popxl.bool)
    ops.add_(skipped, ops.cast(overflowed, skipped.dtype))
    return overflowed


def _check_period(name: str, value: int) -> None:
    if not 1 <= as_int(value, name) < 2**32:
        raise ValueError(f"{name} must be from 1 to 2**32 - 1, not {value}")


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

    STATE: ClassVar[_State] = {STREAK: (0, popxl.uint32), SKIPPED: (0, popxl.uint32)}

    def __post_init__(self) -> None:
        for name in ("initial_scale", "growth_factor", "backoff_factor", "min_scale"):
            checked_constant(name, getattr(self, name))
        _check_period("growth_interval", self.growth_interval)
        if self.initial_scale < self.min_scale:
            raise ValueError(f"initial_scale, {self.initial_scale}, is below min_scale, {self.min_scale}")

    def adjust(self, parameters: Sequence[Parameter], state: Mapping[str, Tensor]) -> Tensor:
        """Overwrite the scale and the counts of steps. Returns whether the gradients are finite on all replicas."""
        scale, streak, skipped = state[SCALE], state[STREAK], state[SKIPPED]
        if Numerics.of(scale.ir.options).overflow == "saturate":
            warnings.warn(
                'dynamic loss scaling cannot see a float16 overflow while debug.nanOverflowMode is "false", which '
                'saturates it. Set that to "true", or use a fixed scale',
                RuntimeWarning,
                stacklevel=3,
            )
        ipu, _ = place_of(scale, streak, skipped)
        with popxl.ipu(ipu):
            zero, one, interval = (popxl.constant(n, streak.dtype) for n in (0, 1, self.growth_interval))
            overflowed = _overflowed(parameters, skipped, ipu)
            longer = ops.where(overflowed, zero, streak + one)
            grows = ops.logical_not(ops.greater(interval, longer))
            has_room = ops.greater(popxl.constant(_LARGEST / self.growth_factor, scale.dtype), scale)
            growth, same = (popxl.constant(n, scale.dtype) for n in (self.growth_factor, 1))
            raised = scale * ops.where(ops.logical_and(grows, has_room), growth, same)
            lowered = ops.clip(scale * self.backoff_factor, self.min_scale)
            copy_var_update_(scale, ops.where(overflowed, lowered, raised))
            copy_var_update_(streak, ops.where(grows, zero, longer))
            return ops.logical_not(overflowed)


class LargeGradients(NamedTuple):
    """How many of the tracked gradient elements of one batch exceed the edge, on this replica.

    Attributes:
        counts: Float32 scalars that add up to that number, each with its IPU.
        total: How many elements are tracked.
    """

    counts: Sequence[tuple[Tensor, int]]
    total: int


@dataclass(frozen=True)
class AutomaticLossScaling:
    """As a `StepPlan`'s `loss_scaling`, it multiplies the optimiser's scale by a factor that starts at 1.

    The factor halves if too many elements of the float16 gradients are large, and otherwise doubles. An update
    whose gradients hold an infinity or NaN is skipped, and counts as having too many.

    Attributes:
        bin_edge: An element is large if its magnitude exceeds this fraction of 65504.
        threshold: The share of the elements that may be large, over all micro-batches and replicas of an update.
        update_period: Only each so-manyth update changes the factor.
        tracked: `"all"` gradients of the backward pass, those that `"products"` and convolutions give, or the
            names of the model's results, inputs and weights whose gradients count.
    """

    bin_edge: float = 0.125
    threshold: float = 1e-7
    update_period: int = 1
    tracked: Literal["all", "products"] | Collection[str] = "all"

    STATE: ClassVar[_State] = {
        FACTOR: (1, popxl.float32),
        UPDATES: (0, popxl.uint32),
        SKIPPED: (0, popxl.uint32),
    }

    def __post_init__(self) -> None:
        checked_constant("bin_edge", self.bin_edge)
        checked_constant("threshold", self.threshold)
        _check_period("update_period", self.update_period)
        if not self.names and self.tracked not in ("all", "products"):
            raise ValueError(f'tracked must be "all", "products" or a list of names, not {self.tracked!r}')

    @property
    def names(self) -> tuple[str, ...]:
        """The tensors that `tracked` lists, if it is a list."""
        return () if isinstance(self.tracked, str) else tuple(self.tracked)

    def count_large(self, gradient: Tensor) -> Tensor:
        """The float32 count of the elements beyond the edge, NaNs among them."""
        edge = popxl.constant(_LARGEST_HALF * self.bin_edge, popxl.float32)
        is_small = ops.greater_equal(edge, ops.abs(ops.cast(gradient, popxl.float32)))
        return ops.sum(ops.cast(ops.logical_not(is_small), popxl.float32))

    def adjust(
        self,
        parameters: Sequence[Parameter],
        state: Mapping[str, Tensor],
        large: LargeGradients,
        loss_dtype: popxl.dtype,
    ) -> Tensor:
        """Overwrite the factor and the counts of steps. Returns whether the gradients are finite on all replicas."""
        factor, updates = state[FACTOR], state[UPDATES]
        ipu, _ = place_of(state[SCALE], factor)
        allowed = math.floor(round(self.threshold * large.total * factor.ir.replication_factor, 6))
        largest = _LARGEST_HALF if loss_dtype is popxl.float16 else _LARGEST
        with popxl.ipu(ipu):
            overflowed = _overflowed(parameters, state[SKIPPED], ipu)
            count = replicated_all_reduce(total_on(ipu, large.counts))
            halves = ops.logical_or(overflowed, ops.greater(count, scalar(allowed, count)))
            # The scale is the loss's gradient, so it must stay within the loss's dtype.
            is_full = ops.greater(ops.abs(state[SCALE] * factor), scalar(largest / 2, factor))
            changed = ops.where(halves, factor * 0.5, ops.where(is_full, factor, factor * 2))
            is_due = ops.equal(updates, scalar(self.update_period - 1, updates))
            changed = ops.clip(changed, 1 / _FACTOR_LIMIT, _FACTOR_LIMIT)
            copy_var_update_(factor, ops.where(is_due, changed, factor))
            copy_var_update_(updates, ops.where(is_due, scalar(0, updates), updates + 1))
            return ops.logical_not(overflowed)


Scaler: TypeAlias = DynamicLossScaling | AutomaticLossScaling
LossScaling: TypeAlias = Number | Literal["dynamic"] | Scaler


def checked_loss_scaling(value: object) -> Number | Scaler:
    """A fixed scale, or the rule of one that changes."""
    if isinstance(value, str):
        if value != "dynamic":
            raise ValueError(
                f'loss_scaling must be a number, "dynamic" or a DynamicLossScaling, not {value!r}'
            )
        return DynamicLossScaling()
    return value if isinstance(value, Scaler) else checked_number("loss_scaling", value)


def refuse_other_scales(changes: Iterable[Settings]) -> None:
    """With a scale that changes, no parameter or step may have its own."""
    if any("loss_scaling" in settings for settings in changes):
        raise ValueError(
            "a dynamic loss scale holds for every gradient, so no other loss_scaling can be given"
        )
