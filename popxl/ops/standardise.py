"""What the norms are made of: elements brought to zero mean and unit variance, and the gradient of that."""

from __future__ import annotations

from popxl import ops
from popxl._base.arguments import Shape
from popxl._ir import Family, Tensor
from popxl.dtype_sets import FLOATS
from popxl.ops.checks import elementwise_spec
from popxl.ops.composite import in_float32
from popxl.ops.define import Result, op


def moments(t: Tensor, axes: Shape) -> tuple[Tensor, Tensor, Tensor]:
    """`t` less its mean, the mean and the biased variance, which keep their axes.

    They stay accurate when the mean dwarfs the spread.
    """
    rough = ops.mean(t, axes, keepdims=True)
    offset = t - rough
    rounding = ops.mean(offset, axes, keepdims=True)
    deviation = offset - rounding
    return deviation, rough + rounding, ops.mean(deviation * deviation, axes, keepdims=True)


def inverse_std(variance: Tensor, eps: float) -> Tensor:
    """The factor that brings a deviation to unit variance."""
    return 1 / ops.sqrt(variance + eps)


def without_components(g: Tensor, z: Tensor, axes: Shape, centred: bool = True) -> Tensor:
    """`g` less what standardising to `z` cancels: a change of scale and, if `centred`, a shift."""
    unscaled = g - z * ops.mean(g * z, axes, keepdims=True)
    return unscaled - ops.mean(g, axes, keepdims=True) if centred else unscaled


def _deviation_and_factor(t: Tensor, eps: float, centred: bool) -> tuple[Tensor, Tensor]:
    if not centred:
        return t, inverse_std(ops.mean(t * t, -1, keepdims=True), eps)
    deviation, _, variance = moments(t, (-1,))
    return deviation, inverse_std(variance, eps)


@op(family=Family.NORM)
def standardise(t: Tensor, eps: float, centred: bool) -> Result:
    """Each row along the last axis, less its mean if `centred`, over the root of its mean square plus `eps`."""
    return Result(elementwise_spec(FLOATS, t), eps=eps, centred=centred)


@op(gradient_of=standardise.kind)
def standardise_grad(t: Tensor, dy: Tensor, eps: float, centred: bool) -> Result:
    """The gradient of `standardise`."""
    return Result(elementwise_spec(FLOATS, t, dy), eps=eps, centred=centred)


@standardise.expansion
@in_float32
def _(t: Tensor, eps: float, centred: bool) -> Tensor:
    deviation, factor = _deviation_and_factor(t, eps, centred)
    return deviation * factor


standardise.gradient(lambda g, t, eps, centred: standardise_grad(t, g, eps, centred))


@standardise_grad.expansion
@in_float32
def _(t: Tensor, dy: Tensor, eps: float, centred: bool) -> Tensor:
    deviation, factor = _deviation_and_factor(t, eps, centred)
    return without_components(dy, deviation * factor, (-1,), centred) * factor
