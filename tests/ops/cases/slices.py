import numpy as np

from popxl import ops
from popxl.errors import ShapeError
from tests.ops.oracles import rearranged
from tests.ops.table import OTHER_DTYPES, Case, Reject


def sliced(name, key, arguments, **fields):
    return Case(
        ops.slice,
        rearranged(lambda t: t[key]),  # PyTorch has no negative steps
        [(5, 7)],
        arguments,
        name=name,
        view=ops.slice_,
        exact=True,
        saves=0,
        **fields,
    )


CASES = [
    sliced(
        "leading_axis",
        np.s_[1:4],
        {"start": 1, "stop": 4},
        also=OTHER_DTYPES,
        rejects=[
            Reject(ValueError, step=0),
            Reject(ValueError, stop=[1, 2]),
            Reject(ShapeError, axis=2),
            Reject(ShapeError, start=[0, 0, 0], stop=None),
            Reject(TypeError, start=1.5),
        ],
    ),
    sliced("lists", np.s_[:-1, -3:], {"start": [None, -3], "stop": [-1, None]}),
    sliced("listed_axes", np.s_[::2, 5::-3], {"start": [5, None], "step": [-3, 2], "axis": [-1, 0]}),
    sliced("clamped", np.s_[99:-99:-1], {"start": 99, "stop": -99, "step": -1}),
    sliced("empty", np.s_[:, 4:2], {"start": 4, "stop": 2, "axis": 1}),
    Case(
        ops.subsample,
        lambda t: t[::2, ::3],
        [(5, 7, 2)],
        {"strides": [2, 3]},
        also=OTHER_DTYPES,
        exact=True,
        saves=0,
        rejects=[
            Reject(ValueError, strides=[1] * 4),
            Reject(ShapeError, strides=0),
            Reject(ShapeError, strides=[1, -1]),
        ],
    ),
    Case(ops.subsample, lambda t: t[::9], [(5, 7)], {"strides": 9}, exact=True),
]
