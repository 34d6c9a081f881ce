import numpy as np
import torch

from popxl import ops
from popxl.errors import DTypeError, ShapeError
from tests.ops.oracles import MOVED
from tests.ops.table import Case, Input, Reject, on_arrays


def counted(arguments, result, dtypes=(), **fields):
    """The dtype is asked for only if `dtypes` holds it."""
    return Case(
        ops.arange,
        on_arrays(lambda: np.arange(*arguments, dtype=result if "int" in result else None)),
        [],
        {"dtype": result} if dtypes else {},
        lambda op, **kwargs: op(*arguments, **kwargs),
        name=",".join(map(str, arguments)),
        dtypes=[result],
        **fields,
    )


def triangles():
    for op, function in [(ops.tril, torch.tril), (ops.triu, torch.triu)]:
        yield Case(
            op, function, [(2, 3, 5)], also=MOVED[2:], exact=True, rejects=[Reject(ShapeError, [(3,)])]
        )
        for k in (-1, 2, -(2**40)):
            oracle = on_arrays(lambda t, k=k, name=op.__name__: getattr(np, name)(t, k))
            yield Case(op, oracle, [(4, 3)], {"diagonal": k}, name=str(k), dtypes=["float32"], exact=True)


CASES = [
    counted(
        (67,),
        "int32",
        rejects=[
            Reject(ValueError, call=lambda op: op(0, 5, 0)),
            Reject(ValueError, call=lambda op: op(np.inf)),
            Reject(ValueError, call=lambda op: op(257, dtype="uint8")),
            Reject(DTypeError, call=lambda op: op(0, 2, 0.5, "int32")),
        ],
    ),
    counted((5, -6, -3), "int32"),
    counted((3, 3), "int32"),
    counted((0.5, 2, 0.1), "float32", exact=True),
    counted((4099,), "float16", dtypes=["float16"], exact=True),
    counted((515,), "bfloat16", dtypes=["bfloat16"], exact=True),
    counted((2**62, 2**62 + 5), "int64", dtypes=["int64"]),
    *triangles(),
    Case(
        ops.masked_fill,
        lambda t, mask: t.masked_fill(mask, -np.inf),
        [(3, 67), Input((67,), dtype="bool", differentiable=False)],
        {"value": -np.inf},
        exact=True,
        saves=1,
        rejects=[
            Reject(ShapeError, [(3,), Input((2, 3), dtype="bool")]),
            Reject(ValueError, dtype="int32"),
            Reject(TypeError, value="0"),
        ],
    ),
]
