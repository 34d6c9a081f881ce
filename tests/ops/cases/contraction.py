import functools

import torch

from popxl import ops
from popxl.errors import DTypeError, ShapeError
from tests.ops.oracles import indices
from tests.ops.table import Case, Input, Reject, given


def summed(equation, *shapes, twice=False, **fields):
    def call(op, *ts, equation):
        return op(equation, *ts)

    oracle = functools.partial(torch.einsum, equation)
    return Case(ops.einsum, oracle, shapes, {"equation": equation}, call, equation, twice=twice, **fields)


def densely(values, rows, columns, dense):
    return values.new_zeros(5, 3).index_put((rows, columns), values, accumulate=True)[:4] @ dense


CASES = [
    summed(
        "ij,jk->ki",
        (2, 5),
        (5, 3),
        twice=True,
        also=["int32", "complex64"],
        rejects=[
            *[
                Reject(ValueError, equation=e)
                for e in ("ij", "ij,jk->ii", "ij,jk->z", "i1,1k", "i..,jk", "ij,jk->->")
            ],
            Reject(TypeError, equation=None),
            Reject(ShapeError, equation="i,jk"),
            Reject(ShapeError, equation="ii,jk"),
            Reject(ShapeError, [(2, 5), (4, 3)]),
            Reject(DTypeError, [(2, 5), Input((5, 3), dtype="float16")]),
        ],
    ),
    summed("bqhd,bkhd->bhqk", (2, 3, 2, 4), (2, 5, 2, 4)),
    summed("...ij, j...k", (2, 1, 3, 4), (4, 2, 2)),
    summed("iji->ij", (3, 2, 3)),
    summed("iiijj", (2, 2, 2, 3, 3)),
    summed("aZ", (2, 3)),
    summed("i,,j->ji", (2,), (), (3,)),
    summed("ij,ij->i", (2, 1), (2, 5)),
    summed("ab,cd,bc,db...->a", (2, 3), (4, 2), (3, 4), (2, 3, 2)),
    summed("ij,jk", (2, 0), (0, 3)),
    Case(
        ops.sparse_matmul,
        densely,
        [(6,), given([0, 3, 4, 0, 0, 1], "int32", False), indices((6,), 3), (3, 9)],
        {"num_rows": 4},
        also=["int32"],
        rejects=[Reject(ShapeError, [(2,), indices((2,), 3), indices((3,), 3), (3, 2)])],
    ),
]
