import numpy as np
import torch

from popxl import ops
from popxl.errors import DTypeError, ShapeError
from tests.ops.table import INTEGERS, Case, Input, Reject, given, on_arrays

SPECIAL = [-np.inf, -7, -1, -0.1, 0, 0.1, 1, 6, np.inf, np.nan]
DIVISORS = Input((67,), lambda rng, shape, _: rng.uniform(0.25, 2, shape) * rng.choice([-1, 1], shape))
REJECTS = [Reject(ShapeError, [(2, 3), (2,)]), Reject(DTypeError, [(2,), Input((2,), dtype="int32")])]


def rows():
    for op, in_torch, in_numpy in [
        (ops.floor_divide, lambda a, b: torch.div(a, b, rounding_mode="floor"), np.floor_divide),
        (ops.remainder, torch.remainder, np.remainder),
    ]:
        yield Case(op, in_torch, [(3, 67), DIVISORS], rejects=REJECTS)
        yield Case(op, on_arrays(in_numpy), [given(np.c_[SPECIAL]), given(SPECIAL)], name="special")
        yield Case(op, on_arrays(in_numpy), [(9, 1), (67,)], name="integers", dtypes=["int32"], also=INTEGERS)


CASES = list(rows())
