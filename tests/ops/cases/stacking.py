import functools

import numpy as np
import torch

from popxl import ops
from popxl.errors import DTypeError, ShapeError
from tests.ops.oracles import MOVED, rearranged
from tests.ops.table import Case, Input, Reject

moving = functools.partial(Case, exact=True, saves=0)


def tiled(shape, reps, **fields):
    return moving(ops.tile, rearranged(lambda t: np.tile(t, reps)), [shape], {"reps": reps}, **fields)


def stacked(shapes, axis, **fields):
    def call(op, *ts, axis):
        return op(ts, axis)

    return moving(ops.stack, lambda *ts: torch.stack(ts, axis), shapes, {"axis": axis}, call, **fields)


CASES = [
    tiled((2, 3), (2, 1, 3), also=MOVED, rejects=[Reject(ValueError, reps=-1), Reject(TypeError, reps=1.5)]),
    tiled((3, 2), 2, twice=False),
    tiled((2,), (0, 2), twice=False),
    moving(
        ops.repeat_interleave,
        lambda t: t.repeat_interleave(3, -2),
        [(2, 2, 5)],
        {"repeats": 3, "axis": -2},
        also=MOVED,
        rejects=[Reject(ValueError, repeats=-1), Reject(ShapeError, axis=3)],
    ),
    stacked(
        [(2, 3)] * 3,
        -1,
        also=MOVED,
        rejects=[
            Reject(ValueError, []),
            Reject(ShapeError, [(2, 3), (3, 2)]),
            Reject(DTypeError, [(2,), Input((2,), dtype="int32")]),
            Reject(ShapeError, axis=3),
        ],
    ),
    stacked([(), ()], 0, twice=False),
    moving(
        ops.unsqueeze,
        lambda t: t[None, :, :, None],
        [(2, 3)],
        {"axes": [-1, 0]},
        rejects=[Reject(ShapeError, axes=3), Reject(ValueError, axes=[0, -4])],
    ),
    moving(
        ops.expand,
        lambda t: t.expand(2, -1, 4),
        [(3, 1)],
        {"shape": (2, -1, 4)},
        rejects=[Reject(ValueError, shape=(-1, 3, 1)), Reject(ShapeError, shape=(2, 4))],
    ),
]
