"""The two classification losses. Their classes lie on axis 1."""

from __future__ import annotations

from typing import Literal, NamedTuple

from popxl import Tensor, ops
from popxl.extending import check_indices
from popxl.importers.axes import moved
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.operators.activations import log_softmax
from popxl.importers.onnx.registry import operator
from popxl.importers.onnx.values import cast, filled, picked
from popxl.ops.composite import scalar
from popxl.ops.utils import widened


class Loss(NamedTuple):
    """The attributes of both losses."""

    ignore_index: int | None = None
    reduction: Literal["mean", "sum", "none"] = "mean"


def checked_labels(
    node: Node, labels: Tensor, classes: int, ignored: int | None, option: str = "ignore_index"
) -> Tensor:
    """The labels. A run stops, and names the node, at one that is neither a class nor ignored."""
    advice = f"To leave items out, give them one label and name it in the `{option}` of {node.title}"
    return check_indices(labels, classes, ignored, what="a label", advice=advice)


@operator("NegativeLogLikelihoodLoss")
def _nll(
    node: Node, log_probs: Tensor, labels: Tensor, weights: Tensor | None = None, *, loss: Loss
) -> Tensor:
    ignore_index, reduction = loss
    labels = checked_labels(node, labels, log_probs.shape[1], ignore_index)
    is_ignored = None if ignore_index is None else ops.equal(labels, scalar(ignore_index, labels))
    if is_ignored is not None:  # the ignored label may be out of range
        labels = ops.masked_fill(labels, is_ignored, 0)
    at_labels = widened(picked(ops.take_along_axis(log_probs, ops.unsqueeze(labels, 1), 1), 1, 0))
    shares = filled(labels.shape, 1, at_labels) if weights is None else widened(ops.gather(weights, labels))
    losses = -at_labels * shares
    if is_ignored is not None:
        losses, shares = (ops.masked_fill(t, is_ignored, 0) for t in (losses, shares))
    if reduction != "none":
        losses = ops.sum(losses) if reduction == "sum" else ops.sum(losses) / ops.sum(shares)
    return cast(losses, log_probs.dtype)


@operator("SoftmaxCrossEntropyLoss")
def _softmax_cross_entropy(
    node: Node, scores: Tensor, labels: Tensor, weights: Tensor | None = None, *, loss: Loss
) -> tuple[Tensor, ...]:
    if weights is None and not node.wants(1):
        labels = checked_labels(node, labels, scores.shape[1], loss.ignore_index)
        return (ops.cross_entropy(moved(scores, 1, -1), labels, *loss),)
    log_probs = log_softmax(widened(scores), 1)
    return cast(_nll(node, log_probs, labels, weights, loss=loss), scores.dtype), cast(
        log_probs, scores.dtype
    )
