import numpy as np
from torch.nn import functional

import popxl
from popxl import ops
from popxl.errors import DeviceApplicationError, DTypeError, ShapeError
from tests.ops.table import FLOAT8, NO_GRADIENT, Case, Input, Reject, given, on_arrays

SCALE = given(-3, "int32")


def bad_scales(*operands):
    return [
        Reject(ValueError, [*operands, given([0], "int32")]),
        Reject(ValueError, [*operands, given([0], "float32")]),
        Reject(TypeError, [*operands, given(0, "uint32")]),
        Reject(DeviceApplicationError, [*operands, given(32, "int32")]),
    ]


def product(op, oracle, lhs, rhs, rejects=(), name="", **kwargs):
    """A row in which the first operand takes each format in turn."""
    rhs = Input(rhs, dtype="float8_143")
    return Case(
        op,
        oracle,
        [lhs, rhs, SCALE],
        kwargs=kwargs,
        name=name,
        dtypes=FLOAT8,
        results=["float16"],
        gradient=NO_GRADIENT,
        rejects=[
            *rejects,
            *bad_scales(lhs, rhs),
            Reject(TypeError, dtype="float16"),
            Reject(TypeError, [lhs, Input(rhs.shape, dtype="float32"), SCALE]),
        ],
    )


scaled = on_arrays(lambda t, scale: t * 2.0**scale)
scaled_matmul = on_arrays(lambda a, b, scale: np.matmul(a, b) * 2.0**scale)

CASES = [
    *[
        Case(
            ops.pow2scale_cast_to_fp8,
            scaled,
            [(3, 67), SCALE],
            kwargs={"data_type": popxl.dtype.from_name(name)},
            name=name,
            results=[name],
            exact=True,
            gradient=NO_GRADIENT,
            rejects=[
                *bad_scales((2,)),
                Reject(TypeError, data_type=popxl.half),
                Reject(DTypeError, dtype="int32"),
            ],
        )
        for name in FLOAT8
    ],
    *[
        Case(
            ops.pow2scale_cast_from_fp8,
            scaled,
            [(3, 67), SCALE],
            kwargs={"data_type": popxl.dtype.from_name(name)},
            name=name,
            dtypes=FLOAT8,
            results=[name],
            exact=True,
            gradient=NO_GRADIENT,
            rejects=[
                *bad_scales((2,)),
                Reject(TypeError, data_type=popxl.double),
                Reject(DTypeError, dtype=name),
            ],
        )
        for name in ("float32", "float16", "bfloat16")
    ],
    product(
        ops.matmul_pow2scaled,
        scaled_matmul,
        (2, 1, 5, 19),
        (3, 19, 7),
        [Reject(ShapeError, [(2, 3), (2, 3), SCALE]), Reject(ShapeError, [(), (2,), SCALE])],
        available_memory_proportion=0.5,
    ),
    product(ops.matmul_pow2scaled, scaled_matmul, (19,), (19,)),
    product(
        ops.conv_pow2scaled,
        lambda t, weight, scale: functional.conv2d(t, weight, None, (2, 1), 1, groups=2) * 2.0**scale,
        (2, 4, 5, 6),
        (6, 2, 3, 2),
        [Reject(ShapeError, groups=1)],
        stride=(2, 1),
        padding=(1, 1, 1, 1),
        groups=2,
    ),
    product(
        ops.conv_transpose_pow2scaled,
        lambda t, weight, scale: functional.conv_transpose1d(t, weight, None, 2, 0, 1) * 2.0**scale,
        (2, 4, 5),
        (4, 3, 3),
        stride=(2,),
        output_padding=(1,),
    ),
]
