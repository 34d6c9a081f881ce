"""Finds the elementwise ops that run inside the kernel of the one op that reads their result."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from popxl._ir import Buffer, View
from popxl.compiler.program import COPY, WRITE, Instruction
from popxl.model.elementwise import is_elementwise

_MOST_OPS = 24  # in one kernel, as in the Poplar back end


def _is_map(instruction: Instruction) -> bool:
    kind = instruction.kind
    return kind.elementwise and kind is not COPY and is_elementwise(kind)


def _is_read_once(view: View, users: Counter[Buffer]) -> bool:
    """Whether a view shows each element of a value that no third instruction uses."""
    buffer = view.buffer
    is_private = buffer.role == "temporary" and users[buffer] == 2
    return is_private and view.size == buffer.size and not view.broadcasts


def kernels(body: Sequence[Instruction]) -> dict[int, tuple[View, ...]]:
    """The views that each fused instruction touches, by position.

    The last of a chain touches the operands of all, and then its own result. The others touch none.
    """
    users = Counter(buffer for i in body for buffer in {view.buffer for view in i.operands})
    touched: dict[int, tuple[View, ...]] = {}
    lengths: dict[int, int] = {}  # of the chain that ends at each map
    last_write: dict[Buffer, int] = {}
    last_call = -1

    def can_move(position: int, reader: Instruction) -> bool:
        producer = body[position]
        if position <= last_call or position not in lengths or producer.placement != reader.placement:
            return False
        operands = touched.get(position, producer.operands)[:-1]
        is_current = all(last_write.get(view.buffer, -1) < position for view in operands)
        return is_current and len(producer.written) == 1 and producer.modes.endswith(WRITE)

    for position, instruction in enumerate(body):
        if _is_map(instruction):
            views, length = instruction.operands, 1
            for view in dict.fromkeys(instruction.operands):
                source = last_write.get(view.buffer, -1)
                if not (_is_read_once(view, users) and can_move(source, instruction)):
                    continue
                if view not in instruction.written and length + lengths[source] <= _MOST_OPS:
                    others = (other for other in views if other.buffer is not view.buffer)
                    views = (*touched.get(source, body[source].operands)[:-1], *others)
                    length += lengths.pop(source)
                    touched[source], touched[position] = (), views
            lengths[position] = length
        elif instruction.callees:
            last_call = position
        for view in instruction.written:
            last_write[view.buffer] = position
    return touched
