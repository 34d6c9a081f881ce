import functools

import numpy as np
import torch

from popxl import ops
from popxl.errors import DTypeError, ShapeError
from tests.ops.table import (
    COMPLEX,
    INTEGERS,
    OTHER_REALS,
    SIGNED,
    UNCHECKED,
    Case,
    Input,
    Reject,
    any_bits,
    between,
    given,
    magnitude,
    on_arrays,
    positive,
)

SHAPES = [[(3, 67), (3, 67)], [(2, 1, 5), (3, 1)], [(), ()], [(0, 3), (3,)]]
SPECIAL = [-np.inf, -2.5, -1.5, -0.5, -0.0, 0.0, 0.5, 1.5, 2.5, np.inf, np.nan]
MISMATCHES = [
    Reject(ShapeError, [(2, 3), (2,)]),
    Reject(DTypeError, [(3,), Input((3,), dtype="float16")]),
    Reject(DTypeError, [(3,), Input((), dtype="int32")]),
    Reject(DTypeError, dtype="float8_143"),
]


def truncated_quotient(a, b):
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def on_integers(function):
    """An oracle in Python's unbounded integers, whose results then wrap."""

    def oracle(*arrays):
        exact = np.frompyfunc(function, len(arrays), 1)(*[array.astype(object) for array in arrays])
        return (exact % 2**64).astype(np.uint64)

    return on_arrays(oracle)


def edges(rng, shape, dtype):
    limits = np.iinfo(dtype)
    return rng.choice(np.array([limits.min, limits.max, 0, 1, 2, 7, -1 if limits.min else 3], dtype), shape)


def ties_take_all(extremum):
    def gradient(g, *ts):
        result = functools.reduce(extremum, ts)
        return [(g * (t == result)).sum_to_size(t.shape) for t in ts]

    return gradient


def four_rules():
    for op, oracle, exact_integers, saves in [
        (ops.add, torch.add, lambda a, b: a + b, 0),
        (ops.sub, torch.sub, lambda a, b: a - b, 0),
        (ops.mul, torch.mul, lambda a, b: a * b, 2),
        (ops.div, torch.div, truncated_quotient, 2),
    ]:
        for lhs, rhs in SHAPES:
            yield Case(op, oracle, [lhs, Input(rhs, positive)], exact=True, saves=saves)
        yield Case(
            op, oracle, [(4099,)] * 2, name="correctly_rounded", data=any_bits, exact=True, gradient=UNCHECKED
        )
        yield Case(op, oracle, [(7,)] * 2, name="wide", dtypes=["float64"], also=COMPLEX)
        yield Case(op, oracle, [(3,)] * 2, name="mismatches", gradient=UNCHECKED, rejects=MISMATCHES)
        yield Case(
            op,
            on_integers(exact_integers),
            [(199,)] * 2,
            name="wraps",
            data=edges,
            dtypes=["int32"],
            also=INTEGERS,
        )


def extrema():
    for op, oracle in [(ops.maximum, torch.maximum), (ops.minimum, torch.minimum)]:
        row = functools.partial(
            Case,
            op,
            lambda *ts, pair=oracle: functools.reduce(pair, ts),
            exact=True,
            gradient=ties_take_all(oracle),
        )
        yield row([(3, 67), (67,), ()], also=OTHER_REALS, rejects=[*MISMATCHES, Reject(ValueError, [])])
        yield row([(5,)])
        yield row([given([1.0, 2, 3]), given([1.0, 3, 2]), given([1.0, 3, 3])], name="ties")
        yield row([given([np.nan, 1.0]), given([1.0, np.nan])], name="nan", gradient=UNCHECKED)
    for op, oracle in [(ops.maximum_sharing_ties, torch.maximum), (ops.minimum_sharing_ties, torch.minimum)]:
        yield Case(op, oracle, [(3, 67), (67,)], exact=True, also=["int32"], rejects=MISMATCHES)
        yield Case(op, oracle, [given([1.0, 2, 3]), given([1.0, 3, 2])], name="ties", exact=True)


def stepwise():
    def whole(rounding):
        return lambda t: rounding(t) if t.is_floating_point() else t

    for op, oracle in [
        (ops.floor, whole(torch.floor)),
        (ops.ceil, whole(torch.ceil)),
        (ops.round, whole(torch.round)),
        (ops.trunc, whole(torch.trunc)),
        (ops.sign, lambda t: torch.sign(t.nan_to_num())),
    ]:
        yield Case(op, oracle, [(3, 67)], also=OTHER_REALS, exact=True, saves=0)
        yield Case(op, oracle, [given(SPECIAL)], name="special", exact=True, gradient=UNCHECKED)


def clip(low, high, operand, name, **fields):
    return Case(
        ops.clip,
        lambda t: t.clamp(low, high),
        [operand],
        {"min": low, "max": high},
        name=name,
        exact=True,
        **fields,
    )


def power(exponent, **fields):
    return Case(ops.pow, lambda t: t**exponent, [(67,)], {"e": exponent}, name=f"number_{exponent}", **fields)


def increment_mod(increment, modulus, oracle, name, **fields):
    arguments = {"increment": increment, "modulus": modulus}
    return Case(
        ops.increment_mod,
        oracle,
        [(67,)],
        arguments,
        name=name,
        in_place=ops.increment_mod_,
        **fields,
    )


SCALE = Input((1,), positive, "float32")

CASES = [
    *four_rules(),
    *extrema(),
    *stepwise(),
    Case(ops.add, torch.add, [(3, 67), (67,)], in_place=ops.add_, exact=True),
    Case(
        ops.add_,
        torch.add,
        [(), ()],
        in_place=ops.add_,
        dtypes=["float32", "int32"],
        rejects=[*MISMATCHES, Reject(ShapeError, [(3,), (2, 3)])],
    ),
    Case(ops.mul, torch.mul, [(3, 67), SCALE], name="half_by_float", dtypes=["float16", "bfloat16"]),
    Case(ops.mul, torch.mul, [SCALE, (3, 67)], name="float_by_half", dtypes=["float16"]),
    Case(
        ops.mul,
        torch.mul,
        [given([2.0**-20, 0.25]), given(2.0**17, "float32")],
        name="scale_beyond_half",
        dtypes=["float16"],
        exact=True,
        gradient=UNCHECKED,
    ),
    Case(ops.mul, lambda t: t * t, [(5,)], call=lambda op, t: op(t, t), name="square", saves=1),
    Case(
        ops.fmod,
        torch.fmod,
        [(3, 67), (67,)],
        exact=True,
        also=["float64"],
        rejects=MISMATCHES,
    ),
    Case(
        ops.fmod,
        on_integers(lambda a, b: b and a - truncated_quotient(a, b) * b),
        [(199,)] * 2,
        name="integers",
        data=edges,
        dtypes=["int32"],
        also=INTEGERS,
    ),
    Case(ops.fmod, on_arrays(np.fmod), [given(np.c_[SPECIAL]), given(SPECIAL)], name="special", exact=True),
    Case(
        ops.pow, torch.pow, [Input((3, 67), positive), (67,)], also=["float64", *COMPLEX], rejects=MISMATCHES
    ),
    Case(
        ops.pow,
        on_arrays(np.power),
        [given(np.c_[[*SPECIAL, -1, 1]]), given([*SPECIAL, -3, 2, 3])],
        name="special",
    ),
    Case(ops.power, torch.pow, [Input((3, 5), positive), (5,)], twice=False, rejects=MISMATCHES),
    Case(ops.power, torch.pow, [given(np.c_[-2:3]), given(np.r_[-3:3])], name="integers", dtypes=["int32"]),
    Case(ops.pow, torch.pow, [given([0.0, 0, 0, 2]), given([0.0, 1, 2, 0])], name="zeros", twice=False),
    Case(
        ops.pow,
        lambda t: t**0,
        [given([*SPECIAL, -1])],
        {"e": 0},
        name="exponent_0",
        gradient=lambda g, t: torch.zeros_like(t),
        twice=False,
    ),
    Case(
        ops.pow,
        on_integers(lambda a, b: 0 if b < 0 else pow(a, b, 2**64)),
        [(199,)] * 2,
        name="integers",
        data=edges,
        dtypes=["int32"],
        also=INTEGERS,
    ),
    power(
        2,
        also=OTHER_REALS,
        saves=1,
        exact=True,
        rejects=[
            Reject(DTypeError, dtype="int32", e=0.5),
            Reject(TypeError, e="2"),
            Reject(TypeError, dtype="int32", e=None),
        ],
    ),
    power(-2, data=positive, saves=1),
    power(3.0, also=["int32"], saves=1),
    power(0.5, data=positive, saves=1),
    Case(
        ops.pow,
        lambda t: 0 * t,
        [given([0, 1, 3])],
        {"e": -1},
        name="negative_number",
        dtypes=["int32", "uint32"],
    ),
    Case(ops.negate, torch.neg, [(3, 67)], also=[*OTHER_REALS, *COMPLEX], exact=True, saves=0),
    Case(
        ops.negate,
        on_integers(lambda a: -a),
        [(67,)],
        name="wraps",
        data=edges,
        dtypes=["int32"],
        also=INTEGERS,
    ),
    Case(ops.abs, magnitude, [(3, 67)], also=OTHER_REALS, exact=True, saves=1),
    Case(ops.abs, magnitude, [given([-1.0, 0.0])], name="at_zero"),
    Case(ops.abs, on_integers(abs), [(67,)], name="wraps", data=edges, dtypes=["int32"], also=INTEGERS),
    clip(-0.5, 0.75, (3, 67), "inside", also=["float64"], saves=1, rejects=[Reject(TypeError, min=None)]),
    clip(-1, 2, given([-2.0, -1, 0, 2, 3]), "on_the_bounds", gradient=lambda g, t: g * (t == 0)),
    clip(2, 1, (5,), "crossed_bounds", also=SIGNED),
    clip(-1, 1, given(SPECIAL), "special", gradient=UNCHECKED),
    Case(
        ops.clip,
        lambda t: t.clamp(-65504, 65504),
        [given(SPECIAL)],
        name="half_is_finite",
        dtypes=["float16"],
        gradient=UNCHECKED,
    ),
    Case(
        ops.clip,
        on_arrays(lambda t: t),
        [given(SPECIAL)],
        name="unbounded",
        dtypes=["float32"],
        also=["bfloat16"],
    ),
    Case(
        ops.clip,
        on_arrays(lambda t: np.maximum(t, 2)),
        [(67,)],
        {"min": 2.0},
        name="integers",
        data=edges,
        dtypes=["int32"],
        also=INTEGERS,
        rejects=[Reject(ValueError, max=np.nan, match="NaN")],
    ),
    increment_mod(
        1.5,
        2.5,
        lambda t: torch.fmod(t + 1.5, 2.5),
        "floats",
        data=between(-8, 8),
        rejects=[Reject(DTypeError, dtype=name) for name in ("bool", "int64", "uint64", "float64")],
    ),
    increment_mod(
        2.0,
        4.0,
        lambda t: torch.fmod(t + 2, 4),
        "integers",
        dtypes=["int32", "uint32"],
        also=["int8", "uint16"],
        rejects=[Reject(ValueError, modulus=np.inf), Reject(TypeError, increment=None)],
    ),
    increment_mod(-1.0, 3, lambda t: (t - 1) % 3, "counts_down", dtypes=["uint32"]),
]
