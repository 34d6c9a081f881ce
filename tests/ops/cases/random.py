import numpy as np
import torch

from popxl import dtypes, ops
from popxl.errors import CoreError, DTypeError, ShapeError
from popxl.ops.threefry import random_bits
from tests.ops import random_oracle as oracle
from tests.ops.table import NO_GRADIENT, Case, Input, Reject, any_bits, on_arrays

SEED = Input((2,), any_bits, "uint32", differentiable=False)
MODIFIER = Input((), any_bits, "uint32")
WRONG_SHAPE, WRONG_DTYPE = Input((1, 2), dtype="uint32"), Input((2,), dtype="int32")
BAD_SEEDS = [Reject(ShapeError, [WRONG_SHAPE]), Reject(DTypeError, [WRONG_DTYPE])]
BAD_DROPOUTS = [
    Reject(ShapeError, [(3, 67), WRONG_SHAPE]),
    Reject(DTypeError, [(3, 67), WRONG_DTYPE]),
    Reject(DTypeError, dtype="int32"),
]


def dropped(p, shape=None):
    def expected(t, seed):
        fraction = oracle.words(seed, t.shape if shape is None else shape)[0] / 2**32
        return t * torch.tensor(fraction >= p) / (1 - p)

    return expected


def draw(op, expected, dtype, rejects=(), **kwargs):
    return Case(
        op,
        on_arrays(expected),
        [SEED],
        kwargs={**kwargs, "dtype": dtypes.dtype.from_name(dtype)},
        name=f"{dtype}-{len(kwargs['shape'])}d",
        dtypes=[dtype],
        gradient=NO_GRADIENT,
        tolerance=4 if op is ops.random_normal else 1,
        rejects=rejects,
    )


def with_dtype(dtype):
    return lambda op, seed, **kwargs: op(seed, **{**kwargs, "dtype": dtype})


def uniform_integers(dtype):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return draw(
        ops.random_uniform,
        lambda s: oracle.integers(s, (67,), low, high),
        dtype,
        shape=[67],
        low=low,
        high=high,
    )


CASES = [
    Case(
        random_bits,
        on_arrays(lambda seed: oracle.words(seed, (3, 67))),
        [SEED],
        kwargs={"shape": (3, 67)},
        dtypes=["uint32"],
    ),
    Case(
        ops.create_random_seed,
        on_arrays(oracle.child),
        [SEED, MODIFIER],
        dtypes=["uint32"],
        gradient=NO_GRADIENT,
        rejects=[
            Reject(ShapeError, [WRONG_SHAPE, MODIFIER]),
            Reject(DTypeError, [WRONG_DTYPE, MODIFIER]),
            Reject(ShapeError, [SEED, (1,)]),
            Reject(DTypeError, [SEED, ()], dtype="int32"),
        ],
    ),
    *[
        Case(
            ops.split_random_seed,
            on_arrays(lambda seed, n=n: [oracle.child(seed, i) for i in range(n)]),
            [SEED],
            kwargs={"n": n},
            name=f"into_{n}",
            dtypes=["uint32"],
            rejects=[
                Reject(ValueError, [WRONG_SHAPE]),
                Reject(ValueError, [WRONG_DTYPE]),
                Reject(ValueError, n=-1),
            ],
        )
        for n in (1, 3)
    ],
    Case(
        ops.dropout,
        dropped(0.3),
        [(3, 67), SEED],
        kwargs={"p": 0.3},
        also=["float64"],
        saves=1,
        rejects=[
            *BAD_DROPOUTS,
            *[Reject(CoreError, p=p) for p in (-0.1, 1.1, np.nan)],
            Reject(TypeError, p="0"),
        ],
    ),
    *[
        Case(ops.dropout, dropped(0.1), [shape, SEED], kwargs={"p": 0.1}, twice=False)
        for shape in [(), (0, 2)]
    ],
    Case(ops.dropout, lambda t, seed: t, [(5,), SEED], kwargs={"p": 0}, name="none", exact=True),
    Case(ops.dropout, lambda t, seed: t * 0, [(5,), SEED], kwargs={"p": 1}, name="all", exact=True),
    Case(
        ops.shaped_dropout,
        dropped(0.5, (9, 1)),
        [(2, 9, 5), SEED],
        kwargs={"shape": (9, 1), "ratio": 0.5},
        saves=1,
        rejects=[
            Reject(ShapeError, shape=(2,)),
            Reject(ShapeError, shape=(1, 2, 9, 5)),
            Reject(CoreError, ratio=2),
            Reject(ShapeError, [(9, 5), WRONG_SHAPE]),
            Reject(DTypeError, [(9, 5), WRONG_DTYPE]),
        ],
    ),
    *[
        Case(
            ops.shaped_dropout,
            lambda t, seed, ratio=ratio: t * (1 - ratio),
            [(2, 5), SEED],
            kwargs={"shape": (5,), "ratio": ratio},
            name=f"ratio_{ratio}",
            exact=True,
            twice=False,
        )
        for ratio in (0, 1)
    ],
    *[
        draw(
            ops.random_uniform,
            lambda seed: oracle.fractions(seed, (3, 67))[0] * 5 - 2,
            dtype,
            shape=(3, 67),
            low=-2,
            high=3,
            rejects=[
                *BAD_SEEDS,
                Reject(DTypeError, call=with_dtype(dtypes.float8_143)),
                *[Reject(ValueError, high=high) for high in (-3, np.inf, np.nan)],
            ],
        )
        for dtype in ("float32", "float16", "bfloat16", "float64")
    ],
    draw(ops.random_uniform, lambda seed: oracle.fractions(seed, ())[0], "float32", shape=()),
    draw(
        ops.random_uniform,
        lambda seed: oracle.integers(seed, (3, 67), -2, 3),
        "int32",
        shape=(3, 67),
        low=-2.5,
        high=3.0,
        rejects=[Reject(ValueError, high=-2.25), Reject(ValueError, high=2**31)],
    ),
    *map(uniform_integers, ["int8", "int32", "uint32", "int64"]),
    *[
        draw(
            ops.random_normal,
            lambda seed: oracle.normal(seed, (3, 67)) * 0.5 + 2,
            dtype,
            shape=(3, 67),
            mean=2,
            std=0.5,
            rejects=[*BAD_SEEDS, Reject(DTypeError, call=with_dtype(dtypes.int32))],
        )
        for dtype in ("float32", "float16", "bfloat16")
    ],
]
