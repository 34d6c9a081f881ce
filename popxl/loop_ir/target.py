"""Which ops a kernel may hold when it is lowered."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from popxl import dtypes, ops
from popxl._ir import OpKind
from popxl.compiler import CompilationOptions, Function, Instruction, Program
from popxl.compiler.kernels import instructions_under
from popxl.compiler.legalise import query_of
from popxl.compiler.program import COPY
from popxl.compiler.target import Backend, OpQuery, Unsupported
from popxl.ops.arithmetic import greatest, least
from popxl.ops.casts import round_to_float8
from popxl.ops.indexing import iota, put_along_axis_, take_or_zero
from popxl.ops.transfers import call_host


def _kinds(*operations: object) -> frozenset[OpKind]:
    return frozenset(operation.kind for operation in operations)  # type: ignore[attr-defined]


# The elementwise primitives, which every printer takes in an Apply.
OPERATIONS = (
    _kinds(
        ops.add, ops.sub, ops.mul, ops.div, ops.fmod, ops.pow, ops.negate, ops.abs, ops.sign, greatest, least
    )
    | _kinds(ops.floor, ops.ceil, ops.round, ops.sqrt, ops.exp, ops.log, ops.log2, ops.sin, ops.cos, ops.tanh)
    | _kinds(
        ops.erf, ops.equal, ops.greater, ops.greater_equal, ops.isnan, ops.isinf, ops.isfinite, ops.where
    )
    | _kinds(ops.logical_and, ops.logical_or, ops.logical_not, ops.cast, ops.bitcast, round_to_float8)
    | _kinds(
        ops.bitwise_and, ops.bitwise_or, ops.bitwise_xor, ops.bitwise_not, ops.shift_left, ops.shift_right
    )
)

_LOOPS = (
    _kinds(
        iota, ops.sum, ops.prod, ops.max, ops.min, ops.argmax, ops.argmin, ops.cumsum, ops.argsort, ops.matmul
    )
    | _kinds(ops.take_along_axis, take_or_zero, put_along_axis_, call_host)
    | {COPY}
)


class LoopTarget(Backend):
    """What a printer of the loop IR can do. A back end gives it as its `kernel_backend`.

    Args:
        applies: Whether the printer takes an elementwise op as an Apply.
        widest: The float in which long sums are kept.
        has_vectors: Whether independent loops run in vectors.
    """

    name = "loop IR"
    runs_while_loops = True

    def __init__(self, applies: Callable[[OpQuery], bool], widest: dtypes.dtype, has_vectors: bool) -> None:
        self.applies, self.widest, self.has_vectors = applies, widest, has_vectors

    def cost(self, query: OpQuery) -> float | Unsupported:
        """The number of elements that the op touches, if it can be lowered."""
        if any(spec.dtype.is_complex for spec in query.specs):
            return Unsupported("the loop IR has no complex numbers")
        if query.definition in _LOOPS or self.applies(query):
            return query.elements
        return Unsupported("the loop IR has no such operation")

    def obstacle(self, kernel: Function) -> tuple[Instruction, Unsupported] | None:
        """The first instruction of a legalised kernel that cannot be lowered, and why."""
        for instruction in instructions_under(kernel):
            if not instruction.callees and isinstance(
                answer := self.cost(query_of(instruction)), Unsupported
            ):
                return instruction, answer
        return None

    def load(self, program: Program, options: CompilationOptions) -> NoReturn:
        """It never runs a Program."""
        raise TypeError("a LoopTarget only says what kernels may hold")
