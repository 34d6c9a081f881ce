import functools

import numpy as np

import popxl
from popxl import ops
from popxl.errors import DTypeError
from tests.ops.table import INTEGERS, NO_GRADIENT, Case, Input, Reject, any_bits, between, on_arrays

row = functools.partial(
    Case,
    data=any_bits,
    dtypes=["uint32"],
    gradient=NO_GRADIENT,
    rejects=[Reject(DTypeError, dtype="float32")],
)
COUNTS = Input((199,), between(-3, 70))


def shifted(shift):
    def oracle(t, counts):
        width = 8 * t.itemsize
        pairs = zip(t.tolist(), counts.tolist(), strict=True)
        return np.array(
            [shift(n, count if 0 <= count < width else width) % 2**64 for n, count in pairs], np.uint64
        )

    return on_arrays(oracle)


CASES = [
    row(ops.bitwise_and, on_arrays(np.bitwise_and), [(3, 67), (67,)], also=[*INTEGERS, "bool"]),
    row(ops.bitwise_or, on_arrays(np.bitwise_or), [(3, 67), (67,)], also=[*INTEGERS, "bool"]),
    row(ops.bitwise_xor, on_arrays(np.bitwise_xor), [(3, 67), (67,)], also=[*INTEGERS, "bool"]),
    row(ops.bitwise_not, on_arrays(np.invert), [(3, 67)], also=[*INTEGERS, "bool"]),
    row(ops.shift_left, shifted(lambda n, count: n << count), [(199,), COUNTS], also=INTEGERS),
    row(ops.shift_right, shifted(lambda n, count: n >> count), [(199,), COUNTS], also=INTEGERS),
    row(
        ops.bitcast,
        on_arrays(lambda t: t.view(np.float32)),
        [(3, 67)],
        {"data_type": popxl.float32},
        also=["int32"],
        results=["float32"],
        exact=True,
        rejects=[Reject(DTypeError, dtype="float16"), Reject(DTypeError, dtype="int8", data_type=popxl.bool)],
    ),
]
