import numpy as np
import torch

from popxl import ops
from popxl.errors import DTypeError, ShapeError
from tests.ops.table import UNCHECKED, Case, Input, Reject, between, given, on_arrays, positive

PROBS = Input((2, 3, 19), between(0.05, 1))
LABELS = given([[0, 18, 4], [4, 7, 0]], "int32", differentiable=False)
REDUCTIONS = ("mean", "sum", "none")
REJECTS = [
    Reject(ValueError, reduction="max"),
    Reject(ShapeError, [PROBS, Input((2,), dtype="int32")]),
    Reject(ShapeError, [(), Input((), dtype="int32")]),
    Reject(DTypeError, [PROBS, (2, 3)]),
    Reject(DTypeError, dtype="int32"),
    Reject(TypeError, ignore_index=0.5),
]


def one_hot(labels, probs):
    return labels[..., None] == torch.arange(probs.shape[-1])


def weights(labels, ignore_index, reduction):
    kept = torch.ones(labels.shape).double() if ignore_index is None else (labels != ignore_index).double()
    return kept / kept.sum().clamp(min=1) if reduction == "mean" else kept


def reduced(losses, labels, ignore_index, reduction):
    weighted = losses * weights(labels, ignore_index, reduction)
    return weighted if reduction == "none" else weighted.sum()


def at_labels(probs, labels):
    return torch.where(one_hot(labels, probs), probs, 0).sum(-1)


def nll(
    name, inputs=(PROBS, LABELS), ignore_index=None, reduction="mean", log_prob=False, floor=1e-7, **fields
):
    def oracle(probs, labels):
        p = at_labels(probs, labels)
        return reduced(-p if log_prob else -p.clamp(min=floor).log(), labels, ignore_index, reduction)

    arguments = {"ignore_index": ignore_index, "reduction": reduction, "log_prob": log_prob}
    return Case(ops.nll_loss, oracle, inputs, arguments, name=name, **fields)


def floored_gradient(floor):
    return lambda g, probs, labels: -g * one_hot(labels, probs) / probs.clamp(min=floor)


def fused(name, inputs=(PROBS, LABELS), ignore_index=None, reduction="mean", **fields):
    number = fields.pop("loss_grad", None)

    def oracle(probs, labels, loss_grad=number or 1):
        loss = reduced(-(at_labels(probs, labels) + 1e-7).log(), labels, ignore_index, reduction)
        scale = weights(labels, ignore_index, reduction) * loss_grad
        return loss, (probs - one_hot(labels, probs).double()) * scale[..., None]

    arguments = {"ignore_index": ignore_index, "reduction": reduction} | (
        {"loss_grad": number} if number else {}
    )
    return Case(ops.nll_loss_with_softmax_grad, oracle, inputs, arguments, name=name, twice=False, **fields)


TINY = [given([[0.0, 1], [1e-12, 1], [1e-9, 1]]), given([0, 0, 0], "int32")]
ALL_IGNORED = [Input((2, 4), positive), given([-100, -100], "int32")]
NO_ITEMS = [(0, 4), Input((0,), dtype="int32")]
UNSIGNED = [given([[0.5, 0.5], [0.25, 0.75]]), given([2**32 - 1, 0], "uint32")]
MANY_CLASSES = [Input((2, 300), positive), given([1, 200], "uint8")]

CASES = [
    nll("default", also=["float64"], saves=2, rejects=REJECTS),
    *[nll(f"{reduction}_ignoring_0", ignore_index=0, reduction=reduction) for reduction in REDUCTIONS],
    *[nll(f"log_{reduction}", reduction=reduction, log_prob=True, saves=1) for reduction in REDUCTIONS],
    nll("one_item", [Input((4,), positive), given(2, "uint32")], ignore_index=1),
    nll("no_items", NO_ITEMS),
    nll("narrow_labels", MANY_CLASSES),
    nll("all_ignored", ALL_IGNORED, ignore_index=-100),
    nll("minus_infinity", [given([[-np.inf, -0.5]]), given([1], "int32")], log_prob=True, twice=False),
    nll("floors", TINY, reduction="sum", dtypes=["float32"], gradient=floored_gradient(1e-10), twice=False),
    nll(
        "half_floors",
        TINY,
        reduction="sum",
        floor=6.104e-5,
        dtypes=["float16"],
        gradient=floored_gradient(6.104e-5),
    ),
    nll(
        "many_items",
        [Input((70000, 1), positive), Input((70000,), between(0, 1), "int32")],
        ignore_index=1,
        dtypes=["float16"],
        gradient=UNCHECKED,
    ),
    Case(
        ops.nll_loss,
        on_arrays(lambda *_: np.log(4)),
        UNSIGNED,
        {"ignore_index": -1},
        name="ignore_index_wraps",
    ),
    fused(
        "default",
        also=["float64"],
        rejects=[
            *REJECTS,
            Reject(ShapeError, [PROBS, LABELS, (2, 3)]),
            Reject(DTypeError, [PROBS, LABELS, Input((), dtype="complex64")]),
            Reject(TypeError, loss_grad="1"),
        ],
    ),
    *[
        fused(f"{reduction}_ignoring_4", ignore_index=4, reduction=reduction, loss_grad=2.5)
        for reduction in REDUCTIONS
    ],
    fused("scale_per_item", [PROBS, LABELS, (2, 3)], reduction="none"),
    fused("scale_beyond_half", [PROBS, LABELS, given(2.0**17, "float32")]),
    fused("zero_probability", TINY, gradient=UNCHECKED),
    fused("all_ignored", ALL_IGNORED, ignore_index=-100),
    fused("no_items", NO_ITEMS),
]
