import numpy as np
import torch

import popxl
from popxl import ops
from popxl.errors import DTypeError, ShapeError
from tests.ops.oracles import indices
from tests.ops.table import NO_GRADIENT, Case, Reject, given, on_arrays


def with_classes(make):
    return lambda op, t, values, axis: op(t, make(), values, axis)


def marked(labels, axis, **fields):
    def oracle(t, values):
        return values[(t[..., None] == torch.arange(4)).long()].movedim(-1, axis)

    call = with_classes(lambda: popxl.constant(4))
    return Case(ops.onehot, oracle, [labels, (2,)], {"axis": axis}, **{"call": call, "exact": True, **fields})


def counted(data, levels, absolute=False, **fields):
    for dtype in ("float32", "float16", "bfloat16"):
        yield Case(
            ops.histogram,
            on_arrays(lambda t, dtype=dtype: counts(abs(t) if absolute else t, np.array(levels, dtype))),
            [data],
            {"levels": levels, "absolute_of_input": absolute},
            name=f"{len(levels)}_levels_{dtype}",
            dtypes=[dtype],
            results=["uint32"],
            gradient=NO_GRADIENT,
            **fields,
        )


def counts(t, edges):
    return np.bincount(np.digitize(t, edges.astype(float)).ravel(), minlength=len(edges) + 1)


CASES = [
    marked(
        indices((2, 3), 4),
        -2,
        also=["int32", "bool"],
        rejects=[
            Reject(ShapeError, axis=3),
            Reject(ShapeError, [indices((2,), 4), (3,)]),
            Reject(DTypeError, [(2,), (2,)]),
            Reject(
                ShapeError, call=with_classes(lambda: popxl.constant(2) + 2), match="constant or a variable"
            ),
            Reject(ShapeError, call=with_classes(lambda: popxl.constant([4, 4]))),
            Reject(ShapeError, call=with_classes(lambda: popxl.constant(-1))),
        ],
    ),
    marked(given([3, -1, 4, 0], "int8", False), -1, name="out_of_range"),
    marked(indices((), 4, "uint32"), 0, twice=False),
    Case(
        ops.onehot,
        on_arrays(lambda t, values: values[np.eye(4, dtype=int)[t]]),
        [given([3, 0], "int32"), (2,)],
        {"axis": 1},
        with_classes(lambda: popxl.variable([4])),
        name="variable_count",
    ),
    *counted(
        given([-np.inf, -1, 0.1, 0.1, 0.3, 0.2, 1, np.inf]),
        [0.1, 0.3, 1],
        rejects=[
            Reject(ValueError, levels=[1, 1]),
            Reject(ValueError, levels=[2, 1]),
            Reject(ValueError, levels=[np.nan]),
            Reject(TypeError, levels=1),
            Reject(DTypeError, dtype="int32"),
        ],
    ),
    *counted((5, 67), np.linspace(0, 2, 16), absolute=True),
    *counted((3,), []),
]
