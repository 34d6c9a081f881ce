"""Two ways to hold fewer activations: compute a cheap one again, and write a result over a dying operand."""

from __future__ import annotations

from collections import Counter, defaultdict

from popxl import ops
from popxl._ir import Buffer, View
from popxl.backends.cpu.dataflow import Access, Dataflow
from popxl.backends.cpu.kernel_call import kernel_reads
from popxl.backends.cpu.kernels import KERNELS, SOFTMAX_MAP
from popxl.backends.cpu.map_steps import MAP, STEPS
from popxl.compiler import Instruction
from popxl.compiler.emitter import temporary
from popxl.compiler.memory import lifetimes
from popxl.compiler.passes.copies import rebased
from popxl.compiler.passes.prune import prune
from popxl.compiler.program import READ

_FAR = 32  # instructions, as from a forward pass to its gradient
_MAX_REPEATS = 2
_NEGLIGIBLE = 16  # an input that is this many times smaller than the result may be kept for longer


def recompute(body: list[Instruction]) -> list[Instruction]:
    """Repeat an elementwise step for its distant readers, if its inputs are live there anyway.

    It fuses with elementwise readers. For a weight's gradient, it joins the map of the activation's own gradient.
    """
    if len(body) <= _FAR:
        return body
    flow, lives = Dataflow(body), lifetimes(body)
    repeats: dict[int, list[Instruction]] = defaultdict(list)
    for position, instruction in enumerate(body):
        if instruction.kind not in STEPS:
            continue
        *inputs, result = instruction.operands
        first, last = lives.get(result.buffer, (0, 0))
        if last <= position + _FAR or result.size < _NEGLIGIBLE or not flow.is_written_once(result):
            continue
        large = [v for v in inputs if v.buffer.nbytes * _NEGLIGIBLE > result.nbytes]
        if any(v.buffer.role != "temporary" or lives[v.buffer][1] < last for v in large):
            continue
        far = [user for user in flow.users(position) or () if user > position + _FAR]
        fuses = all(body[p].kind in STEPS and body[p].operands[-1].size == result.size for p in far)
        is_activation = len(large) == len(far) == 1 and body[far[0]].kind is ops.matmul.kind
        if not (0 < len(far) <= _MAX_REPEATS and (fuses or is_activation)) or position in repeats:
            continue
        if not any(flow.is_written(Access(view, position), last) for view in inputs):
            lives[result.buffer] = [first, position]
            for user in far:
                repeats[user].append(instruction)
    new = []
    for position, instruction in enumerate(body):
        for step in repeats.get(position, ()):
            *inputs, result = step.operands
            again = temporary(result.dtype, result.shape)
            new.append(step.with_operands([*inputs, again]))
            instruction = rebased(instruction, {result.buffer: again})
        new.append(instruction)
    return prune(new) if repeats else body


def _overwritable(instruction: Instruction) -> list[View]:
    """The reads of which the kernel has finished with each element before it writes that position."""
    own = () if instruction.kind in (MAP, SOFTMAX_MAP) else kernel_reads(instruction)
    uses = Counter([view.buffer for view in (*own, *instruction.written)])
    reads = dict.fromkeys(instruction.operands[len(own) : instruction.modes.count(READ)])
    uses.update([view.buffer for view in reads])
    return [view for view in reads if uses[view.buffer] == 1]


def _layout(view: View) -> tuple[object, ...]:
    return view.dtype, view.buffer.size, view.offset, view.shape, view.strides


def overwrite_dying(body: list[Instruction]) -> list[Instruction]:
    """Give a map's result the memory of an input that nothing needs afterwards, which is in cache too."""
    lives, bases, new = lifetimes(body), dict[Buffer, View](), []
    for position, instruction in enumerate(body):
        if bases and any(view.buffer in bases for view in instruction.operands):
            instruction = rebased(instruction, bases)
        if instruction.kind.elementwise and "program" in instruction.attributes:
            dying = defaultdict(list)
            for view in _overwritable(instruction):
                first, last = lives.get(view.buffer, (0, -1))
                # What a transfer loads may be borrowed, but only if nothing writes it.
                if last == position and body[first].kind in KERNELS:
                    dying[_layout(view)].append(view.buffer)
            for result in instruction.written if dying else ():
                first, last = lives.get(result.buffer, (-1, -1))
                if first == position and result.size == result.buffer.size and dying[_layout(result)]:
                    buffer = dying[_layout(result)].pop()
                    bases[result.buffer], lives[buffer][1] = buffer.whole(), last
                    instruction = rebased(instruction, bases)
        new.append(instruction)
    return new
