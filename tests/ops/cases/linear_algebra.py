import numpy as np
import torch

import popxl
from popxl import ops
from popxl.errors import DTypeError, ShapeError
from tests.ops.table import (
    INTEGERS,
    OTHER_NUMBERS,
    UNCHECKED,
    Case,
    Input,
    Reject,
    any_bits,
    given,
    on_arrays,
)

SHAPES = [
    [(7, 35), (35, 19)],
    [(5,), (5,)],
    [(5,), (2, 5, 3)],
    [(2, 3, 5), (5,)],
    [(2, 3, 5), (5, 4)],
    [(3, 5), (2, 5, 4)],
    [(2, 1, 3, 5), (4, 5, 2)],
    [(3, 0), (0, 2)],
    [(2, 0, 3), (3, 2)],
]
REJECTS = [
    Reject(ShapeError, [(2, 5), (4, 3)], match="5 != 4"),
    Reject(ShapeError, [(), (3,)]),
    Reject(ShapeError, [(2, 3, 3), (4, 3, 3)]),
    Reject(DTypeError, dtype="float8_143"),
    Reject(DTypeError, [(3,), Input((3,), dtype="float16")]),
    Reject(ValueError, partials_type=popxl.int32),
]
HINTS = {"available_memory_proportion": 0.2, "partials_type": popxl.float16}


def giving(output, **fields):
    arguments = {"output_type": popxl.dtype.from_name(output)}
    return Case(
        ops.matmul, torch.matmul, [(3, 9), (9, 2)], arguments, name=f"to_{output}", results=[output], **fields
    )


CASES = [
    *[Case(ops.matmul, torch.matmul, shapes, saves=2) for shapes in SHAPES],
    Case(
        ops.matmul, torch.matmul, [(2, 5), (5, 3)], HINTS, name="hints", also=OTHER_NUMBERS, rejects=REJECTS
    ),
    Case(
        ops.matmul,
        on_arrays(np.matmul),
        [(3, 9), (9, 2)],
        name="wraps",
        data=any_bits,
        dtypes=["int32"],
        also=INTEGERS,
    ),
    giving("float32", also=["bfloat16", "int32"]),
    giving("float16", also=["bfloat16"]),
    giving("bfloat16", twice=False, gradient=UNCHECKED),
    giving("int32", dtypes=["int16"]),
    Case(
        ops.matmul,
        torch.matmul,
        [given(np.ones(5000))] * 2,
        name="accumulates_in_float32",
        exact=True,
        gradient=UNCHECKED,
    ),
    Case(
        ops.matmul,
        torch.matmul,
        [given([1 + 2.0**-22, 1]), given([1.0, -1])],
        name="full_precision",
        dtypes=["float32"],
        exact=True,
    ),
]
