import numpy as np
import torch

from popxl import ops
from popxl.errors import DTypeError, ShapeError
from tests.ops.table import UNCHECKED, Case, Reject, between, given

TIES = given([[1, 3, 3, 0, 4], [2, 2, -1, -1, 0]])
NANS = given([1, np.nan, 5, np.nan, 0])
EXTREMES = {"results": [None, "int32"], "exact": True, "twice": False}

CASES = [
    Case(ops.cummax, lambda t: t.cummax(1), [TIES], {"dim": -1}, also=["int32"], **EXTREMES),
    Case(
        ops.cummin, lambda t: t.cummin(1), [TIES], {"dim": 1}, rejects=[Reject(ShapeError, dim=2)], **EXTREMES
    ),
    Case(
        ops.cummax,
        lambda t: t.cummax(0),
        [NANS],
        name="nan",
        dtypes=["float32"],
        gradient=UNCHECKED,
        **EXTREMES,
    ),
    Case(ops.cumprod, lambda t: t.cumprod(1), [TIES], {"dim": 1}, also=["int32"], twice=False),
    Case(
        ops.logcumsumexp,
        lambda t: t.logcumsumexp(0),
        [(5, 2)],
        data=between(100, 104),
        twice=False,
        rejects=[Reject(DTypeError, dtype="int32")],
    ),
    Case(
        ops.logcumsumexp,
        lambda t: torch.logcumsumexp(t, 0),
        [given([-np.inf, -np.inf, 0, np.inf, 1])],
        name="infinite",
        dtypes=["float32"],
        gradient=UNCHECKED,
    ),
]
