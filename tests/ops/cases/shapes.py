import functools

import torch

from popxl import ops
from popxl.errors import ShapeError
from tests.ops.table import OTHER_DTYPES, Case, Input, Reject

move = functools.partial(Case, exact=True, saves=0)


def reshape(operand, shape, **fields):
    return move(
        ops.reshape, lambda t: t.reshape(shape), [operand], {"shape": shape}, view=ops.reshape_, **fields
    )


def concat(operands, axis, **fields):
    return move(
        ops.concat,
        lambda *ts: torch.cat(ts, axis),
        operands,
        call=lambda op, *ts: op(iter(ts), axis),
        view=ops.concat_,
        **fields,
    )


CASES = [
    reshape(
        (2, 3, 4),
        (4, -1),
        also=OTHER_DTYPES,
        rejects=[
            *[Reject(ValueError, shape=shape) for shape in [(0, 24), (-2, 12), (-1, -1)]],
            *[Reject(ShapeError, shape=shape) for shape in [(5, 5), (5, -1), ()]],
            Reject(TypeError, shape=(2.0, 12)),
        ],
    ),
    reshape((1, 1), []),
    reshape((0, 3), (3, -1)),
    move(ops.flatten, torch.flatten, [(2, 3, 4)], view=ops.flatten_, also=OTHER_DTYPES),
    move(ops.flatten, torch.flatten, [()], view=ops.flatten_),
    move(
        ops.squeeze,
        torch.squeeze,
        [(1, 3, 1)],
        also=OTHER_DTYPES,
        rejects=[Reject(ValueError, axes=axes) for axes in ([0, 0], [2, -1], [3], [1])],
    ),
    move(ops.squeeze, lambda t: t.squeeze(-1), [(1, 3, 1)], {"axes": [-1]}, name="listed"),
    move(ops.squeeze, torch.clone, [(1, 3)], {"axes": []}, name="none_listed"),
    move(
        ops.transpose,
        lambda t: t.permute(2, 1, 0),
        [(2, 3, 4)],
        view=ops.transpose_,
        also=OTHER_DTYPES,
        rejects=[
            Reject(ValueError, permutation=(0, 1, 3)),
            Reject(ShapeError, permutation=(1, 0)),
            Reject(ShapeError, permutation=(0, 1, 1)),
        ],
    ),
    move(
        ops.transpose,
        lambda t: t.permute(2, 0, 1),
        [(2, 19, 35)],
        {"permutation": (-1, 0, 1)},
        view=ops.transpose_,
    ),
    move(ops.transpose, torch.clone, [()], view=ops.transpose_),
    move(
        ops.broadcast_to,
        lambda t: t.expand(2, 3, 5),
        [(3, 1)],
        {"shape": (2, 3, 5)},
        also=OTHER_DTYPES,
        rejects=[
            Reject(ShapeError, shape=(2, 5)),
            Reject(ShapeError, shape=(3,)),
            Reject(ValueError, shape=(3, -1)),
        ],
    ),
    concat(
        [(2, 3), (2, 1), (2, 0), (2, 5)],
        -1,
        also=OTHER_DTYPES,
        rejects=[
            Reject(TypeError, [(2,), Input((2,), dtype="int32")]),
            Reject(ShapeError, [(2, 3), (3, 3)]),
            Reject(ShapeError, [(2, 3), (2,)]),
            Reject(ShapeError, [(), ()]),
            Reject(ValueError, []),
        ],
    ),
    concat([(2, 3), (1, 3)], 0),
    concat([(2, 3)], 0),
    move(
        ops.split,
        lambda t: t.chunk(3),
        [(6, 2)],
        {"splits": 3},
        also=OTHER_DTYPES,
        rejects=[
            *[Reject(ValueError, splits=count) for count in (4, 0, -2)],
            *[Reject(ShapeError, splits=lengths) for lengths in ([2, 3], [7, -1])],
            Reject(ShapeError, axis=2),
        ],
    ),
    move(ops.split, lambda t: t.split([1, 0, 4], -1), [(2, 5)], {"splits": [1, 0, 4], "axis": -1}),
    move(ops.split, torch.clone, [(2, 5)], {"splits": 1}, name="one_part"),
    move(ops.split, lambda t: t[2:], [(4,)], call=lambda op, t: op(t, 2)[1], name="one_part_used"),
]
