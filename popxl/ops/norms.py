"""Normalisation. Each gradient is one op that recomputes the statistics, so a back end can take it whole."""

from __future__ import annotations

import math
from collections.abc import Sequence

from popxl import ops
from popxl._base.arguments import Shape, as_int
from popxl._ir import Family, Tensor, TensorSpec
from popxl._ir.context import get_ir
from popxl.dtype_sets import FLOATS
from popxl.errors import ShapeError
from popxl.ops.checks import as_number, common_dtype
from popxl.ops.composite import in_float32
from popxl.ops.define import Result, multi_op, op
from popxl.ops.standardise import inverse_std, moments, standardise, standardise_grad, without_components
from popxl.ops.utils import widened

__all__ = ["batch_norm_inference", "batch_norm_training", "group_norm", "layer_norm", "rms_norm"]


def _check_parameters(t: Tensor, axis: int, may_be_wider: bool = False, **parameters: Tensor) -> None:
    """Each parameter has an element per position along `axis`, which is 1 or -1."""
    dtype = common_dtype(parameters.values(), FLOATS)
    if not (may_be_wider and dtype is t.dtype.compute_dtype and t.dtype in FLOATS):
        common_dtype((t, *parameters.values()), FLOATS)
    least_rank, where = (2, "axis 1") if axis == 1 else (1, "the last axis")
    if t.rank < least_rank:
        raise ShapeError(f"`t` needs a rank of at least {least_rank}, but has the shape {t.shape}")
    for name, parameter in parameters.items():
        if parameter.shape != (t.shape[axis],):
            raise ShapeError(
                f"`{name}` must have the shape {(t.shape[axis],)}, to match {where} of {t.shape}, "
                f"but has {parameter.shape}"
            )


def per_channel(parameter: Tensor, t: Tensor) -> Tensor:
    """A vector, shaped to broadcast along axis 1 of `t`."""
    return parameter.reshape_(parameter.shape + (1,) * (t.rank - 2))


def _other_axes(t: Tensor) -> Shape:
    """All but the channels."""
    return (0, *range(2, t.rank))


def _groups_are_strided(num_groups: int) -> bool:
    return num_groups > 1 and get_ir().options.groupNormStridedChannelGrouping


def _as_rows(t: Tensor, num_groups: int) -> Tensor:
    """A row for each group of each sample."""
    batch, members, rest = t.shape[0], t.shape[1] // num_groups, math.prod(t.shape[2:])
    if _groups_are_strided(num_groups):
        t = ops.transpose(t.reshape_((batch, members, num_groups, rest)), (0, 2, 1, 3))
    return t.reshape_((batch * num_groups, members * rest))


def _from_rows(rows: Tensor, shape: Shape, num_groups: int) -> Tensor:
    if _groups_are_strided(num_groups):
        grouped = rows.reshape_((shape[0], num_groups, shape[1] // num_groups, math.prod(shape[2:])))
        rows = ops.transpose(grouped, (0, 2, 1, 3))
    return rows.reshape_(shape)


def _grouped(t: Tensor, weight: Tensor, bias: Tensor, num_groups: int, eps: float) -> Result:
    _check_parameters(t, 1, weight=weight, bias=bias)
    if num_groups < 1 or t.shape[1] % num_groups:
        raise ShapeError(f"the {t.shape[1]} channels of {t.shape} do not divide into {num_groups} groups")
    return Result(t.spec, num_groups=num_groups, eps=float(as_number(eps, "eps")))


@op(family=Family.NORM)
def group_norm(t: Tensor, weight: Tensor, bias: Tensor, num_groups: int, eps: float = 1e-5) -> Result:
    """Normalise each sample of `t`, `(N, C, ...)`, within groups of neighbouring channels, as PyTorch does.

    `weight` and `bias` have the shape `(C,)`. With `ir.options.groupNormStridedChannelGrouping`, channel `c`
    is in group `c % num_groups`.
    """
    return _grouped(t, weight, bias, as_int(num_groups, "num_groups"), eps)


@op(family=Family.NORM)
def layer_norm(t: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Result:
    """`group_norm` with one group. It matches PyTorch's layer norm **only at rank 2**, so flatten to that."""
    return _grouped(t, weight, bias, 1, eps)


@multi_op(gradient_of=group_norm.kind)
def group_norm_grad(t: Tensor, weight: Tensor, dy: Tensor, num_groups: int, eps: float) -> Result:
    """The gradient of `group_norm`."""
    return Result((t.spec, weight.spec, weight.spec), num_groups=num_groups, eps=eps)


@group_norm.expansion
@layer_norm.expansion
@in_float32
def _(t: Tensor, weight: Tensor, bias: Tensor, num_groups: int, eps: float) -> Tensor:
    z = _from_rows(standardise(_as_rows(t, num_groups), eps, centred=True), t.shape, num_groups)
    return z * per_channel(weight, t) + per_channel(bias, t)


@group_norm.gradient
@layer_norm.gradient
def _(g: Tensor, t: Tensor, weight: Tensor, num_groups: int, eps: float) -> dict[str, Tensor]:
    return dict(zip(("t", "weight", "bias"), group_norm_grad(t, weight, g, num_groups, eps), strict=True))


@group_norm_grad.expansion
@in_float32
def _(t: Tensor, weight: Tensor, dy: Tensor, num_groups: int, eps: float) -> Sequence[Tensor]:
    rows, dz = _as_rows(t, num_groups), _as_rows(dy * per_channel(weight, t), num_groups)
    dt = _from_rows(standardise_grad(rows, dz, eps, centred=True), t.shape, num_groups)
    z = _from_rows(standardise(rows, eps, centred=True), t.shape, num_groups)
    return dt, ops.sum(dy * z, _other_axes(t)), ops.sum(dy, _other_axes(t))


@op(family=Family.NORM)
def rms_norm(t: Tensor, weight: Tensor, eps: float = 1e-5) -> Result:
    """`t / sqrt(mean(t * t) + eps) * weight` along the **last** axis, at any rank."""
    _check_parameters(t, -1, weight=weight)
    return Result(t.spec, eps=float(as_number(eps, "eps")))


@multi_op(gradient_of=rms_norm.kind)
def rms_norm_grad(t: Tensor, weight: Tensor, dy: Tensor, eps: float) -> Result:
    """The gradient of `rms_norm`."""
    return Result((t.spec, weight.spec), eps=eps)


rms_norm.expansion(in_float32(lambda t, weight, eps: standardise(t, eps, centred=False) * weight))


@rms_norm.gradient
def _(g: Tensor, t: Tensor, weight: Tensor, eps: float) -> dict[str, Tensor]:
    return dict(zip(("t", "weight"), rms_norm_grad(t, weight, g, eps), strict=True))


@rms_norm_grad.expansion
@in_float32
def _(t: Tensor, weight: Tensor, dy: Tensor, eps: float) -> Sequence[Tensor]:
    dt = standardise_grad(t, dy * weight, eps, centred=False)
    return dt, ops.sum(dy * standardise(t, eps, centred=False), range(t.rank - 1))


@op(family=Family.NORM)
def batch_norm_inference(
    t: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
) -> Result:
    """`(t - mean) / sqrt(var + epsilon) * scale + bias`, with the parameters along axis 1.

    For a 16-bit `t`, the four may all be float32.
    Nothing is updated, so `momentum` is unused. Detach `mean` and `var` if they must get no gradient.
    """
    _check_parameters(t, 1, may_be_wider=True, scale=scale, bias=bias, mean=mean, var=var)
    return Result(t.spec, epsilon=float(as_number(epsilon, "epsilon")))


@multi_op(gradient_of=batch_norm_inference.kind)
def batch_norm_inference_grad(
    t: Tensor, scale: Tensor, mean: Tensor, var: Tensor, dy: Tensor, epsilon: float
) -> Result:
    """The gradient of `batch_norm_inference`."""
    return Result((t.spec, scale.spec, scale.spec), epsilon=epsilon)


@batch_norm_inference.expansion
@in_float32
def _(t: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, epsilon: float) -> Tensor:
    factor = scale * inverse_std(var, epsilon)
    return (t - per_channel(mean, t)) * per_channel(factor, t) + per_channel(bias, t)


@batch_norm_inference.gradient
def _(g: Tensor, t: Tensor, scale: Tensor, mean: Tensor, var: Tensor, epsilon: float) -> dict[str, Tensor]:
    dt, dscale, dbias = batch_norm_inference_grad(t, scale, mean, var, g, epsilon)
    factor = inverse_std(widened(var), epsilon)
    slope = -widened(scale) * factor
    dmean, dvar = widened(dbias) * slope, widened(dscale) * slope * factor / 2
    return {"t": dt, "scale": dscale, "bias": dbias, "mean": dmean, "var": dvar}


@batch_norm_inference_grad.expansion
@in_float32
def _(t: Tensor, scale: Tensor, mean: Tensor, var: Tensor, dy: Tensor, epsilon: float) -> Sequence[Tensor]:
    factor, axes = inverse_std(var, epsilon), _other_axes(t)
    dscale = ops.sum(dy * (t - per_channel(mean, t)), axes) * factor
    return dy * per_channel(scale * factor, t), dscale, ops.sum(dy, axes)


@multi_op(family=Family.NORM)
def batch_norm_training(t: Tensor, scale: Tensor, bias: Tensor, epsilon: float = 1e-5) -> Result:
    """`batch_norm_inference` with the batch's own statistics. Returns `(y, mean, var)`.

    `var` is the biased variance. Keep running averages of the two for inference. Each replica sees only its
    own batch. The statistics have the dtype of `scale` and `bias`. For a 16-bit `t` that may be float32, which
    holds the variance of any such `t`.
    """
    _check_parameters(t, 1, may_be_wider=True, scale=scale, bias=bias)
    statistic = TensorSpec(scale.shape, scale.dtype)
    return Result((t.spec, statistic, statistic), epsilon=float(as_number(epsilon, "epsilon")))


@multi_op(gradient_of=batch_norm_training.kind)
def batch_norm_training_grad(
    t: Tensor, scale: Tensor, dy: Tensor, dmean: Tensor, dvar: Tensor, epsilon: float
) -> Result:
    """The gradient of `batch_norm_training`."""
    return Result((t.spec, scale.spec, scale.spec), epsilon=epsilon)


@batch_norm_training.expansion
@in_float32
def _(t: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> Sequence[Tensor]:
    deviation, mean, variance = moments(t, _other_axes(t))
    y = deviation * (inverse_std(variance, epsilon) * per_channel(scale, t)) + per_channel(bias, t)
    return y, mean.flatten_(), variance.flatten_()


@batch_norm_training.gradient
def _(g: tuple[Tensor, Tensor, Tensor], t: Tensor, scale: Tensor, epsilon: float) -> dict[str, Tensor]:
    return dict(zip(("t", "scale", "bias"), batch_norm_training_grad(t, scale, *g, epsilon), strict=True))


@batch_norm_training_grad.expansion
@in_float32
def _(t: Tensor, scale: Tensor, dy: Tensor, dmean: Tensor, dvar: Tensor, epsilon: float) -> Sequence[Tensor]:
    axes = _other_axes(t)
    deviation, _, variance = moments(t, axes)
    factor, count = inverse_std(variance, epsilon), math.prod(t.shape[axis] for axis in axes)
    z = deviation * factor
    through_y = without_components(dy, z, axes) * (factor * per_channel(scale, t))
    through_statistics = per_channel(dmean / count, t) + deviation * per_channel(2 * dvar / count, t)
    return through_y + through_statistics, ops.sum(dy * z, axes), ops.sum(dy, axes)
