"""Negative log-likelihood and cross-entropy losses. Classes lie on the last axis."""

from __future__ import annotations

import math

import numpy as np

from popxl import dtypes, ops
from popxl._base.arguments import as_int
from popxl._ir import Tensor, TensorSpec
from popxl._ir.tensor.base import as_constant
from popxl.dtype_sets import FLOATS, INTEGERS, REALS
from popxl.errors import ShapeError
from popxl.ops.activations import peak_and_log_sum
from popxl.ops.checks import as_number, check_choice, check_dtype
from popxl.ops.composite import in_float32, keep_where, scalar
from popxl.ops.define import Result, multi_op, op
from popxl.ops.index_checks import IndexBounds, check_indices
from popxl.ops.indexing import take_or_zero
from popxl.ops.utils import cast_if_needed, widened

__all__ = ["cross_entropy", "nll_loss", "nll_loss_with_softmax_grad"]

_SMALLEST_NORMAL_HALF = 6.104e-5
_LOSS_FLOOR, _GRADIENT_FLOOR = 1e-7, 1e-10

IGNORE_INDEX_ADVICE = "To leave items out, give them one label and name it, as in ignore_index=-100"


def _loss_spec(probs: Tensor, labels: Tensor, reduction: str, any_shape: bool = False) -> TensorSpec:
    """The type of a loss over these operands, which are checked. With `any_shape`, only the labels' number is."""
    check_choice(reduction, ("mean", "sum", "none"), "reduction")
    check_dtype(probs, FLOATS, "probs")
    check_dtype(labels, INTEGERS, "labels")
    if any_shape and probs.rank:
        if labels.nelms != (rows := math.prod(probs.shape[:-1])):
            raise ShapeError(
                f"there must be {rows} labels, one per row, but they have the shape {labels.shape}"
            )
    elif not probs.rank or labels.shape != probs.shape[:-1]:
        raise ShapeError(
            f"the labels must have the shape {probs.shape[:-1]}, one per row, not {labels.shape}"
        )
    return TensorSpec(labels.shape if reduction == "none" else (), probs.dtype)


def _as_label(ignore_index: int, labels: Tensor) -> int:
    """What `ignore_index` becomes in the labels' dtype. Unsigned labels hold -100 as their wrapped value."""
    limits = np.iinfo(labels.dtype.as_numpy())
    return int((ignore_index - limits.min) % 2**limits.bits + limits.min)


def _checked_ignore_index(ignore_index: int | None, probs: Tensor, labels: Tensor) -> int | None:
    """None, or a Python int that does not wrap onto a class."""
    if ignore_index is None:
        return None
    ignore_index = as_int(ignore_index, "ignore_index")
    label = _as_label(ignore_index, labels)
    if label != ignore_index and 0 <= label < probs.shape[-1]:
        raise ValueError(
            f"ignore_index={ignore_index} is {label} in {labels.dtype.name}, which names a class. "
            "Give the labels a wider dtype"
        )
    return ignore_index


def _label_bounds(probs: Tensor, labels: Tensor, ignore_index: int | None) -> IndexBounds:
    """The bounds of a loss's labels."""
    return IndexBounds(labels, probs.shape[-1], ignore_index, what="a label", advice=IGNORE_INDEX_ADVICE)


def _checked_labels(probs: Tensor, labels: Tensor, ignore_index: int | None) -> Tensor:
    """The labels for a loss's gradient, which may run although the loss itself is unused."""
    return check_indices(labels, probs.shape[-1], ignore_index, what="a label", advice=IGNORE_INDEX_ADVICE)


class _LabelledRows:
    """The rows of a batch, some of which may be ignored."""

    def __init__(self, labels: Tensor, ignore_index: int | None, reduction: str) -> None:
        self.labels, self.reduction = labels, reduction
        self.kept: Tensor | None = None
        if ignore_index is not None:
            self.kept = ~ops.equal(labels, scalar(_as_label(ignore_index, labels), labels))

    @staticmethod
    def column(per_item: Tensor) -> Tensor:
        """A value per item, shaped to broadcast along the classes."""
        return per_item.reshape_((*per_item.shape, 1))

    def at_labels(self, probs: Tensor) -> Tensor:
        """Each row's entry at its label, in at least float32. A label out of range gives 0."""
        return widened(take_or_zero(probs, self.column(self.labels), -1)).reshape_(self.labels.shape)

    def one_hot(self, classes: int) -> Tensor:
        """True at each row's label."""
        labels = self.labels if self.labels.dtype.itemsize >= 4 else ops.cast(self.labels, dtypes.int32)
        return ops.equal(self.column(labels), as_constant(np.arange(classes), labels.dtype))

    def masked(self, values: Tensor) -> Tensor:
        """The values, with zeros for the ignored items."""
        if self.kept is None:
            return values
        return keep_where(self.column(self.kept) if values.rank > self.kept.rank else self.kept, values)

    def averaged(self, total: Tensor) -> Tensor:
        """For a mean, `total` over the number of items that count, or over 1 if there are none."""
        if self.reduction != "mean":
            return total
        if self.kept is None:
            return total / max(self.labels.nelms, 1)
        return total / ops.maximum(ops.sum(ops.cast(self.kept, total.dtype)), scalar(1, total))

    def reduced(self, losses: Tensor) -> Tensor:
        """The batch's loss, from each item's."""
        losses = self.masked(losses)
        return losses if self.reduction == "none" else self.averaged(ops.sum(losses))


def _floored(p: Tensor, probs: Tensor, floor: float) -> Tensor:
    """At least `floor`. float16 is the one dtype whose range is too small for it."""
    return ops.maximum(p, scalar(_SMALLEST_NORMAL_HALF if probs.dtype is dtypes.float16 else floor, p))


@op()
def nll_loss(
    probs: Tensor,
    labels: Tensor,
    ignore_index: int | None = None,
    reduction: str = "mean",
    log_prob: bool = False,
) -> Result:
    """The negative log-likelihood of integer labels, given **probabilities** unless `log_prob`.

    `reduction` is `"mean"`, `"sum"` or `"none"`. Items labelled `ignore_index` count for nothing, and any
    other label that names no class stops the run. Unsigned labels hold a negative `ignore_index` wrapped.
    """
    spec = _loss_spec(probs, labels, reduction)
    ignore_index = _checked_ignore_index(ignore_index, probs, labels)
    return Result(spec, ignore_index=ignore_index, reduction=reduction, log_prob=bool(log_prob))


@nll_loss.expansion
def _(probs: Tensor, labels: Tensor, ignore_index: int | None, reduction: str, log_prob: bool) -> Tensor:
    items = _LabelledRows(labels, ignore_index, reduction)
    p = items.at_labels(probs)
    return items.reduced(-p if log_prob else -ops.log(_floored(p, probs, _LOSS_FLOOR)))


@nll_loss.gradient
def _(
    g: Tensor, probs: Tensor, labels: Tensor, ignore_index: int | None, reduction: str, log_prob: bool
) -> Tensor:
    items = _LabelledRows(_checked_labels(probs, labels, ignore_index), ignore_index, reduction)
    slope = -items.averaged(widened(g))
    if not log_prob:
        slope = slope / _floored(items.at_labels(probs), probs, _GRADIENT_FLOOR)
    return keep_where(items.one_hot(probs.shape[-1]), items.column(items.masked(slope)))


nll_loss.bounds(_label_bounds)


def _checked_loss_grad(loss_grad: float | Tensor, loss: TensorSpec) -> float | Tensor:
    if not isinstance(loss_grad, Tensor):
        return float(as_number(loss_grad, "loss_grad"))
    check_dtype(loss_grad, REALS, "loss_grad")
    if loss_grad.nelms != 1 and loss_grad.shape != loss.shape:
        raise ShapeError(
            f"loss_grad must be a scalar or have the loss's shape {loss.shape}, not {loss_grad.shape}"
        )
    return loss_grad


@multi_op()
def nll_loss_with_softmax_grad(
    probs: Tensor,
    labels: Tensor,
    loss_grad: float | Tensor = 1,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Result:
    """Given the softmax of some logits, the loss and its gradient **with respect to those logits**.

    The gradient, but not the loss, is scaled by `loss_grad`. The labels may have any shape with one element per
    row, and an unreduced loss has theirs.
    """
    loss = _loss_spec(probs, labels, reduction, any_shape=True)
    ignore_index = _checked_ignore_index(ignore_index, probs, labels)
    loss_grad = _checked_loss_grad(loss_grad, loss)
    return Result((loss, probs.spec), loss_grad=loss_grad, ignore_index=ignore_index, reduction=reduction)


nll_loss_with_softmax_grad.bounds(_label_bounds)


@nll_loss_with_softmax_grad.expansion
def _(
    probs: Tensor, labels: Tensor, loss_grad: float | Tensor, ignore_index: int | None, reduction: str
) -> tuple[Tensor, Tensor]:
    rows = probs.shape[:-1]
    items, wide = _LabelledRows(labels.reshape_(rows), ignore_index, reduction), widened(probs)
    scale = (
        cast_if_needed(loss_grad, wide.dtype) if isinstance(loss_grad, Tensor) else scalar(loss_grad, wide)
    )
    scale = items.averaged(scale.reshape_(()) if scale.nelms == 1 else scale.reshape_((*rows, 1)))
    error = wide - ops.cast(items.one_hot(probs.shape[-1]), wide.dtype)
    loss = items.reduced(-ops.log(items.at_labels(probs) + _LOSS_FLOOR))
    return loss.reshape_(labels.shape) if reduction == "none" else loss, items.masked(error * scale)


@op()
def cross_entropy(
    logits: Tensor, labels: Tensor, ignore_index: int | None = None, reduction: str = "mean"
) -> Result:
    """The loss of integer labels given logits, whose **last** axis holds the classes.

    `reduction` is `"mean"`, `"sum"` or `"none"`. Items labelled `ignore_index` count for nothing, as in
    `nll_loss`. Any other label that names no class stops the run.
    """
    check_dtype(logits, FLOATS, "logits")
    spec = _loss_spec(logits, labels, reduction)
    return Result(spec, ignore_index=_checked_ignore_index(ignore_index, logits, labels), reduction=reduction)


cross_entropy.bounds(lambda logits, labels, ignore_index: _label_bounds(logits, labels, ignore_index))


def _names_a_class(items: _LabelledRows, logits: Tensor) -> Tensor:
    labels = ops.cast(items.column(items.labels), dtypes.uint64)  # negative ones become huge
    return ops.less(labels, scalar(logits.shape[-1], labels))


@cross_entropy.expansion
@in_float32
def _(logits: Tensor, labels: Tensor, ignore_index: int | None, reduction: str) -> Tensor:
    items = _LabelledRows(labels, ignore_index, reduction)
    peak, log_sum = peak_and_log_sum(logits, -1)
    losses = peak - items.column(items.at_labels(logits)) + log_sum
    return items.reduced(keep_where(_names_a_class(items, logits), losses).reshape_(labels.shape))


@cross_entropy.gradient
@in_float32
def _(g: Tensor, logits: Tensor, labels: Tensor, ignore_index: int | None, reduction: str) -> Tensor:
    items = _LabelledRows(_checked_labels(logits, labels, ignore_index), ignore_index, reduction)
    error = ops.softmax(logits, -1) - ops.cast(items.one_hot(logits.shape[-1]), logits.dtype)
    return items.masked(keep_where(_names_a_class(items, logits), error * items.column(items.averaged(g))))
