import numpy as np

from popxl.errors import DTypeError, ShapeError
from popxl.ops.var_updates import sparse_accumulate_
from tests.ops.oracles import indices
from tests.ops.table import Case, Input, Reject, given, on_arrays


def accumulated(name, inputs, axis=0, f=None, **fields):
    """A fourth input is the factor."""

    def oracle(t, X, i, factor=1 if f is None else f):
        total = t.astype(X.dtype)
        for p in np.ndindex(i.shape):
            if 0 <= i[p] < t.shape[axis]:
                before = (slice(None),) * (axis % t.ndim)
                total[(*before, i[p])] += factor * X[(*before, *p)]
        return total

    def call(op, t, X, i, factor=f, axis=axis, W=None):
        return op(t, X, i, axis, factor, W)

    return Case(
        sparse_accumulate_,
        on_arrays(oracle),
        inputs,
        call=call,
        name=name,
        in_place=sparse_accumulate_,
        **fields,
    )


STRAYS = given([3, 1, -1, 3, 4, 1, 3], "int32")

CASES = [
    accumulated(
        "repeats_and_strays",
        [(4, 67), (7, 67), STRAYS],
        also=["int32", "uint8", "float64"],
        rejects=[
            Reject(ShapeError, [(4, 3), (6, 3), STRAYS]),
            Reject(ShapeError, axis=2),
            Reject(DTypeError, [(4,), (2,), (2,)]),
            Reject(TypeError, W=1),
        ],
    ),
    accumulated("inner_axis", [(2, 5, 3), (2, 2, 4, 3), indices((2, 4), 5, "uint32")], -2, -0.5),
    accumulated("mixed", [(4, 2), Input((7, 2), dtype="float16"), STRAYS, Input((), dtype="float32")]),
    accumulated("scalar_index", [(3,), (), given(2, "int32")], f=2),
    accumulated("no_index", [(3, 2), (0, 2), indices((0,), 3)]),
    accumulated("rounds_once", [given([2048, 1]), given([0.5] * 4), given([0] * 4, "int32")], exact=True),
    accumulated(
        "exact_integers", [given([2**30, 0]), given([1, 2]), given([0, 0], "int32")], dtypes=["int32"]
    ),
]
