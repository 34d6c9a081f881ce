import functools

import torch
from torch.nn import functional

from popxl import ops
from popxl.errors import DTypeError, ShapeError
from tests.ops.table import OTHER_REALS, Case, Reject, between, given

NOT_FLOAT = Reject(DTypeError, dtype="int32")
FAR_OUT = given([-60000.0, -200, -30, -10, 0, 10, 30, 200, 60000])
SMOOTH = [
    (ops.gelu, ops.gelu_, functools.partial(functional.gelu, approximate="tanh")),
    (ops.geluerf, ops.geluerf_, functional.gelu),
    (ops.swish, ops.swish_, functional.silu),
    (ops.sigmoid, None, torch.sigmoid),
    (ops.softplus, None, functools.partial(functional.softplus, threshold=100)),
    (ops.elu, None, functional.elu),
]


def joint_softmax(axis):
    return lambda t: t.flatten(axis).softmax(-1).reshape(t.shape)


CASES = [
    Case(ops.relu, torch.relu, [(3, 67)], in_place=ops.relu_, also=OTHER_REALS, exact=True, saves=1),
    Case(ops.relu, torch.relu, [given([-1.0, 0.0, 1.0])], name="at_zero", exact=True),
    *[
        Case(
            op,
            oracle,
            [(3, 67)],
            data=between(-6, 6),
            in_place=in_place,
            also=["float64"],
            saves=1,
            rejects=[NOT_FLOAT],
        )
        for op, in_place, oracle in SMOOTH
    ],
    # The slope of elu has a corner at 0.
    *[Case(op, oracle, [FAR_OUT], name="far_out", twice=op is not ops.elu) for op, _, oracle in SMOOTH],
    Case(
        ops.elu,
        lambda t: functional.celu(t, 2.0),
        [(67,)],
        {"alpha": 2.0, "input_scale": 0.5},
        rejects=[Reject(TypeError, alpha="2")],
    ),
    Case(
        ops.softmax,
        joint_softmax(-1),
        [(3, 67)],
        {"axis": -1},
        also=["float64"],
        saves=1,
        rejects=[
            NOT_FLOAT,
            Reject(ShapeError, axis=2),
            Reject(ShapeError, axis=-3),
            Reject(ShapeError, [()]),
        ],
    ),
    Case(ops.softmax, joint_softmax(1), [(2, 3, 5)], {"axis": 1}, name="joins_later_axes"),
    Case(ops.softmax, joint_softmax(0), [(3, 5)], {"axis": 0}, name="large", data=between(990, 1000)),
    Case(ops.softmax, joint_softmax(1), [given([[0.0, -torch.inf, 1.0]])], {"axis": 1}, name="masked"),
    Case(ops.softmax, joint_softmax(1), [(0, 5)], {"axis": 1}),
    Case(ops.softmax, joint_softmax(1), [(5, 0)], {"axis": 1}),
]
