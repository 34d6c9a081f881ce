import functools

import numpy as np
import torch

from popxl import ops
from popxl.errors import DTypeError, ShapeError
from tests.ops.table import NO_GRADIENT, Case, Reject, distinct, given, on_arrays

TIES = given([1, np.nan, 0, -0.0, 1, -np.inf, 2, 0, np.inf, 2])
positions = functools.partial(Case, ops.argsort, results=["int32"], gradient=NO_GRADIENT)
searched = functools.partial(
    Case, ops.searchsorted, dtypes=["float32"], results=["int32"], gradient=NO_GRADIENT
)


def top(data, k, axis, largest, sorted=True, **fields):
    def oracle(t):
        return [part.narrow(axis, 0, k) for part in t.sort(dim=axis, descending=largest, stable=True)]

    kwargs = {"k": k, "axis": axis, "largest": largest, "sorted": sorted}
    return Case(ops.topk, oracle, [data], kwargs, results=[None, "int32"], exact=True, saves=1, **fields)


def middle(oracle, shape, kwargs, **fields):
    return Case(ops.median, oracle, [shape], kwargs, data=distinct, exact=True, **fields)


CASES = [
    positions(
        lambda t: t.argsort(dim=0, stable=True),
        [(67, 3)],
        {"axis": 0},
        also=["float64", "int8", "uint32", "bool"],
        rejects=[Reject(ShapeError, k=68), Reject(ShapeError, axis=2), Reject(DTypeError, dtype="complex64")],
    ),
    positions(lambda t: t.argsort(descending=True, stable=True)[:8], [TIES], {"descending": True, "k": 8}),
    Case(
        ops.sort,
        lambda t: t.sort(dim=0, descending=True).values,
        [(9, 3)],
        {"axis": 0, "descending": True},
        data=distinct,
        also=["int32"],
        exact=True,
        rejects=[Reject(ShapeError, [()])],
    ),
    Case(ops.sort, on_arrays(np.sort), [TIES], exact=True),
    top(
        (2, 67, 2),
        3,
        -2,
        True,
        also=["int32"],
        rejects=[Reject(ShapeError, k=68), Reject(ShapeError, [()], axis=0), Reject(TypeError, k=None)],
    ),
    top(TIES, 7, 0, False, sorted=False, name="ties_and_unsorted", twice=False),
    top((2, 3), 0, 1, True, name="none", twice=False, gradient=lambda g, t: 0 * t),
    middle(
        lambda t: t.median(),
        (2, 3),
        {},
        also=["int32"],
        rejects=[Reject(ShapeError, axis=2), Reject(ShapeError, [()], axis=0), Reject(ShapeError, [(0, 2)])],
    ),
    middle(
        lambda t: t.transpose(0, 1).flatten(1).median(1).values[None, :, None],
        (3, 4, 5),
        {"axis": [-1, 0], "keepdims": True},
        twice=False,
    ),
    Case(
        ops.argmedian,
        lambda t: t.transpose(0, 1).flatten(1).median(1).indices[None, :, None],
        [(3, 2, 4)],
        {"axis": [-1, 0], "keepdims": True},
        data=distinct,
        results=["int32"],
        gradient=NO_GRADIENT,
        rejects=[Reject(ShapeError, [(0, 2)])],
    ),
    searched(
        lambda edges, t: torch.bucketize(t, edges),
        [given([-np.inf, 0, 0, 1, 1.5]), TIES],
        dtypes=["float32", "float16"],
        rejects=[Reject(ShapeError, [(), (2,)]), Reject(ShapeError, [(2, 3), (3, 3)])],
    ),
    searched(
        lambda edges, t: torch.searchsorted(edges, t, right=True),
        [given([[1, 2, 2, 5], [0, 3, 4, 4]]), given([[0, 2, 5], [9, 3, 1]])],
        {"right": True},
        also=["uint8", "int64"],
    ),
    searched(lambda edges, t: torch.bucketize(t, edges), [(0,), ()]),
    middle(lambda t: t, (3,), {"axis": []}, twice=False),
    middle(lambda t: t, (), {}, twice=False),
    Case(
        ops.median,
        lambda t: t.median(),
        [given([5, 2, 2, 2])],
        name="one_of_the_ties",
        twice=False,
        gradient=lambda g, t: g * torch.tensor([0, 0, 1, 0]),
    ),
]
