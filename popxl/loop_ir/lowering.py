"""Lowers the kernel of a compute set to loops."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from popxl._ir import Buffer, View
from popxl.compiler import CompilationOptions, Function, Instruction
from popxl.compiler.program import READ, WRITE
from popxl.loop_ir import nodes
from popxl.loop_ir.builder import Builder, loop_axes
from popxl.loop_ir.folds import write_fold
from popxl.loop_ir.fusion import all_accesses, fuse
from popxl.loop_ir.sequential import SEQUENTIAL
from popxl.loop_ir.steps import Fold, Map, Nest, Step, Whole, accesses, steps_of, views_in
from popxl.loop_ir.target import LoopTarget
from popxl.loop_ir.verify import verify_kernel
from popxl.ops.transfers import call_host

_AFTER_BLOCKS = 2  # in a path, it comes after the number of any block of a statement


def first_row(view: View) -> View:
    """Row 0 of a view, without the axis of rows."""
    return View(view.buffer, view.offset, view.shape[1:], view.strides[1:])


def lower_compute_set(
    instruction: Instruction, target: LoopTarget, options: CompilationOptions
) -> tuple[nodes.Kernel, list[View]]:
    """The verified loops for one row of a compute set, and the rows behind each of their operands.

    Those are what the instruction reads, with any strides, then the kernel's constants, then the results.
    """
    function: Function = instruction.attributes["function"]
    b, rows, arrays = Builder(function.name, target.widest), [], []
    hints: list[Buffer | str] = [*function.parameters, "stopped"]
    for view, mode, hint in zip(instruction.operands, instruction.modes, hints, strict=False):
        row = first_row(view)
        low, high = row.extent()
        rows.append(
            row._replace(buffer=Buffer(row.dtype, (high - low,), "parameter"), offset=row.offset - low)
        )
        name = b.name(hint if mode == READ or isinstance(hint, str) else "result")
        arrays.append(
            nodes.Array(name, row.dtype, high - low, "input" if mode == READ else "output", rows[-1].offset)
        )
        b.places[rows[-1].buffer] = arrays[-1]
    steps = steps_of(function, instruction, rows[: len(function.parameters)], options)
    if options.enables("fuse"):
        gapped = {
            row.buffer for row in rows if not row.contiguous
        }  # other tiles' elements may lie in between
        steps = fuse(steps, (lambda buffer: buffer not in gapped) if target.has_vectors else None)
    stopped = b.element(rows[-1], {}) if instruction.attributes["stops"] else None
    if stopped:
        b.assign(stopped, False)
    _Writer(b, Counter(view.buffer for view, _ in all_accesses(steps)), stopped).write(steps)

    kernel, reads, count = b.kernel, instruction.modes.count(READ), len(instruction.attributes["tiles"])
    constants = [array for buffer in b.constants if isinstance(array := b.places[buffer], nodes.Array)]
    kernel.operands = [*arrays[:reads], *constants, *arrays[reads:]]
    if options.enables("reuse_memory"):
        _share_scratch(kernel)
    verify_kernel(kernel)
    repeated = [buffer.whole().broadcast((count, *buffer.shape)) for buffer in b.constants]
    return kernel, [*instruction.operands[:reads], *repeated, *instruction.operands[reads:]]


class _Writer:
    """`uses` counts the accesses to each buffer, and `stopped` is the output that a failed check sets."""

    def __init__(self, b: Builder, uses: Counter[Buffer], stopped: nodes.Scalar | nodes.Load | None) -> None:
        self._b, self._uses, self._stopped = b, uses, stopped

    def write(self, steps: list[Step]) -> None:
        for step in steps:
            if isinstance(step, Fold):
                write_fold(self._b, step)
            elif not isinstance(step, Whole):
                self._nest(Nest([step]) if isinstance(step, Map) else step)
            elif step.bodies:
                self._control_flow(*step)
            elif step.instruction.kind is call_host.kind:
                self._stop(*step.instruction.operands)
            else:
                SEQUENTIAL[step.instruction.kind](self._b, step.instruction)

    def _nest(self, nest: Nest) -> None:
        """A temporary that only this nest uses, each element in its own trip, needs no memory."""
        b, own = self._b, defaultdict[Buffer, list[tuple[View, str]]](list)
        for view, mode in accesses(nest):
            own[view.buffer].append((view, mode))
        private = {
            buffer
            for buffer, uses in own.items()
            if buffer.role == "temporary" and len(uses) == self._uses[buffer] and uses[0][1] == WRITE
            if all(view == uses[0][0] for view, _ in uses)
        }
        views = [view for target, value in nest.maps for view in (target, *views_in(value))]
        shape = views[0].shape
        walked = [view for view in views if view.buffer not in private]
        with b.loops(loop_axes(shape, range(len(shape)), walked), independent=True) as point:
            for target, value in nest.maps:
                computed = b.value(value, point)
                if target.buffer in private:
                    b.places[target.buffer] = b.let(target.buffer, computed)
                else:
                    b.assign(b.element(target, point), computed)

    def _control_flow(self, instruction: Instruction, bodies: tuple[list[Step], ...]) -> None:
        b = self._b
        if len(bodies) == 1 and not instruction.kind.unbounded:
            with b.loop(instruction.most_trips):
                return self.write(bodies[0])
        condition = b.value(instruction.operands[0], {})
        b.add(statement := nodes.If(condition, [], []) if len(bodies) == 2 else nodes.While(condition, []))
        for block, body in zip(nodes.blocks_of(statement), bodies, strict=True):
            with b.inside(block):
                self.write(body)

    def _stop(self, when: View | None = None) -> None:
        assert self._stopped is not None
        with self._b.when(self._b.value(when, {}) if when else nodes.Number(True, self._stopped.dtype)):
            self._b.assign(self._stopped, True)
            self._b.add(nodes.Return())


def _loads(
    body: list[nodes.Statement], path: tuple[int, ...] = ()
) -> Iterator[tuple[nodes.Load, tuple[int, ...]]]:
    """Each access to a scratch array, with the position of each statement that leads to it."""
    for position, statement in enumerate(body):
        for found in nodes.expressions_in(statement):
            if isinstance(found, nodes.Load) and found.array.role == "scratch":
                yield found, (*path, position)
        for number, block in enumerate(nodes.blocks_of(statement)):
            yield from _loads(block, (*path, position, number))


def _share_scratch(kernel: nodes.Kernel) -> None:
    """Let scratch arrays of one dtype be the same array if they are never alive together.

    One lives through the statements that use it, in the innermost block that holds them all.
    """
    uses = defaultdict[nodes.Array, list[tuple[nodes.Load, tuple[int, ...]]]](list)
    for load, path in _loads(kernel.body):
        uses[load.array].append((load, path))
    lives = []
    for array, found in uses.items():
        first, last = found[0][1], found[-1][1]
        depth = next((d for d, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first) - 1)
        depth -= depth % 2  # the two branches of an If make one statement
        lives.append((first[: depth + 1], (*last[: depth + 1], _AFTER_BLOCKS), array))
    busy_until: dict[nodes.Array, tuple[int, ...]] = {}
    for start, end, array in sorted(lives, key=lambda life: life[0]):
        free = (other for other, until in busy_until.items() if until < start and other.dtype is array.dtype)
        shared = min(free, key=lambda other: abs(other.size - array.size), default=array)
        shared.size, busy_until[shared] = max(shared.size, array.size), end
        for load, _ in uses[array]:
            load.array = shared
    kernel.arrays = [array for array in kernel.arrays if array.role == "local" or array in busy_until]
