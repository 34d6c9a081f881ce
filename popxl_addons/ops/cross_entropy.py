"""The cross-entropy of logits whose last axis holds the classes."""

from __future__ import annotations

from popxl import Tensor, ops
from popxl.extending import portable
from popxl.ops.utils import cast_if_needed, widened

__all__ = ["cross_entropy", "cross_entropy_with_grad"]


@portable()
def cross_entropy(
    x: Tensor, labels: Tensor, ignore_index: int | None = None, reduction: str = "mean"
) -> Tensor:
    """`-log(softmax(x)[label])`, reduced by `"mean"`, `"sum"` or `"none"`.

    Items labelled `ignore_index` add nothing, and do not count in the mean.
    """
    return ops.cross_entropy(x, labels, ignore_index, reduction)


@portable()
def cross_entropy_with_grad(
    x: Tensor,
    labels: Tensor,
    loss_scaling: float | Tensor = 1,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    """`cross_entropy`, and its gradient with respect to `x`. Only the gradient is scaled by `loss_scaling`.

    The labels may have any shape with one element per row, and an unreduced loss has theirs.
    """
    probabilities = ops.softmax(widened(x), -1)
    like, dx = ops.nll_loss_with_softmax_grad(probabilities, labels, loss_scaling, ignore_index, reduction)
    # The loss comes from the logits, as probabilities underflow.
    loss = cross_entropy(x, _shaped(labels, x.shape[:-1]), ignore_index, reduction)
    return _shaped(loss, like.shape), cast_if_needed(dx, x.dtype)


def _shaped(t: Tensor, shape: tuple[int, ...]) -> Tensor:
    return t if t.shape == shape else t.reshape(shape)
