"""Fake quantisation, for training a model that will be quantised. A gradient passes where nothing is clipped."""

from __future__ import annotations

from typing import Any

from popxl import dtypes, ops
from popxl.importers.axes import moved, reshaped
from popxl.importers.torch.converters.registry import Call, Operand, as_tensor, converts
from popxl.ops.composite import scalar
from popxl.ops.utils import widened
from popxl.tensor import Tensor

_SMALLEST_SCALE = 6.1e-5


@converts("fake_quantize_per_tensor_affine_cachemask", values_only=True)
def _quantised(
    c: Call, t: Tensor, scale: Operand, zero: Operand, low: int, high: int, axis: int = 0
) -> tuple[Tensor, Tensor]:
    """The values, and which of them are not clipped."""
    t, is_fractional = widened(t), isinstance(zero, Tensor) and zero.dtype.is_floating_point
    step, offset = (as_tensor(v, t.dtype) for v in (scale, zero))
    step, offset = (reshaped(v, (v.nelms, *(1,) * t.rank)[: t.rank - axis]) for v in (step, offset))
    steps = t * (1 / step)
    levels = ops.round(steps + offset) if is_fractional else ops.round(steps) + offset
    clipped = ops.masked_fill(ops.clip(levels, low, high), ops.isnan(levels), low)
    return (clipped - offset) * step, ops.equal(levels, clipped)


@converts("fake_quantize_per_channel_affine_cachemask", values_only=True)
def _per_channel(c: Call, t: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int) -> Any:
    return _quantised(c, t, scale, zero, low, high, axis % t.rank)


def _switched(switch: Tensor, on: Tensor, off: Tensor) -> Tensor:
    return ops.where(as_tensor(reshaped(switch, ()), dtypes.bool), on, as_tensor(off, on.dtype))


@converts("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams", values_only=True)
def _quantised_if(c: Call, t: Tensor, scale: Tensor, zero: Tensor, switch: Tensor, *levels: int) -> Any:
    values, is_inside = _quantised(c, t, scale, zero, *levels)
    return _switched(switch, values, t), _switched(switch, is_inside, as_tensor(True, dtypes.bool))


def _scale_and_zero(least: Tensor, most: Tensor, low: int, high: int, symmetric: bool) -> list[Tensor]:
    """What maps a range, widened to hold 0, to the levels."""
    nought, half = scalar(0, least), (high - low) // 2
    least, most = ops.minimum(least, nought), ops.maximum(most, nought)
    scale = (most - least) / (high - low)
    is_flat = ops.isinf(1 / scale)
    zero = ops.masked_fill(ops.round(low - least / scale), is_flat, min(high, low, key=abs))
    if symmetric:
        has_both_signs = ops.less(least, nought) & ops.greater(most, nought)
        widest = ops.maximum(-least / (half + 1), most / half) * ((2 * half + 1) / (high - low))
        scale = ops.where(has_both_signs, widest, scale)
        zero = ops.masked_fill(zero, has_both_signs, round((low + high) / 2))
    return [ops.masked_fill(ops.clip(scale, _SMALLEST_SCALE), is_flat, 0.1), zero]


@converts("_fused_moving_avg_obs_fq_helper_functional")
def _observed_and_quantised(c: Call, t: Tensor, observes: Tensor, quantises: Tensor, *rest: Any) -> Any:
    least, most, scale, zero, rate, low, high, axis, per_channel, symmetric = rest
    axis = axis % t.rank if per_channel else 0
    rows = ops.detach(
        reshaped(moved(t, axis, 0), (t.shape[axis], -1)) if per_channel else reshaped(t, (1, -1))
    )

    def averaged(running: Tensor, seen: Tensor) -> Tensor:
        seen = reshaped(as_tensor(seen, running.dtype), running.shape)
        return _switched(
            observes, ops.where(ops.isinf(running), seen, running + (seen - running) * rate), running
        )

    least, most = averaged(least, ops.min(rows, 1)), averaged(most, ops.max(rows, 1))
    chosen = zip(_scale_and_zero(least, most, low, high, symmetric), (scale, zero), strict=True)
    scale, zero = (
        _switched(quantises, as_tensor(reshaped(new, old.shape), old.dtype), old) for new, old in chosen
    )
    values, is_inside = _quantised_if(c, ops.detach(t), scale, zero, quantises, low, high, axis)
    values = ops.detach(values)
    passed = ops.where(is_inside & ops.isfinite(t), widened(t - ops.detach(t)), scalar(0, values))
    return values + passed, is_inside, least, most, scale, zero
