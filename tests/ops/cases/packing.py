import numpy as np

from popxl import ops
from popxl.errors import DTypeError, ShapeError
from tests.ops.table import INTEGERS, NO_GRADIENT, Case, Reject, any_bits, on_arrays


def unpacked(signed, high_first, **fields):
    def oracle(packed):
        """The fields are the hexadecimal digits."""
        words = [f"{word:0{2 * packed.itemsize}x}" for word in packed.view(f"u{packed.itemsize}").flat]
        digits = np.array([int(digit, 16) for word in words for digit in word[:: 1 if high_first else -1]])
        return np.where(signed & (digits > 7), digits - 16, digits).reshape(len(packed), -1)

    return Case(
        ops.unpack_4bit,
        on_arrays(oracle),
        [(2, 9)],
        {"signed": signed, "high_first": high_first},
        name="signed" if signed else "unsigned",
        data=any_bits,
        dtypes=["uint8"],
        also=INTEGERS,
        results=["int8" if signed else "uint8"],
        gradient=NO_GRADIENT,
        **fields,
    )


CASES = [
    unpacked(False, False, rejects=[Reject(DTypeError, dtype="float32"), Reject(ShapeError, [()])]),
    unpacked(True, True),
]
