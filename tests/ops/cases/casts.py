import numpy as np
import torch

import popxl
from popxl import ops
from tests.ops.table import (
    COMPLEX,
    FLOAT8,
    INTEGERS,
    NO_GRADIENT,
    OTHER_DTYPES,
    OTHER_REALS,
    Case,
    Reject,
    any_bits,
    given,
    on_arrays,
)

FLOATS = ("bfloat16", "float16", "float32", "float64")
OUT_OF_RANGE = given(
    [-np.inf, -1e30, -(2.0**31), -300.7, -1.9, -0.5, 0.9, 127.5, 2.0**31, 2.0**63, np.inf, np.nan]
)


def cast(target, oracle, operand, name, **fields):
    arguments = {"data_type": popxl.dtype.from_name(target)}
    return Case(
        ops.cast,
        oracle,
        [operand],
        arguments,
        name=f"{name}_to_{target}",
        results=[target],
        exact=True,
        **fields,
    )


def saturated(target):
    low, high = np.iinfo(target).min, np.iinfo(target).max
    return on_arrays(
        lambda t: np.array([int(min(max(x, low), high)) for x in np.nan_to_num(t).tolist()], target)
    )


# The harness converts an oracle's result with NumPy's `astype`, which rounds to nearest even and wraps.
unchanged = on_arrays(lambda t: t)

CASES = [
    cast(
        "float16",
        torch.clone,
        (3, 67),
        "floats",
        saves=0,
        rejects=[Reject(TypeError, data_type=popxl.float8_143), Reject(ValueError, data_type="real")],
    ),
    cast("float32", torch.clone, (), "scalar"),
    *[
        cast(target, unchanged, (199,), "any", data=any_bits, also=[*OTHER_REALS, "bool", *FLOAT8])
        for target in FLOATS
    ],
    *[
        cast(target, saturated(target), OUT_OF_RANGE, "saturates", dtypes=["float32"], also=FLOATS)
        for target in INTEGERS
    ],
    *[
        cast(target, unchanged, (67,), "wraps", data=any_bits, dtypes=["int32"], also=[*INTEGERS, "bool"])
        for target in ("int8", "uint16", "uint32", "int64")
    ],
    *[cast(target, unchanged, (5,), "numbers", also=["int32", *COMPLEX]) for target in COMPLEX],
    cast(
        "bool",
        on_arrays(lambda t: t != 0),
        given([-0.0, 0, 0.25, 256, np.nan]),
        "floats",
        also=["float64", *COMPLEX],
    ),
    cast(
        "bool", on_arrays(lambda t: t != 0), given([0, 1, 256]), "integers", dtypes=["int32"], also=INTEGERS
    ),
    cast("float32", unchanged, (5,), "no_gradient", dtypes=["int32"], gradient=NO_GRADIENT),
    Case(ops.identity, torch.clone, [(3, 5)], also=OTHER_DTYPES, exact=True, saves=0),
    Case(
        ops.detach,
        torch.clone,
        [(3, 5)],
        view=ops.detach_,
        also=OTHER_DTYPES,
        exact=True,
        gradient=NO_GRADIENT,
    ),
    Case(ops.detach_, lambda t: t * t.detach(), [(5,)], call=lambda op, t: t * op(t), name="one_path"),
]
