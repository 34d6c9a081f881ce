"""Prints a kernel of the loop IR as an LLVM module."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence

from llvmlite import ir

from popxl import dtypes, ops
from popxl.backends.llvm.operations import (
    BYTE,
    INT,
    LONG,
    POINTER,
    RUN_STEP,
    Builder,
    Value,
    formula_of,
    lanes_of,
    number,
    stored_type,
    with_lanes,
)
from popxl.compiler.memory import aligned
from popxl.loop_ir import nodes

ENTRY = "rows"

_LANES = 16  # LLVM splits such a vector into as many of the processor's as it takes
_LANES_AROUND_CALLS = 64  # for a loop that calls the engine
_UNROLLED_VECTORS, _UNROLLED_WORK = 4, 100
_POLL_WORK = 2**20  # between two questions whether to stop
_SHOULD_STOP = ir.FunctionType(INT, [])
_OPERAND_ROWS = ir.LiteralStructType([POINTER, LONG, POINTER])
_SERVICES = [_SHOULD_STOP.as_pointer(), RUN_STEP.as_pointer()]

Emit = Callable[[Builder, nodes.Apply, Sequence[Value]], Value]


def print_module(
    kernel: nodes.Kernel, with_sources: Container[int], emit: Emit, converts_halves: bool
) -> tuple[str, int]:
    """The text of a module whose ENTRY is a `RowsFunction` of `csrc/kernels/native.h`, and its bytes of scratch.

    `with_sources` has the positions of the operands whose rows are found through a table.
    """
    module, arrays = ir.Module(), [*kernel.operands, *(a for a in kernel.arrays if a.role == "scratch")]
    # Each array is a parameter of its own, which is how LLVM learns that no two overlap.
    body = ir.Function(module, ir.FunctionType(INT, [*_SERVICES, *[POINTER] * len(arrays)]), "kernel")
    body.linkage = "internal"
    body.attributes.add("alwaysinline")
    for argument in body.args[2:]:
        argument.add_attribute("noalias")
    b = Builder(body.append_basic_block(), body.args[1], converts_halves)
    _Printer(b, emit, body.args[0], dict(zip(arrays, body.args[2:], strict=True))).kernel(kernel)
    scratch_bytes = _print_entry(body, arrays, with_sources)
    return str(module), scratch_bytes


def _print_entry(body: Value, arrays: list[nodes.Array], with_sources: Container[int]) -> int:
    """Add the loop over the rows, and return the bytes of scratch that it hands out."""
    entry = ir.Function(body.module, ir.FunctionType(INT, [POINTER, LONG, LONG, POINTER, *_SERVICES]), ENTRY)
    entry.attributes.add("nounwind")
    operands, begin, end, scratch, *services = entry.args
    start, loop, after = (entry.append_basic_block() for _ in range(3))
    once, b = ir.IRBuilder(start), ir.IRBuilder(loop)
    row, addresses, scratch_bytes = b.phi(LONG), [], 0
    for index, array in enumerate(arrays):
        if array.role == "scratch":
            addresses.append(once.gep(scratch, [LONG(scratch_bytes)], source_etype=BYTE))
            scratch_bytes += aligned(array.size * array.dtype.itemsize)
            continue
        rows = once.load(once.gep(operands, [LONG(index)], source_etype=_OPERAND_ROWS), typ=_OPERAND_ROWS)
        first, stride, sources = (once.extract_value(rows, field) for field in range(3))
        lowest = once.gep(first, [LONG(-array.origin)], source_etype=stored_type(array.dtype))
        source = b.load(b.gep(sources, [row], source_etype=LONG), typ=LONG) if index in with_sources else row
        addresses.append(b.gep(lowest, [b.mul(source, stride)], source_etype=BYTE))
    once.branch(loop)
    stopped, following = b.call(body, [*services, *addresses]), b.add(row, LONG(1))
    row.add_incoming(begin, start)
    row.add_incoming(following, loop)
    b.cbranch(b.and_(b.icmp_signed("==", stopped, INT(0)), b.icmp_signed("<", following, end)), loop, after)
    ir.IRBuilder(after).ret(stopped)
    return scratch_bytes


class _Printer:
    """An independent loop runs in vectors. In it, a value that is the same in every lane stays a scalar."""

    def __init__(
        self, b: Builder, emit: Emit, should_stop: Value, addresses: dict[nodes.Array, Value]
    ) -> None:
        self._b, self._emit, self._should_stop, self._addresses = b, emit, should_stop, addresses
        self._variables: dict[nodes.Scalar, Value] = {}  # their addresses
        self._values: dict[nodes.Scalar | nodes.Counter, Value] = {}  # a counter's is that of its first lane
        self._across: nodes.Counter | None = None  # the counter that differs between lanes
        self._lanes = 0
        self._budget = b.stack(LONG)

    def kernel(self, kernel: nodes.Kernel) -> None:
        b = self._b
        for array in kernel.arrays:
            if array.role == "local":
                self._addresses[array] = b.stack(stored_type(array.dtype), array.size)
        for variable in kernel.variables:
            zero = number(0, variable.dtype)
            self._variables[variable] = b.stack(zero.type)
            b.store(zero, self._variables[variable])
        b.store(LONG(_POLL_WORK), self._budget)
        self._block(kernel.body)
        b.ret(INT(0))

    def _block(self, body: Iterable[nodes.Statement]) -> None:
        b = self._b
        for statement in body:
            if isinstance(statement, nodes.Let):
                self._values[statement.target] = self._value(statement.value)
            elif isinstance(statement, nodes.Assign):
                self._assign(statement.target, self._value(statement.value))
            elif isinstance(statement, nodes.For):
                self._for(statement)
            elif isinstance(statement, nodes.While):
                self._while(statement)
            elif isinstance(statement, nodes.If):
                with b.if_else(self._value(statement.condition)) as branches:
                    for branch, block in zip(branches, nodes.blocks_of(statement), strict=True):
                        with branch:
                            self._block(block)
            else:
                b.ret(INT(0))
                b.position_at_end(b.append_basic_block())

    def _spend(self, work: int) -> None:
        """Count a trip's work, and now and then ask whether to stop."""
        b = self._b
        left = b.sub(b.load(self._budget, typ=LONG), LONG(min(work, _POLL_WORK)))
        b.store(left, self._budget)
        with b.if_then(b.icmp_signed("<=", left, LONG(0)), likely=False):
            b.store(LONG(_POLL_WORK), self._budget)
            with b.if_then(b.icmp_signed("!=", b.call(self._should_stop, []), INT(0))):
                b.ret(INT(1))

    def _while(self, loop: nodes.While) -> None:
        b = self._b
        test, body, after = (b.append_basic_block() for _ in range(3))
        b.branch(test)
        b.position_at_end(test)
        b.cbranch(self._value(loop.condition), body, after)
        b.position_at_end(body)
        self._spend(1 + nodes.work_of(loop.body))
        self._block(loop.body)
        b.branch(test)
        b.position_at_end(after)

    def _count(self, loop: nodes.For, trips: int, step: int) -> None:
        b = self._b
        before, body, after = b.block, b.append_basic_block(), b.append_basic_block()
        b.branch(body)
        b.position_at_end(body)
        position = self._values[loop.counter] = b.phi(LONG)
        if (work := step * (1 + nodes.work_of(loop.body))) * trips > _POLL_WORK:
            self._spend(work)
        self._block(loop.body)
        following = b.add(position, LONG(step), flags=["nuw"])
        position.add_incoming(LONG(0), before)
        position.add_incoming(following, b.block)
        b.cbranch(b.icmp_unsigned("<", following, LONG(trips * step)), body, after)
        b.position_at_end(after)

    def _for(self, loop: nodes.For) -> None:
        count, widest = loop.counter.count, _lanes_for(loop)
        if not widest:
            return self._count(loop, count, 1)
        self._across, self._lanes = loop.counter, min(widest, 1 << count.bit_length() - 1)
        vectors, done = count // self._lanes, count - count % self._lanes
        unrolls = vectors == 1 or (
            vectors <= _UNROLLED_VECTORS and vectors * nodes.work_of(loop.body) <= _UNROLLED_WORK
        )
        parts = [(start, self._lanes) for start in range(0, done * unrolls, self._lanes)]
        if not parts:
            self._count(loop, vectors, self._lanes)
        while done < count:
            rest = count - done
            lanes = 1 << ((rest - 1).bit_length() if _can_repeat(loop) else rest.bit_length() - 1)
            parts.append((min(done, count - lanes), lanes))
            done += lanes
        for start, self._lanes in parts:
            self._values[loop.counter], self._across = LONG(start), loop.counter if self._lanes > 1 else None
            self._block(loop.body)
        self._across = None

    def _spread(self, value: Value) -> Value:
        """A vector with the lanes of the current loop."""
        if lanes_of(value):
            return value
        b, kind = self._b, with_lanes(value.type, self._lanes)
        first = b.insert_element(kind(ir.Undefined), value, INT(0))
        return b.shuffle_vector(first, kind(ir.Undefined), with_lanes(INT, self._lanes)([0] * self._lanes))

    def _index(self, index: nodes.Index) -> tuple[Value, int, list[Value]]:
        """The part that all lanes share, the step from one lane to the next, and a vector for each other term."""
        b, shared, step, varying = self._b, LONG(index.offset), 0, []
        for term, by in index.terms:
            if isinstance(term, nodes.Counter):
                value, step = self._values[term], step + by * (term is self._across)
            else:
                value = b.convert(self._value(term.value), term.value.dtype, dtypes.uint64)
                value = b.select(b.compare("<", dtypes.uint64, value, term.count), value, b.like(value, 0))
            value = b.mul(value, b.like(value, by), flags=["nsw"])
            if lanes_of(value):
                varying.append(value)
            else:
                shared = b.add(shared, value, flags=["nsw"])
        return shared, step, varying

    def _addresses_of(self, load: nodes.Load) -> tuple[list[Value], int]:
        """The addresses of the pieces in which the lanes' elements move, and the lanes of each piece."""
        b, element, (shared, step, varying) = self._b, stored_type(load.dtype), self._index(load.index)
        first = b.gep(self._addresses[load.array], [shared], source_etype=element)
        if step in (0, 1) and not varying:
            return [first], self._lanes * step
        addresses = []
        for lane in range(self._lanes):
            offset = LONG(lane * step)
            for vector in varying:
                offset = b.add(offset, b.extract_element(vector, INT(lane)))
            addresses.append(b.gep(first, [offset], source_etype=element))
        return addresses, 0

    def _assign(self, target: nodes.Scalar | nodes.Load, value: Value) -> None:
        b = self._b
        if isinstance(target, nodes.Scalar):
            b.store(value, self._variables[target])
            return
        value = self._spread(value) if self._across else value
        value = b.convert(value, dtypes.bool, dtypes.uint8) if target.dtype is dtypes.bool else value
        addresses, _ = self._addresses_of(target)
        for lane, address in enumerate(addresses):
            piece = b.extract_element(value, INT(lane)) if len(addresses) > 1 else value
            b.store(piece, address, align=target.dtype.itemsize)

    def _load(self, load: nodes.Load) -> Value:
        b, element, (addresses, lanes) = self._b, stored_type(load.dtype), self._addresses_of(load)
        pieces = [b.load(at, align=load.dtype.itemsize, typ=with_lanes(element, lanes)) for at in addresses]
        value = pieces[0] if len(pieces) == 1 else with_lanes(element, len(pieces))(ir.Undefined)
        for lane, piece in enumerate(pieces if len(pieces) > 1 else ()):
            value = b.insert_element(value, piece, INT(lane))
        return b.convert(value, dtypes.uint8, dtypes.bool) if load.dtype is dtypes.bool else value

    def _value(self, value: nodes.Expression) -> Value:
        b = self._b
        if isinstance(value, nodes.Number):
            return number(value.value, value.dtype)
        if isinstance(value, nodes.Scalar):
            if value in self._variables:
                return b.load(self._variables[value], typ=number(0, value.dtype).type)
            return self._values[value]
        if isinstance(value, nodes.Load):
            return self._load(value)
        if isinstance(value, nodes.Position):
            first, step, _ = self._index(value.index)
            first = b.convert(first, dtypes.int64, value.dtype)
            if not step:
                return first
            steps = with_lanes(first.type, self._lanes)([lane * step for lane in range(self._lanes)])
            return b.add(self._spread(first), steps)
        arguments = [self._value(argument) for argument in value.arguments]
        return self._emit(
            b, value, list(map(self._spread, arguments)) if any(map(lanes_of, arguments)) else arguments
        )


def _can_repeat(loop: nodes.For) -> bool:
    """Whether a trip may run twice, so that the last vector may overlap the one before."""
    written, read = set(), set()
    for statement in loop.body:
        arrays = [found.array for found in nodes.expressions_in(statement) if isinstance(found, nodes.Load)]
        if isinstance(statement, nodes.Assign):
            written.add(arrays.pop(0))
        read.update(arrays)
    return written.isdisjoint(read)


def _lanes_for(loop: nodes.For) -> int:
    """The lanes that a loop runs in, or 0 if they would be filled one at a time for too little gain."""
    if not loop.independent:
        return 0
    varying: set[object] = {loop.counter}
    scattered, operations, calls = 0, 0, False
    for statement in loop.body:
        varies = False
        for found in nodes.expressions_in(statement):
            if isinstance(found, nodes.Apply):
                operations += 1
                calls |= found.kind not in (ops.cast.kind, ops.bitcast.kind) and not formula_of(found)
            elif isinstance(found, nodes.Load | nodes.Position):
                step = sum(by for term, by in found.index.terms if term is loop.counter)
                looks_up = any(getattr(term, "value", None) in varying for term, _ in found.index.terms)
                scattered += isinstance(found, nodes.Load) and (looks_up or step not in (0, 1))
                varies |= bool(step)
            varies |= found in varying
        if varies and isinstance(statement, nodes.Let):
            varying.add(statement.target)
    if scattered:
        return _LANES // 2 if calls or operations >= 8 * scattered else 0
    return _LANES_AROUND_CALLS if calls else _LANES
