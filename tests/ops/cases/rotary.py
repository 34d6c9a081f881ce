import torch

from popxl import ops
from popxl.errors import ShapeError
from tests.ops.table import Case, Input, Reject


def halves(t, cos, sin):
    turned = torch.complex(*t[..., :6].chunk(2, -1)) * torch.complex(cos, sin)
    return torch.cat([turned.real, turned.imag, t[..., 6:]], -1)


def neighbours(t, cos, sin):
    return torch.view_as_real(torch.complex(t[..., ::2], t[..., 1::2]) * torch.complex(cos, sin)).flatten(-2)


WIDE_TABLE = Input((3, 1, 2), dtype="float32")

CASES = [
    Case(
        ops.rotary_embedding,
        halves,
        [(2, 4, 7), (4, 3), (4, 3)],
        rejects=[
            Reject(ShapeError, [(4, 5), (4, 3), (4, 3)]),
            Reject(ShapeError, [(4, 6), (4, 3), (1, 3)]),
            Reject(ShapeError, [(6,), (4, 3), (4, 3)]),
        ],
    ),
    Case(ops.rotary_embedding, neighbours, [(3, 2, 4), WIDE_TABLE, WIDE_TABLE], {"interleaved": True}),
]
