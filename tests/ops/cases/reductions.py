import functools
import math

import numpy as np
import torch

from popxl import ops
from popxl.errors import DTypeError, ShapeError
from tests.ops.table import (
    INTEGERS,
    NO_GRADIENT,
    OTHER_NUMBERS,
    OTHER_REALS,
    UNCHECKED,
    Case,
    Input,
    Reject,
    any_bits,
    between,
    distinct,
    given,
    magnitude,
    normal,
    on_arrays,
    positive,
)

BAD_AXES = [
    Reject(ShapeError, axis=3),
    Reject(ShapeError, axis=[0, -4]),
    Reject(ShapeError, [()], axis=0),
    Reject(TypeError, axis=0.5),
    Reject(DTypeError, dtype="float8_143"),
]
TIES = given([[1.0, 3, 3, 1], [2, 2, 2, 2]])
WITH_NAN = given([[1, np.nan, 3], [1, 2, np.inf], [np.nan, 0, -np.inf]])
# Past 2048, adding 1 in float16 changes nothing.
MANY_ONES = Input((5000, 2), lambda rng, shape, dtype: np.ones(shape))


def over(axis, keepdims, reduce_last):
    """An oracle that reduces the axes jointly, from one that reduces the last axis."""

    def oracle(t):
        axes = range(t.ndim) if axis is None else [int(a) % t.ndim for a in np.atleast_1d(axis)]
        kept = [a for a in range(t.ndim) if a not in axes]
        lines = t.permute([*kept, *axes]).reshape(
            *[t.shape[a] for a in kept], math.prod(t.shape[a] for a in axes)
        )
        result = reduce_last(lines)
        return result.reshape([1 if a in axes else n for a, n in enumerate(t.shape)]) if keepdims else result

    return oracle


REDUCE_LAST = {
    ops.sum: lambda t: t.sum(-1),
    ops.prod: lambda t: t.prod(-1),
    ops.mean: lambda t: (
        t.mean(-1) if t.is_floating_point() or t.is_complex() else (t.sum(-1) / t.shape[-1]).trunc()
    ),
    ops.max: lambda t: t.amax(-1),
    ops.min: lambda t: t.amin(-1),
    ops.amax: lambda t: t.amax(-1),
    ops.amin: lambda t: t.amin(-1),
    ops.l1: lambda t: magnitude(t).sum(-1),
    ops.l2: lambda t: torch.linalg.vector_norm(t + 0.0, dim=-1),
    ops.sumsquare: lambda t: (t * t).sum(-1),
    ops.logsum: lambda t: t.sum(-1).log(),
    ops.logsumexp: lambda t: t.logsumexp(-1),
}


def reduce(op, operand, axis=None, keepdims=False, **fields):
    return Case(
        op, over(axis, keepdims, REDUCE_LAST[op]), [operand], {"axis": axis, "keepdims": keepdims}, **fields
    )


def every_reduction():
    for op, data, also, saves in [
        (ops.sum, normal, OTHER_NUMBERS, 0),
        (ops.prod, between(0.8, 1.25), ["float64"], 1),
        (ops.mean, normal, OTHER_NUMBERS, 0),
        (ops.max, distinct, ["float64", "int16", "int32", "uint32", "int64"], 2),
        (ops.min, distinct, ["float64", "int16", "int32", "uint32", "int64"], 2),
        (ops.l1, normal, OTHER_REALS, 1),
        (ops.l2, normal, ["float64", "int32"], 2),
        (ops.sumsquare, normal, OTHER_NUMBERS, 1),
        (ops.logsum, positive, ["float64"], 1),
        (ops.logsumexp, normal, ["float64"], 1),
    ]:
        row = functools.partial(reduce, op, data=data)
        yield row((3, 67), -1, also=also, saves=saves, rejects=BAD_AXES)
        yield row((3, 2, 5), [2, 0], True, name="two_axes", twice=False)
        yield row((3, 5), name="all_axes", dtypes=["float32"], twice=False)
        yield row((5,), [], name="no_axes", dtypes=["float32"], twice=False)
        yield row((), dtypes=["float32"], twice=False)


def positions():
    for op, function in [(ops.argmax, np.argmax), (ops.argmin, np.argmin)]:
        row = functools.partial(Case, op, results=["int32"], gradient=NO_GRADIENT)
        last = on_arrays(functools.partial(function, axis=-1, keepdims=True))
        yield row(
            on_arrays(functools.partial(function, axis=0)),
            [(67, 3)],
            also=[*OTHER_REALS, "bool"],
            rejects=[Reject(ShapeError, [()]), Reject(ShapeError, dim=2), Reject(ShapeError, [(0, 3)])],
        )
        for name, operand in [("last_axis", (2, 3, 67)), ("ties", TIES), ("nan", WITH_NAN)]:
            yield row(last, [operand], {"dim": -1, "keepdim": True}, name=name)


CASES = [
    *every_reduction(),
    *positions(),
    *[reduce(op, TIES, 1, name="ties", also=["int32"], rejects=BAD_AXES) for op in (ops.amax, ops.amin)],
    *[reduce(op, (3, 2, 5), [2, 0], True, data=between(0, 3)) for op in (ops.amax, ops.amin)],
    *[reduce(op, (3, 0), 1) for op in (ops.sum, ops.prod, ops.sumsquare)],
    *[reduce(op, (0, 3), 1) for op in (ops.mean, ops.max, ops.logsumexp)],
    *[
        reduce(
            op,
            MANY_ONES,
            0,
            name="accumulates_in_float32",
            dtypes=["float16"],
            exact=True,
            gradient=UNCHECKED,
        )
        for op in (ops.sum, ops.mean, ops.l1, ops.l2, ops.sumsquare, ops.logsum, ops.logsumexp)
    ],
    *[
        reduce(op, given([60000.0, 2000] * 2), name="sum_beyond_half", dtypes=["float16"], gradient=UNCHECKED)
        for op in (ops.mean, ops.logsum)
    ],
    reduce(ops.l2, given([3000.0, 4000]), name="squares_beyond_half", dtypes=["float16"]),
    reduce(ops.l2, given([[0.0, 0], [3, 4]]), 1, name="at_zero", twice=False),
    *[
        reduce(op, (3, 67), 1, name="wraps", data=any_bits, dtypes=["int32"], also=INTEGERS)
        for op in (ops.sum, ops.prod)
    ],
    reduce(ops.mean, given([[-3, -4], [127, 127], [3, 4]]), 1, name="truncates", dtypes=["int8", "int32"]),
    reduce(ops.prod, given([[2.0, 0, 3], [0, 5, 0], [0, 0, 0], [1, 2, 3]]), 1, name="zeros"),
    reduce(
        ops.prod,
        given([[0, 2.0**70, 0, 2.0**70]]),
        1,
        name="zeros_and_overflow",
        dtypes=["float32"],
        twice=False,
    ),
    reduce(ops.logsumexp, (3, 5), 1, name="large", data=between(990, 1000)),
    reduce(
        ops.logsumexp,
        given([[-np.inf, -np.inf], [np.inf, 0], [-np.inf, 1]]),
        1,
        name="infinite",
        gradient=UNCHECKED,
    ),
    reduce(ops.max, TIES, 1, True, name="ties", gradient=lambda g, t: g * (t == t.amax(1, True))),
    reduce(ops.min, TIES, 1, True, name="ties", gradient=lambda g, t: g * (t == t.amin(1, True))),
    *[reduce(op, WITH_NAN, 1, name="nan", gradient=UNCHECKED) for op in (ops.max, ops.min)],
    *[reduce(op, (9, 2), 1, name="narrow", dtypes=["bool"], also=INTEGERS) for op in (ops.max, ops.min)],
    Case(
        ops.lamb_square,
        lambda t: (t * t).sum(),
        [(3, 67)],
        data=between(-300, 300),
        results=["float32"],
    ),
    Case(
        ops.cumsum,
        lambda t: t.cumsum(0),
        [(7, 3)],
        also=OTHER_NUMBERS,
        saves=0,
        rejects=[Reject(ShapeError, dim=2), Reject(ShapeError, [()])],
    ),
    Case(ops.cumsum, lambda t: t.cumsum(-1), [(3, 67)], {"dim": -1}),
    Case(ops.cumsum, lambda t: t.cumsum(0), [(0, 3)]),
    Case(ops.cumsum, lambda t: t.cumsum(1), [WITH_NAN], {"dim": 1}, name="true_scan", gradient=UNCHECKED),
    Case(
        ops.cumsum, on_arrays(lambda t: t.cumsum(0)), [MANY_ONES], name="accumulates_in_float32", exact=True
    ),
]
