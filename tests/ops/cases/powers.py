import numpy as np
import torch

from popxl import ops
from popxl.errors import DTypeError
from tests.ops.table import OTHER_REALS, Case, Reject, given, on_arrays, positive

FLOATS_ONLY = [Reject(DTypeError, dtype="int32")]

CASES = [
    Case(ops.square, torch.square, [(3, 67)], also=OTHER_REALS, exact=True),
    Case(ops.reciprocal, torch.reciprocal, [(3, 67)], data=positive, also=["complex64"], rejects=FLOATS_ONLY),
    Case(ops.rsqrt, torch.rsqrt, [(3, 67)], data=positive, also=["float64"], rejects=FLOATS_ONLY),
    Case(ops.rsqrt, on_arrays(lambda t: 1 / np.sqrt(t)), [given([0, -0.0, -1, np.inf])], name="special"),
]
