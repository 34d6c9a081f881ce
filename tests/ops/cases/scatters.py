import functools
import operator

import numpy as np
import torch

from popxl import ops
from popxl.errors import DTypeError, ShapeError
from tests.ops.oracles import MOVED, indices
from tests.ops.table import UNCHECKED, Case, Input, Reject, distinct, given, normal

COMBINE = {
    "mul": operator.mul,
    "sum": operator.add,
    "min": torch.minimum,
    "max": torch.maximum,
    "none": lambda old, new: new,
}


def sent(t, i, values, axis, reduction="none", include_self=True):
    """One element at a time, in row-major order."""
    cells, touched = {p: t[p] for p in np.ndindex(t.shape)}, set()
    for p in np.ndindex(i.shape):
        place = list(p)
        place[axis] = int(i[p])
        if (place := tuple(place)) in cells:
            combine = COMBINE[reduction if include_self or place in touched else "none"]
            cells[place] = combine(cells[place], values[p])
            touched.add(place)
    return torch.stack(list(cells.values())).reshape(t.shape)


def reduced(
    reduction, inputs, shape, axis, spread=lambda i, data: i, op=ops.scatter_reduce, more=(), **fields
):
    """A third input holds the initial values. `spread` gives an index for each element of the data that is used."""

    def oracle(data, i, initial=None):
        start = data.new_full(shape, int(reduction == "mul")) if initial is None else initial
        return sent(start, spread(i, data), data, axis, reduction, initial is not None)

    def call(op, data, i, initial=None, **kwargs):
        return op(data, i, initial_values=initial, **kwargs)

    size = {"axis_size": shape[axis]} if len(inputs) == 2 else {}
    kwargs = {"reduction": reduction, "axis": axis, **size, **dict(more)}
    fields = {"name": f"{reduction}-{len(inputs)}", "data": distinct, "twice": False, **fields}
    return Case(op, oracle, inputs, kwargs, call, **fields)


def every_tie(g, data, i, initial):
    """Each contributor that equals the maximum gets the whole gradient."""
    y = sent(initial, i, data, 0, "max")
    return g[i] * (data == y[i]), g * (initial == y)


positions = functools.partial(given, dtype="int32", differentiable=False)
UNIQUE = positions([[3, 0], [1, 2]])
STRAYS = positions([1, -1, 1, 4, 3, 1])

CASES = [
    Case(
        ops.scatter,
        lambda t, i, values: sent(t, i, values, -1),
        [(3, 4), UNIQUE, (4, 3)],
        {"axis": -1},
        also=MOVED,
        exact=True,
        saves=1,
        rejects=[
            Reject(ShapeError, [(3, 4), UNIQUE, (2, 1)]),
            Reject(ShapeError, [(1, 4), UNIQUE, (2, 2)]),
            Reject(ShapeError, [(4,), UNIQUE, (2, 2)]),
            Reject(ShapeError, [(3, 4), indices((2,), 4), (2,)], match="scatter: .*rank 2"),
            Reject(ShapeError, axis=2),
            Reject(DTypeError, [(3, 4), (2, 2), (2, 2)]),
            Reject(DTypeError, [(3, 4), UNIQUE, Input((2, 2), dtype="float16")]),
        ],
    ),
    Case(
        ops.scatter,
        lambda t, i, values: sent(t, i, values, 0),
        [(4,), STRAYS, (6,)],
        name="last_wins_and_strays_are_skipped",
        exact=True,
        gradient=lambda g, t, i, values: (g * torch.tensor([1, 0, 1, 0]), g[i % 4] * ((i >= 0) & (i < 4))),
    ),
    *[
        reduced(reduction, [(5, 2), indices((5, 2), 3), *initial], (4, 3 if initial else 2), 0, **fields)
        for reduction, fields in [("sum", {"twice": True}), ("min", {"also": ["int32"]}), ("max", {})]
        for initial in ([], [Input((4, 3), lambda rng, shape, dtype: rng.normal(size=shape) / 16)])
    ],
    reduced(
        "none",
        [(2, 2), UNIQUE],
        (2, 4),
        1,
        rejects=[
            Reject(ValueError, reduction="mean"),
            Reject(ValueError, axis_size=None),
            Reject(ShapeError, axis=2),
            Reject(ShapeError, [(2,), UNIQUE], axis=0),
            Reject(ShapeError, [(2, 1), UNIQUE]),
            Reject(ShapeError, [(2, 1), UNIQUE], enable_index_broadcast=False),
            Reject(ShapeError, [(2, 3), UNIQUE]),
            Reject(ShapeError, [(2, 2), UNIQUE, (1, 4)]),
            Reject(DTypeError, [(2, 2), UNIQUE, Input((2, 4), dtype="float16")]),
            Reject(TypeError, call=lambda op, data, i, **kwargs: op(data, i, initial_values=[0], **kwargs)),
        ],
    ),
    reduced("mul", [given([2, 5, 0, 7, -3, 4]), STRAYS], (4,), 0, also=["int32"], twice=True),
    reduced("mul", [(5, 2), indices((5, 2), 2), (3, 3)], (3, 3), 0, data=normal),
    reduced("max", [(2, 6, 2), STRAYS], (2, 4, 2), -2, lambda i, d: i[:, None].expand_as(d), name="vector"),
    reduced(
        "sum", [(2, 2, 3), UNIQUE], (2, 2, 4), 2, lambda i, d: i[..., None].expand_as(d), name="appended_axis"
    ),
    reduced("sum", [(3, 4), UNIQUE], (4, 2), 0, more={"enable_index_broadcast": False}, name="leading_block"),
    reduced(
        "max",
        [given([2, 2, 1, 0]), positions([0, 0, 1, 1]), given([2, 1, 5])],
        (3,),
        0,
        name="ties",
        gradient=every_tie,
    ),
    reduced(
        "sum",
        [given([2048] + [1] * 8), positions([0] * 9)],
        (1,),
        0,
        name="rounds_once",
        exact=True,
        gradient=UNCHECKED,
    ),
    reduced(
        "min",
        [(2, 3, 5), indices((2, 5), 3)],
        (2, 3, 4),
        2,
        lambda i, data: i[:, None].expand_as(data),
        ops.grouped_scatter_reduce,
        {"group_size": 2},
        rejects=[Reject(ShapeError, axis=0), Reject(ShapeError, group_size=3)],
    ),
]
