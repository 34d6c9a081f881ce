import functools

import numpy as np
import torch

from popxl import ops
from popxl.errors import DTypeError, ShapeError
from tests.ops.oracles import MOVED, indices, rearranged
from tests.ops.table import Case, Reject, given

lookup = functools.partial(Case, exact=True, saves=1)
STRAYS = [2, -1, 4, 2, -(2**31), 2**31 - 1, 0]


def taken(axis):
    return rearranged(lambda t, i: np.take(t, i, axis))


def rows_or_zeros(t, i):
    return torch.stack([t[k] if 0 <= k < len(t) else torch.zeros_like(t[0]) for k in i.tolist()])


def pairs_or_zeros(t, pairs):
    return torch.stack([rows_or_zeros(rows_or_zeros(t, p[:1])[0], p[1:])[0] for p in pairs])


def subscripted(name, oracle, inputs, key=None, **fields):
    def call(_, t, *keys):
        return t[keys[0] if keys else key]

    return Case(
        ops.gather, oracle, inputs, call=call, name=f"subscript_{name}", exact=True, twice=False, **fields
    )


def refused_key(error, key):
    return Reject(error, call=lambda _, t, __: t[key])


GATHER_REJECTS = [
    Reject(ShapeError, axis=3),
    Reject(DTypeError, [(2, 5, 3), (2,)]),
    Reject(TypeError, axis=0.5),
]

CASES = [
    *[
        lookup(
            op, taken(-2), [(2, 5, 3), indices((2, 4), 5)], {"axis": -2}, also=MOVED, rejects=GATHER_REJECTS
        )
        for op in (ops.gather, ops.tied_gather)
    ],
    lookup(ops.gather, taken(1), [(3, 4), indices((), 4, "uint32")], {"axis": 1}, twice=False),
    lookup(ops.gather, taken(0), [(3, 4), indices((0, 2), 3)], twice=False, saves=None),
    *[
        lookup(
            ops.gather,
            rows_or_zeros,
            [(4, 67), given(np.array(STRAYS).astype(dtype), dtype, False)],
            {"zero_OOR": True},
            name=f"out_of_range_{dtype}",
            twice=False,
        )
        for dtype in ("int32", "uint32", "int8", "uint64")
    ],
    subscripted("tensor", taken(0), [(5, 3), indices((2, 2), 5)]),
    subscripted("list", lambda t: t[[[3, 0], [0, 1]], :], [(5, 3)], [[3, 0], [0, 1]]),
    subscripted("array", lambda t: t[[4, 4]], [(5, 3)], np.array([4, 4], np.int64)),
    Case(
        ops.gather_nd,
        lambda t, rows, columns: t[1:, rows, columns],
        [(3, 5, 4), indices((2, 1), 5), indices((6,), 4)],
        call=lambda _, t, rows, columns: t[1:, rows, columns],
        name="subscript",
        exact=True,
    ),
    subscripted(
        "mask",
        lambda t, mask: t * mask,
        [(2, 3), given([[True], [False]], "bool", False)],
        rejects=[
            *[refused_key(TypeError, key) for key in (True, "0", 1.0, np.ones(2))],
            Reject(TypeError, [(2, 3), (2,)]),
            Reject(ShapeError, [(2, 3), given([True, False], "bool")]),
        ],
    ),
    lookup(
        ops.take_along_axis,
        lambda t, i: torch.take_along_dim(t, i, 1),
        [(2, 5, 3), indices((2, 7, 3), 5)],
        {"axis": 1},
        also=MOVED,
        rejects=[
            Reject(ShapeError, [(2, 5, 3), indices((7,), 5)]),
            Reject(ShapeError, [(2, 5, 3), indices((2, 7, 2), 5)]),
            Reject(DTypeError, [(2, 5), (2, 5)]),
        ],
    ),
    lookup(
        ops.take_along_axis,
        lambda t, i: torch.take_along_dim(t, i, -1),
        [(1, 3, 5), indices((2, 1, 4), 5)],
        {"axis": -1},
        name="broadcast",
    ),
    lookup(
        ops.groupedgather,
        rearranged(lambda t, i: [np.take(group, own, 1) for group, own in zip(t, i, strict=True)]),
        [(3, 2, 5, 2), indices((3, 2, 2), 5)],
        {"axis": 2, "group_size": 3},
        rejects=[
            Reject(ShapeError, axis=0),
            Reject(ShapeError, axis=-4),
            Reject(ShapeError, group_size=2),
            Reject(ShapeError, group_size=0),
            Reject(ShapeError, [(3, 2, 5), indices((2, 2), 5)]),
        ],
    ),
    lookup(ops.groupedgather, taken(0), [(5, 2), indices((1, 3), 5)], name="one_group", twice=False),
    lookup(
        ops.gather_nd,
        lambda t, i: t[i[..., 0], i[..., 1]],
        [(3, 4, 2), indices((2, 5, 2), 3)],
        rejects=[Reject(ShapeError, [(3,), indices((2,), 3)]), Reject(ShapeError, [(3,), indices((), 3)])],
    ),
    lookup(
        ops.gather_nd,
        pairs_or_zeros,
        [(3, 4, 2), given([[0, 4], [1, -1], [-1, 5], [2, 3]], "int32", False)],
        {"zero_OOR": True},
        name="out_of_range",
        twice=False,
    ),
]
