import functools

import numpy as np
import torch

from popxl import ops
from popxl.errors import DTypeError, ShapeError
from tests.ops.table import (
    COMPLEX,
    NO_GRADIENT,
    OTHER_DTYPES,
    OTHER_REALS,
    Case,
    Input,
    Reject,
    given,
    on_arrays,
)

SPECIAL = [-np.inf, -1, -0.0, 0, 0.5, 1, np.inf, np.nan]
EVERY_PAIR = [given(np.c_[SPECIAL]), given(SPECIAL)]
NO_BROADCAST = Reject(ShapeError, [(2, 3), (2,)])
MASK = Input((3, 67), dtype="bool", differentiable=False)
predicate = functools.partial(Case, gradient=NO_GRADIENT)


def comparisons():
    for op, function in [
        (ops.equal, np.equal),
        (ops.greater, np.greater),
        (ops.greater_equal, np.greater_equal),
        (ops.not_equal, np.not_equal),
        (ops.less, np.less),
        (ops.less_equal, np.less_equal),
    ]:
        row = functools.partial(predicate, op, on_arrays(function))
        yield row(
            [(3, 67), (67,)],
            also=[*OTHER_REALS, "bool"],
            rejects=[NO_BROADCAST, Reject(DTypeError, dtype="float8_152")],
        )
        yield row(EVERY_PAIR, name="special")
        yield row(
            [given([-1, 5, 2**24 + 1], "int32"), given([2**32 - 1, 5, 2**24])],
            name="mixed",
            dtypes=["uint32", "float32"],
        )
        yield row(
            [given([1, 256, 2.0**20], "bfloat16"), given([1, 257, 65504])],
            name="with_bfloat16",
            dtypes=["float16"],
            also=["int32", "float64"],
        )


def connectives():
    for op, function in [(ops.logical_and, np.logical_and), (ops.logical_or, np.logical_or)]:
        row = functools.partial(predicate, op, on_arrays(function))
        yield row(
            [(3, 67), Input((67,), dtype="bool")], dtypes=["bool"], also=OTHER_DTYPES, rejects=[NO_BROADCAST]
        )
        yield row(EVERY_PAIR, name="special")


def classes():
    for op, function in [
        (ops.isnan, np.isnan),
        (ops.isinf, np.isinf),
        (ops.isfinite, np.isfinite),
        (ops.signbit, np.signbit),
    ]:
        yield predicate(op, on_arrays(function), [given(SPECIAL * 9)], also=["float64"])
        yield predicate(op, on_arrays(function), [(5,)], dtypes=["int32"], also=["uint64", "bool"])


CASES = [
    *comparisons(),
    *connectives(),
    *classes(),
    predicate(ops.equal, torch.eq, [given([1j, 1, 1 + 1j]), given(1j)], name="complex", dtypes=COMPLEX),
    predicate(ops.logical_not, torch.logical_not, [(3, 67)], dtypes=["bool"], also=OTHER_DTYPES),
    predicate(ops.logical_not, torch.logical_not, [given(SPECIAL)], name="special"),
    Case(
        ops.where,
        torch.where,
        [MASK, (67,), (3, 1)],
        also=OTHER_DTYPES,
        exact=True,
        saves=1,
        rejects=[
            Reject(DTypeError, [MASK, (), Input((), dtype="int32")]),
            Reject(ShapeError, [MASK, (2,), ()]),
        ],
    ),
    Case(
        ops.where,
        lambda c, a, b: torch.where(c != 0, a, b),
        [given(SPECIAL, differentiable=False), (8,), ()],
        name="float_condition",
        exact=True,
    ),
    Case(
        ops.where,
        torch.where,
        [given([True, False], "bool"), given([1, np.nan]), given([np.inf, 2])],
        name="nan_does_not_leak",
        exact=True,
        twice=False,
    ),
]
