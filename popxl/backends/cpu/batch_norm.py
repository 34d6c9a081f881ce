"""Batch norm in training as two passes each way: one kernel for all its sums, and a map that fuses with others."""

from __future__ import annotations

import math
from collections.abc import Sequence

from popxl import dtypes
from popxl._ir import Rule, Tensor, TensorSpec, View
from popxl.backends.cpu.kernel_call import VECTOR_FLOATS, Kernel, KernelCall, OwnExpansion
from popxl.backends.cpu.sliding_windows import channels_moved_last
from popxl.compiler import Instruction
from popxl.compiler.target import OpQuery
from popxl.ops.define import Result, multi_op
from popxl.ops.norms import batch_norm_training, batch_norm_training_grad, per_channel
from popxl.ops.standardise import inverse_std
from popxl.ops.utils import widened

_LEAST_CHANNELS = 8  # fewer leave most of a vector empty, and plain sums are faster


@multi_op()
def channel_moments(ts: Sequence[Tensor]) -> Result:
    """For each channel of `t`, in float32: the mean, what rounding took from it, and the biased variance.

    `ts` is `t` and perhaps `dy`, which adds the sums of `dy` and of `dy * (t - mean)`.
    """
    return Result((TensorSpec(ts[0].shape[1:2], dtypes.float32),) * (1 + 2 * len(ts)))


def _forward(t: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> Sequence[Tensor]:
    mean, rest, variance = channel_moments([t])
    slope = widened(scale) * inverse_std(variance, epsilon)
    shift = widened(bias) - rest * slope
    y = (widened(t) - per_channel(mean, t)) * per_channel(slope, t) + per_channel(shift, t)
    return y, mean, variance


def _backward(
    t: Tensor, scale: Tensor, dy: Tensor, dmean: Tensor, dvar: Tensor, epsilon: float
) -> Sequence[Tensor]:
    mean, rest, variance, dbias, product = channel_moments([t, dy])
    factor, count = inverse_std(variance, epsilon), t.nelms // t.shape[1]
    gain, dscale = widened(scale) * factor, product * factor
    slope = (2 * widened(dvar) - dscale * factor * gain) / count
    shift = (widened(dmean) - dbias * gain) / count - rest * slope
    through_statistics = (widened(t) - per_channel(mean, t)) * per_channel(slope, t) + per_channel(shift, t)
    return through_statistics + widened(dy) * per_channel(gain, t), dscale, dbias


def _suits(query: OpQuery) -> bool:
    t = query.specs[0]
    is_image = len(t.shape) <= 5 and t.shape[1] >= _LEAST_CHANNELS and math.prod(t.shape) > 0
    return is_image and t.dtype in VECTOR_FLOATS


def _as_image(view: View) -> View:
    return channels_moved_last(view if len(view.shape) > 2 else view.reshape((*view.shape, 1)))


def _call(instruction: Instruction) -> KernelCall:
    return KernelCall("channel_moments", list(map(_as_image, instruction.named["ts"])), instruction.results)


BATCH_NORM_KERNELS = {channel_moments.kind: Kernel(_call)}
BATCH_NORM_EXPANSIONS = {
    batch_norm_training.kind: OwnExpansion(Rule(_forward), _suits),
    batch_norm_training_grad.kind: OwnExpansion(Rule(_backward), _suits),
}
