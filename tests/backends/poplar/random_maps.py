"""Random trees of elementwise ops, in every dtype and on broadcast operands, agree with the engine.

It is too slow for every run: `pytest tests/backends/poplar/random_maps.py`.
"""

import random

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.backends.poplar.test_op_table import Trial, disagreements

DTYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float16", "float32"]
SHAPES = [(2, 3), (2, 3), (3,), (2, 1), ()]
ON_ALL = [ops.add, ops.sub, ops.maximum, ops.minimum, lambda a, b: ops.where(ops.greater(a, b), b, -a)]
ON_INTEGERS = [ops.mul, ops.div, ops.fmod, ops.bitwise_xor, ops.shift_left, ops.shift_right]
ON_FLOATS = [lambda a, b: ops.where(ops.logical_not(ops.isinf(a)), a, b), lambda a, b: ops.floor(a) * b]
USES = [lambda t, value: value, ops.add_, lambda t, value: ops.var_updates.copy_var_update_(t, t - value)]


def values(rng, dtype, shape):
    if dtype.startswith("float"):
        choices = [0, 1, -2.5, np.inf, -np.inf, np.nan, 1e9 if dtype == "float32" else 3]
    else:
        limits = np.iinfo(dtype)
        choices = [
            0,
            1,
            3,
            33,
            limits.max,
            limits.max // 3,
            limits.min,
            limits.min // 5,
            -1 if limits.min else 7,
        ]
    return np.array(rng.choices(choices, k=int(np.prod(shape))), dtype).reshape(shape)


def tree(rng, dtype, depth, arrays):
    """A function of the program's inputs. It adds those that it needs to `arrays`."""
    kind, wanted = rng.random(), getattr(popxl, dtype)
    if not depth and kind < 0.3:
        number = values(rng, dtype, ())
        return lambda ts: popxl.constant(number, wanted, downcast=False)
    if not depth:
        position = len(arrays)
        arrays.append(values(rng, dtype, rng.choice(SHAPES)))
        return lambda ts: ts[position]
    if kind < 0.25:
        other = tree(rng, rng.choice(DTYPES), depth - 1, arrays)
        if wanted is popxl.float16:  # a chip's overflow gives no infinity
            return lambda ts: ops.cast(ops.clip(ops.cast(other(ts), popxl.float32), -4, 4), wanted)
        return lambda ts: ops.cast(other(ts), wanted)
    op = rng.choice(ON_ALL + (ON_INTEGERS if wanted.is_int else ON_FLOATS))
    a, b = (tree(rng, dtype, rng.randrange(depth), arrays) for _ in range(2))
    return lambda ts: op(a(ts), b(ts))


def trial(seed):
    rng = random.Random(seed)
    dtype, arrays = rng.choice(DTYPES), []
    arrays.append(values(rng, dtype, SHAPES[0]))
    value, use = tree(rng, dtype, 4, arrays), rng.choice(USES)
    return Trial(f"seed {seed}", lambda *ts: use(ts[0], value(ts)), arrays, 1, 0)


@pytest.mark.parametrize("first", [0, 500])
def test_random_trees(sdk, first):
    failures = list(disagreements([trial(seed) for seed in range(first, first + 500)], is_strided=False))
    assert not failures, "\n".join(failures)
