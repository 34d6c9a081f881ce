"""Orders instructions so that fewer bytes are live."""

from __future__ import annotations

from collections.abc import Callable

from popxl._ir import Buffer
from popxl.compiler.memory import lifetimes
from popxl.compiler.program import Instruction
from popxl.ops.transfers import call_host

# Scalars may be made early too, or they would hold back the large instructions that use them.
_NEGLIGIBLE_BYTES = 64


def schedule(body: list[Instruction], may_move: Callable[[Instruction], bool]) -> list[Instruction]:
    """Run an instruction that frees as much as it allocates as early as its operands allow.

    A weight's update thus follows its gradient at once, and the gradients are never all live together. Every
    read-after-write, write-after-read and write-after-write pair on a buffer keeps its order. No write to a variable
    passes a call to the host, which may stop the run and would then have to undo it.
    """
    lives = lifetimes(body)
    written_at: dict[Buffer, int] = {}
    touched_at: dict[Buffer, int] = {}
    slots = []  # the position of the unmoved instruction that each one follows, or its own
    last_host_call = -1
    for position, instruction in enumerate(body):
        buffers = {view.buffer for view in instruction.operands}
        written = {view.buffer for view in instruction.written}
        slot = position
        if may_move(instruction):
            temporaries = [
                buffer for buffer in buffers if buffer in lives and buffer.nbytes > _NEGLIGIBLE_BYTES
            ]
            freed = {buffer for buffer in temporaries if lives[buffer][1] == position}
            growth = sum(b.nbytes * ((lives[b][0] == position) - (b in freed)) for b in temporaries)
            if growth <= 0:
                slot = max(
                    (touched_at if b in written or b in freed else written_at).get(b, -1) for b in buffers
                )
                if any(buffer.role != "temporary" for buffer in written):
                    slot = max(slot, last_host_call)
        elif instruction.kind is call_host.kind:
            last_host_call = position
        slots.append(slot)
        written_at.update(dict.fromkeys(written, slot))
        for buffer in buffers:
            touched_at[buffer] = max(slot, touched_at.get(buffer, -1))
    return [body[position] for position in sorted(range(len(body)), key=slots.__getitem__)]
