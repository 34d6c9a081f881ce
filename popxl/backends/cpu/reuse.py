"""Two ways to hold fewer activations: compute a cheap one again, and write a result over a dying operand."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Container

from popxl import ops
from popxl._ir import Buffer, OpKind, View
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
from popxl.ops.conv import conv_weight_grad
from popxl.ops.partials import half_conv_weight_grad

_FAR = 32  # instructions, as from a forward pass to its gradient
_MAX_REPEATS = 2
_NEGLIGIBLE = 16  # an input that is this many times smaller than the result may be kept for longer

# From the body, the first result, the number of its large inputs and the positions of its distant readers.
_Choose = Callable[[list[Instruction], View, int, list[int]], list[int]]


def _recompute(body: list[Instruction], kinds: Container[OpKind], choose: _Choose) -> list[Instruction]:
    """Repeat instructions before distant readers that `choose` picks, if their inputs are live there anyway."""
    if len(body) <= _FAR:
        return body
    flow, lives = Dataflow(body), lifetimes(body)
    repeats: dict[int, list[Instruction]] = defaultdict(list)
    for position, instruction in enumerate(body):
        if instruction.kind not in kinds or position in repeats:
            continue
        inputs, results = instruction.operands[: instruction.modes.count(READ)], instruction.written
        spans = [lives.get(result.buffer, (-1, -1)) for result in results]
        last = max((last for _, last in spans), default=0)
        if any(first != position for first, _ in spans) or last <= position + _FAR:
            continue
        large = [v for v in inputs if v.buffer.nbytes * _NEGLIGIBLE > results[0].nbytes]
        if any(v.buffer.role != "temporary" or lives[v.buffer][1] < last for v in large):
            continue
        if results[0].size < _NEGLIGIBLE or not all(map(flow.is_written_once, results)):
            continue
        if any(flow.is_written(Access(view, position), last) for view in inputs):
            continue
        far = sorted({user for result in results for user in flow.uses_after(result, position + _FAR)})
        for reader in choose(body, results[0], len(large), far):
            lives.update((result.buffer, [position, position]) for result in results)
            repeats[reader].append(instruction)
    new, bases = [], dict[Buffer, View]()
    for position, instruction in enumerate(body):
        for step in repeats.get(position, ()):
            again = {view.buffer: temporary(view.dtype, view.buffer.shape) for view in step.written}
            new.append(rebased(step, again))
            bases |= again
        is_changed = any(view.buffer in bases for view in instruction.operands)
        new.append(rebased(instruction, bases) if is_changed else instruction)
    return prune(new) if repeats else body


def recompute_steps(body: list[Instruction]) -> list[Instruction]:
    """Repeat an elementwise step for each distant reader, with which it then fuses.

    For a weight's gradient, it joins the map of the activation's own gradient.
    """

    def choose(body: list[Instruction], result: View, large: int, far: list[int]) -> list[int]:
        fuses = all(body[p].kind in STEPS and body[p].operands[-1].size == result.size for p in far)
        is_activation = large == len(far) == 1 and body[far[0]].kind is ops.matmul.kind
        return far if result.is_whole and len(far) <= _MAX_REPEATS and (fuses or is_activation) else []

    return _recompute(body, STEPS, choose)


def recompute_images(body: list[Instruction]) -> list[Instruction]:
    """Repeat a map of one image, such as a batch norm with its activation, for the next layer's gradients."""

    def choose(body: list[Instruction], result: View, large: int, far: list[int]) -> list[int]:
        is_convolved = any(body[p].kind in (conv_weight_grad.kind, half_conv_weight_grad.kind) for p in far)
        return far[:1] if large == 1 and is_convolved and far[-1] <= far[0] + _FAR else []

    return _recompute(body, (MAP,), choose)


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
