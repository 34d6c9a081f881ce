import math

import torch

from popxl import ops
from popxl.errors import DTypeError
from tests.ops.table import Case, Reject, given

GAMMAS = given([-7.3, -0.6, 0.2, 0.4, 1, 1.3, 2, 3.6, 9.7, 10.5, 300])
WIDE = {"also": ["float64"], "twice": False}

CASES = [
    Case(ops.lgamma, torch.lgamma, [GAMMAS], rejects=[Reject(DTypeError, dtype="int32")], **WIDE),
    Case(ops.digamma, torch.digamma, [GAMMAS], **WIDE),
    Case(
        ops.polygamma,
        lambda t: t.polygamma(2),
        [GAMMAS],
        {"n": 2},
        rejects=[Reject(ValueError, n=-1), Reject(ValueError, n=11)],
        **WIDE,
    ),
    Case(ops.erfinv, torch.erfinv, [given([-0.99, -0.5, 0, 1e-4, 0.3, 0.9])], **WIDE),
    Case(
        ops.erfcinv,
        lambda t: torch.special.ndtri(t / 2) / -math.sqrt(2),
        [given([1e-3, 0.1, 0.6, 1, 1.9])],
        **WIDE,
    ),
]
