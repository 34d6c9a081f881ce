import math

import numpy as np
import torch

from popxl import ops
from popxl.errors import DTypeError
from tests.ops.table import (
    COMPLEX,
    INTEGERS,
    UNCHECKED,
    Case,
    Reject,
    any_bits,
    between,
    given,
    normal,
    on_arrays,
    positive,
)

SPECIAL = given([-np.inf, -1000, -1, -0.0, 0, 1, 1000, np.inf, np.nan])
AXES = [-np.inf, -1, -0.0, 0, 1, np.inf]
FUNCTIONS = [
    (ops.sqrt, torch.sqrt, positive, COMPLEX),
    (ops.exp, torch.exp, normal, COMPLEX),
    (ops.log, torch.log, positive, COMPLEX),
    (ops.log2, torch.log2, positive, ()),
    (ops.sin, torch.sin, normal, COMPLEX),
    (ops.cos, torch.cos, normal, COMPLEX),
    (ops.tanh, torch.tanh, normal, COMPLEX),
    (ops.erf, torch.erf, normal, ()),
    (ops.erfc, torch.erfc, between(-4, 4), ()),
    (ops.log1p, torch.log1p, between(-0.9, 9), COMPLEX),
    (ops.expm1, torch.expm1, normal, ()),
    (ops.tan, torch.tan, between(-1.3, 1.3), COMPLEX),
    (ops.asin, torch.asin, between(-0.9, 0.9), ()),
    (ops.acos, torch.acos, between(-0.9, 0.9), ()),
    (ops.atan, torch.atan, between(-9, 9), ()),
    (ops.sinh, torch.sinh, normal, ()),
    (ops.cosh, torch.cosh, normal, ()),
    (ops.asinh, torch.asinh, between(-9, 9), ()),
    (ops.acosh, torch.acosh, between(1.1, 9), ()),
    (ops.atanh, torch.atanh, between(-0.9, 0.9), COMPLEX),
]


def powers_of_two(rng, shape, dtype):
    limits = np.finfo(dtype)
    return np.ldexp(1.0, np.resize(np.arange(limits.minexp - limits.nmant, limits.maxexp), shape))


def integer_root(t):
    return np.array([math.isqrt(max(n, 0)) for n in t.tolist()], t.dtype)


CASES = [
    *[
        Case(
            op,
            oracle,
            [(3, 67)],
            data=data,
            also=["float64", *also],
            saves=1,
            rejects=[Reject(DTypeError, dtype="bool")],
        )
        for op, oracle, data, also in FUNCTIONS
    ],
    *[Case(op, oracle, [SPECIAL], name="special", gradient=UNCHECKED) for op, oracle, _, _ in FUNCTIONS],
    Case(
        ops.atan2,
        torch.atan2,
        [(3, 67), (67,)],
        also=["float64"],
        rejects=[Reject(DTypeError, dtype="int32")],
    ),
    Case(ops.atan2, torch.atan2, [given(np.c_[AXES]), given(AXES)], name="special", gradient=UNCHECKED),
    Case(
        ops.atan2, torch.atan2, [given(0.0)] * 2, name="origin", gradient=lambda g, y, x: [y, x], twice=False
    ),
    Case(ops.exp, torch.exp, [()], in_place=ops.exp_, rejects=[Reject(DTypeError, dtype="int32")]),
    Case(ops.exp, torch.exp, [(2, 35)], in_place=ops.exp_),
    Case(ops.sqrt, on_arrays(np.sqrt), [(4099,)], name="correctly_rounded", data=any_bits, exact=True),
    Case(
        ops.sqrt,
        on_arrays(integer_root),
        [(67,)],
        name="truncates",
        data=any_bits,
        dtypes=["int32"],
        also=INTEGERS,
    ),
    Case(
        ops.log2,
        on_arrays(lambda t: np.frexp(t)[1] - 1),
        [(277,)],
        name="powers_of_two",
        data=powers_of_two,
        exact=True,
    ),
]
