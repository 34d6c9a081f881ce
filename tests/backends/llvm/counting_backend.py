"""A back end that derives from the LLVM one. It supplies two instructions, and delegates the rest."""

from __future__ import annotations

from popxl import Tensor, constant, ops
from popxl.backends import LlvmBackend
from popxl.ops.define import Result, op


@op(elementwise=True)
def count_ones(t: Tensor) -> Result:
    """The number of bits that are set. Other back ends run its expansion."""
    return Result(t.spec)


@count_ones.expansion
def _(t: Tensor) -> Tensor:
    bits = (ops.shift_right(t, constant(bit, t.dtype)) for bit in range(8 * t.dtype.itemsize))
    return sum(ops.bitwise_and(bit, constant(1, t.dtype)) for bit in bits)


@op(elementwise=True)
def fused_square_plus(t: Tensor, addend: float) -> Result:
    """`t * t + addend`, rounded once. It has no expansion, so only this back end runs it."""
    return Result(t.spec, addend=addend)


class CountingBackend(LlvmBackend):
    name = "counting"
    instructions = frozenset({count_ones.kind, fused_square_plus.kind})

    def emit(self, builder, operation, arguments):
        if operation.kind is count_ones.kind:
            return builder.intrinsic("ctpop", *arguments)
        if operation.kind is fused_square_plus.kind:
            (x,) = arguments
            return builder.intrinsic("fma", x, x, builder.like(x, operation.attributes["addend"]))
        return super().emit(builder, operation, arguments)
