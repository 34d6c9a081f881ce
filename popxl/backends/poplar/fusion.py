"""Turns elementwise instructions into maps, and moves each value that only one map reads into that map."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from popxl._ir import Buffer, OpKind, View
from popxl.backends.poplar.expressions import (
    EXPRESSION_KINDS,
    Expression,
    expression_of,
    size_of,
    substituted,
    views_in,
)
from popxl.backends.poplar.forms import can_merge
from popxl.compiler import Function, Instruction
from popxl.compiler.program import READ, WRITE, functions_under, rewrite_functions

# Its operands are the tensors of its `expression`, then the result. `origins` has the user's ops inside it.
MAP = OpKind("map", elementwise=True)

_MAX_OPERATIONS, _MAX_TENSORS = 24, 8


def _as_map(instruction: Instruction, expression: Expression, *absorbed: Instruction) -> Instruction:
    tensors = tuple(views_in(expression))
    origins = (*(origin for other in absorbed for origin in other.attributes["origins"]), instruction.origin)
    return instruction._replace(
        kind=MAP,
        operands=(*tensors, instruction.operands[-1]),
        modes=READ * len(tensors) + WRITE,
        names=(),
        attributes={"expression": expression, "origins": tuple(dict.fromkeys(origins))},
    )


def _seen_through(producer: Instruction, view: View) -> Expression | None:
    """A map's expression in the shape and order of a view of its result, if strides can express that."""
    moved = {t: t.select(view.offset, view.shape, view.strides) for t in producer.operands[:-1]}
    if view.size != view.buffer.size or view.broadcasts or None in moved.values():
        return None
    return substituted(producer.attributes["expression"], lambda t: moved[t] or t)


class _Fuser:
    """Fuses one function. `accesses` counts the instructions that touch each buffer, in all functions."""

    def __init__(self, accesses: Mapping[Buffer, int]) -> None:
        self._accesses = accesses
        self._body: list[Instruction | None] = []
        self._last_write: dict[Buffer, int] = {}
        self._last_call = -1  # a callee may write what is not among its operands

    def fuse(self, body: list[Instruction]) -> list[Instruction]:
        for position, instruction in enumerate(body):
            is_map = instruction.kind in EXPRESSION_KINDS and instruction.operands[-1].size
            self._body.append(self._absorbing(instruction) if is_map else instruction)
            for view in instruction.written:
                self._last_write[view.buffer] = position
            if instruction.callees:
                self._last_call = position
        return [instruction for instruction in self._body if instruction is not None]

    def _absorbing(self, instruction: Instruction) -> Instruction:
        expression, absorbed = expression_of(instruction), []
        for view in dict.fromkeys(instruction.operands[:-1]):
            producer = self._movable_producer(view, instruction)
            inner = producer and _seen_through(producer, view)
            if producer is None or inner is None or not can_merge(inner, expression):
                continue
            fused = substituted(expression, lambda t: inner if t == view else t)  # noqa: B023
            if size_of(fused) <= _MAX_OPERATIONS and len(views_in(fused)) <= _MAX_TENSORS:
                expression = fused
                absorbed.append(producer)
                self._body[self._last_write[view.buffer]] = None
        return _as_map(instruction, expression, *absorbed)

    def _movable_producer(self, view: View, consumer: Instruction) -> Instruction | None:
        """The map that makes a value for this consumer alone, if it would give the same value here."""
        buffer, position = view.buffer, self._last_write.get(view.buffer, -1)
        if buffer.role != "temporary" or self._accesses[buffer] != 2 or position <= self._last_call:
            return None
        producer = self._body[position]
        if producer is None or producer.kind is not MAP or producer.placement != consumer.placement:
            return None
        is_only_use = consumer.operands[-1].buffer is not buffer and all(
            other == view for other in consumer.operands if other.buffer is buffer
        )
        is_current = all(self._last_write.get(t.buffer, -1) < position for t in producer.operands[:-1])
        return producer if is_only_use and is_current and producer.operands[-1].is_whole else None


def fuse(main: Function, merging: bool) -> Function:
    """The functions with MAPs in place of their elementwise instructions: one for each, unless `merging`."""
    accesses = Counter(
        buffer
        for function in (functions_under(main) if merging else ())
        for instruction in function.body
        for buffer in {view.buffer for view in instruction.operands}
    )
    return rewrite_functions(main, lambda body: _Fuser(accesses).fuse(body))
