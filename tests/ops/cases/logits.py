import numpy as np
import torch

from popxl import ops
from popxl.errors import DTypeError, ShapeError
from tests.ops.oracles import indices
from tests.ops.table import Case, Reject, given

EXTREME = given([[6e4, 6e4, -np.inf], [0, -200, -1000]])


def entropy(inputs, name, rejects=(), **kwargs):
    def oracle(logits, labels):
        losses = torch.nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), **kwargs)
        return losses.reshape(labels.shape) if losses.ndim else losses

    return Case(ops.cross_entropy, oracle, inputs, kwargs, name=name, rejects=rejects)


CASES = [
    Case(
        ops.log_softmax,
        lambda t: t.log_softmax(1),
        [(2, 5, 3)],
        {"axis": 1},
        rejects=[Reject(ShapeError, axis=3), Reject(DTypeError, dtype="int32")],
    ),
    Case(ops.log_softmax, lambda t: t.log_softmax(-1), [EXTREME], name="extreme", twice=False),
    entropy(
        [(2, 3, 19), indices((2, 3), 19)],
        "mean",
        [
            Reject(ValueError, reduction="max"),
            Reject(ShapeError, [(2, 3), indices((3,), 3)]),
            Reject(DTypeError, [(2, 3), (2,)]),
        ],
    ),
    entropy([(4, 5), given([1, 4, 1, 0], "uint32", False)], "ignoring", ignore_index=1),
    entropy(
        [(3, 5), given([1, -1, 0], "int32", False)], "ignoring_no_class", ignore_index=-1, reduction="none"
    ),
    entropy([EXTREME, given([0, 2], "int32", False)], "extreme", reduction="sum"),
]
