"""Multiplies a table before its rows are gathered, if there are many more of those, as with a graph's edges."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from popxl import dtypes, ops
from popxl._ir import Buffer, OpKind, View
from popxl._ir.storage.overlap import may_overlap
from popxl.backends.cpu.dataflow import Access, Dataflow, modes
from popxl.backends.cpu.kernels import GATHERS, MATMUL_GATHERED, gathers_rows, transposed
from popxl.compiler import Instruction
from popxl.compiler.emitter import gather_instruction, temporary
from popxl.compiler.passes.prune import prune
from popxl.ops.indexing import iota

_LEAST_REPEATS = 4  # gathered rows for each row of the table
_LEAST_WIDTH = 48  # gathering and adding an element costs as much as about 25 multiply-adds
_MOST_SUMS = 64 * 1024  # that the kernel `matmul_gathered` takes


def _repeats_wide_rows(gather: Instruction) -> bool:
    if gather.kind not in GATHERS or not gathers_rows(gather):
        return False
    (length, width), rows = gather.operands[0].shape, gather.operands[-1]
    is_shorter = 0 < length * _LEAST_REPEATS <= rows.shape[0] < 2**31
    return is_shorter and width >= _LEAST_WIDTH and rows.buffer.role == "temporary"


def _stays(flow: Dataflow, gather: int, views: tuple[View, ...], last: int) -> bool:
    return not any(flow.is_written(Access(view, gather), last) for view in views)


def _parts(
    flow: Dataflow, a: View, position: int, gathers: list[int]
) -> Iterator[tuple[range, Instruction | None]]:
    """The columns of `a` in runs, each with the gather that would still give it, if there is one."""
    found = {}
    for earlier in gathers:
        gather = flow.body[earlier]
        start, width = gather.operands[-1].offset - a.offset, gather.operands[-1].shape[1]
        is_part = (
            0 <= start <= a.shape[1] - width
            and a.slice(1, range(start, start + width)) == gather.operands[-1]
        )
        if is_part and _stays(flow, earlier, gather.operands, position):
            found[start] = range(start, start + width), gather
    done = 0
    for start in sorted(found):
        if start > done:
            yield range(done, start), None
        yield found[start]
        done = found[start][0].stop
    if done < a.shape[1]:
        yield range(done, a.shape[1]), None


def _step(kind: OpKind, at: Instruction, *operands: View) -> Instruction:
    names = ("lhs", "rhs")[: len(operands) - 1]
    return Instruction(kind, operands, modes(names, operands[-1:]), names, {}, at.origin, at.placement)


def _gather_product(gather: Instruction, b: View, result: View, matmul: Instruction) -> list[Instruction]:
    """An index out of range takes the product of a row of zeros, which comes first. It is NaN if `b` is infinite."""
    (table, indices, _), where = gather.operands, (matmul.origin, matmul.placement)
    length, first, rest = table.shape[0] + 1, range(1), range(1, table.shape[0] + 1)
    zeros, products = temporary(b.dtype, (1, b.shape[0])), temporary(b.dtype, (length, b.shape[1]))
    numbers, places = temporary(dtypes.int32, (length, 1)), temporary(dtypes.int32, indices.shape)
    return [
        gather_instruction(zeros, table.slice(0, range(0)), indices.slice(0, first), *where),
        matmul.with_operands([zeros, b, products.slice(0, first)]),
        matmul.with_operands([table, b, products.slice(0, rest)]),
        _step(iota.kind, matmul, numbers),
        gather_instruction(places, numbers.slice(0, rest), indices, *where),
        gather_instruction(result, products, places, *where),
    ]


def _split(flow: Dataflow, position: int, gathers: list[int]) -> list[Instruction] | None:
    """A matmul as a sum over its parts, if any of them is gathered."""
    matmul = flow.body[position]
    lhs, b, product = matmul.operands
    if len(b.shape) != 2 or not (b.size and product.size) or product.dtype is not dtypes.float32:
        return None
    a, c = (view.strided_reshape((view.size // view.shape[-1], view.shape[-1])) for view in (lhs, product))
    if a is None or c is None:
        return None
    parts = list(_parts(flow, a, position, gathers))
    if all(gather is None for _, gather in parts):
        return None
    steps: list[Instruction] = []
    total = None
    for number, (columns, gather) in enumerate(parts, 1):
        rows, term = b.slice(0, columns), c if len(parts) == 1 else temporary(c.dtype, c.shape)
        plain = [matmul.with_operands([a.slice(1, columns), rows, term])]
        steps += _gather_product(gather, rows, term, matmul) if gather else plain
        if total is not None:
            steps.append(_step(ops.add.kind, matmul, total, term, c if number == len(parts) else term))
        total = term
    return steps


def _sum_over_rows(
    flow: Dataflow, position: int, gathers: list[int], operands: tuple[View, ...]
) -> list[Instruction] | None:
    """A matmul whose `b` has gathered parts, as a weight's gradient does, with those read from their tables."""
    matmul, (a, b, c) = flow.body[position], operands
    parts = list(_parts(flow, b, position, gathers))
    widths = [len(columns) for columns, gather in parts if gather]
    if not widths or c.dtype is not dtypes.float32 or not 0 < c.shape[0] * max(widths) <= _MOST_SUMS:
        return None
    steps = []
    for columns, gather in parts:
        reads, writes = (
            (a, *(gather.operands[:2] if gather else [b.slice(1, columns)])),
            (c.slice(1, columns),),
        )
        kernel = matmul._replace(kind=MATMUL_GATHERED, modes=modes(reads, writes), names=(), attributes={})
        steps.append((kernel if gather else matmul).with_operands(reads + writes))
    return steps


def _rewritten(flow: Dataflow, position: int, gathers: dict[Buffer, list[int]]) -> list[Instruction] | None:
    a, b, c = operands = flow.body[position].operands
    steps = _split(flow, position, gathers[a.buffer]) if a.buffer in gathers else None
    if len(a.shape) == len(b.shape) == 2:
        for side in (operands, tuple(map(transposed, (b, a, c)))):
            if not steps and side[1].buffer in gathers:
                steps = _sum_over_rows(flow, position, gathers[side[1].buffer], side)
    return steps


def _delayed(body: list[Instruction], buffers: set[Buffer]) -> list[Instruction]:
    """Gather into these buffers only when something reads the rows, which may be much later."""
    flow, before = Dataflow(body), defaultdict(list)
    for position, gather in enumerate(body):
        place = position
        if _repeats_wide_rows(gather) and (rows := gather.operands[-1]).buffer in buffers:
            users = (
                p
                for p in range(position + 1, len(body))
                if any(may_overlap(rows, v) for v in body[p].operands)
            )
            if (user := next(users, None)) is None:
                continue
            if body[user].kind not in GATHERS and _stays(flow, position, gather.operands, user - 1):
                place = user
        before[place].append(gather)
    return [instruction for place in sorted(before) for instruction in before[place]]


def multiply_before_gathering(body: list[Instruction]) -> list[Instruction]:
    """Turn `concat(x[i], y[j]) @ w` into `(x @ w0)[i] + (y @ w1)[j]`, with any number of parts."""
    if not any(map(_repeats_wide_rows, body)):
        return body
    gathers: dict[Buffer, list[int]] = defaultdict(list)
    flow, new, split = Dataflow(body), list[Instruction](), set[Buffer]()
    for position, instruction in enumerate(body):
        steps = None
        if _repeats_wide_rows(instruction):
            gathers[instruction.operands[-1].buffer].append(position)
        elif instruction.kind is ops.matmul.kind and (steps := _rewritten(flow, position, gathers)):
            split.update(view.buffer for view in instruction.operands[:2])
        new += steps or [instruction]
    return _delayed(prune(new), split) if split else body
