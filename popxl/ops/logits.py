"""Ops on unnormalised log-probabilities. They stay accurate where a softmax would underflow."""

from __future__ import annotations

from popxl import dtypes, ops
from popxl._ir import Family, Tensor
from popxl.dtype_sets import FLOATS
from popxl.ops.checks import check_axis, check_dtype, elementwise_spec
from popxl.ops.composite import in_float32, keep_where, scalar
from popxl.ops.define import Result, op
from popxl.ops.losses import LabelledRows, checked_ignore_index, checked_labels, label_bounds, loss_spec

__all__ = ["cross_entropy", "log_softmax"]


def _peak_and_log_sum(t: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Two terms whose sum is the logsumexp. Adding them would lose the second beside a large first."""
    peak = ops.max(t, axis, keepdims=True)
    return peak, ops.log(ops.sum(ops.exp(t - peak), axis, keepdims=True))


@op(family=Family.SOFTMAX)
def log_softmax(t: Tensor, axis: int = -1) -> Result:
    """The logarithm of the softmax over `axis` alone, as PyTorch's. `softmax` takes in the later axes too."""
    return Result(elementwise_spec(FLOATS, t), axis=check_axis(axis, t.rank))


@log_softmax.expansion
@in_float32
def _(t: Tensor, axis: int) -> Tensor:
    peak, log_sum = _peak_and_log_sum(t, axis)
    return t - peak - log_sum


log_softmax.gradient(in_float32(lambda g, y, axis: g - ops.exp(y) * ops.sum(g, axis, keepdims=True)))


@op()
def cross_entropy(
    logits: Tensor, labels: Tensor, ignore_index: int | None = None, reduction: str = "mean"
) -> Result:
    """The loss of integer labels given logits, whose **last** axis holds the classes.

    `reduction` is `"mean"`, `"sum"` or `"none"`. Items labelled `ignore_index` count for nothing, as in
    `nll_loss`. Any other label that names no class stops the run.
    """
    check_dtype(logits, FLOATS, "logits")
    spec = loss_spec(logits, labels, reduction)
    return Result(spec, ignore_index=checked_ignore_index(ignore_index, logits, labels), reduction=reduction)


cross_entropy.bounds(lambda logits, labels, ignore_index: label_bounds(logits, labels, ignore_index))


def _names_a_class(items: LabelledRows, logits: Tensor) -> Tensor:
    labels = ops.cast(items.column(items.labels), dtypes.uint64)  # negative ones become huge
    return ops.less(labels, scalar(logits.shape[-1], labels))


@cross_entropy.expansion
@in_float32
def _(logits: Tensor, labels: Tensor, ignore_index: int | None, reduction: str) -> Tensor:
    items = LabelledRows(labels, ignore_index, reduction)
    peak, log_sum = _peak_and_log_sum(logits, -1)
    losses = peak - items.column(items.at_labels(logits)) + log_sum
    return items.reduced(keep_where(_names_a_class(items, logits), losses).reshape_(labels.shape))


@cross_entropy.gradient
@in_float32
def _(g: Tensor, logits: Tensor, labels: Tensor, ignore_index: int | None, reduction: str) -> Tensor:
    items = LabelledRows(checked_labels(logits, labels, ignore_index), ignore_index, reduction)
    error = ops.softmax(logits, -1) - ops.cast(items.one_hot(logits.shape[-1]), logits.dtype)
    return items.masked(keep_where(_names_a_class(items, logits), error * items.column(items.averaged(g))))
