"""The checks that a Session makes. For a program that obviously fits, they only look at its buffers."""

from __future__ import annotations

import itertools
import warnings
from collections import defaultdict

from popxl import dtypes
from popxl._base.source import user_line
from popxl._ir import Buffer, Ir
from popxl._ir.display.listing import printable
from popxl.compiler.kernels import with_kernels
from popxl.compiler.memory import lifetimes
from popxl.compiler.partials import compute_tiles
from popxl.compiler.program import Function, Instruction, Program
from popxl.dtype_sets import COMPLEX, FLOAT8
from popxl.errors import OutOfMemoryError
from popxl.hardware.chips import BFLOAT16_ADVICE, Chip
from popxl.hardware.products import PRODUCTS, proportion_of
from popxl.model.capacity import described, overflow_findings, overflows
from popxl.model.layout import Layout, dtypes_of
from popxl.model.memory import Memory
from popxl.model.results import Finding

_ROOM = 0.35  # the part of a tile that a plan of the default proportion is sure to leave
_PRODUCT_CODE_BYTES, _OTHER_CODE_BYTES = 2000, 300  # the most that an op adds to a tile

# The dtypes that no IPU has, and what to use.
_INSTEAD = {
    dtypes.bfloat16: f"{BFLOAT16_ADVICE}. The IPU model counts bfloat16 as float16",
    dtypes.float64: "Make it float32 before it enters the program, for a NumPy array with astype(np.float32)",
    **dict.fromkeys(COMPLEX, "Keep the real and imaginary parts in float32 tensors of their own"),
}


def _most_temporaries(function: Function) -> int:
    changes = [0] * (len(function.body) + 1)
    for buffer, (first, last) in lifetimes(function.body).items():
        changes[first] += buffer.nbytes
        changes[last + 1] -= buffer.nbytes
    return max(itertools.accumulate(changes))


def obviously_fits(program: Program, chip: Chip) -> bool:
    """Whether one IPU could hold every function's peak at once, with room for code and scratch memory."""
    instructions = [instruction for function in program.functions for instruction in function.body]
    buffers = {view.buffer for instruction in instructions for view in instruction.operands}
    data = sum(buffer.nbytes for buffer in buffers if buffer.role in ("variable", "constant"))
    data += sum(map(_most_temporaries, program.functions))
    code, room, tiles = 0, _ROOM, compute_tiles(chip, program.options, program.numerics)
    for instruction in instructions:
        if instruction.kind in PRODUCTS:
            code += _PRODUCT_CODE_BYTES * chip.tiles
            if data > chip.memory_bytes / 100:  # a small product cannot use a large proportion
                room = min(room, 0.95 - proportion_of(instruction.kind, instruction.attributes, tiles))
        elif instruction.operands:
            nbytes = instruction.operands[0].buffer.nbytes
            code += _OTHER_CODE_BYTES + min(_OTHER_CODE_BYTES * chip.tiles, 2 * nbytes)
    io_tiles = program.options.numIOTiles
    fits_io_tiles = not io_tiles or data <= _ROOM * io_tiles * chip.tile_bytes
    return fits_io_tiles and data + code <= room * (chip.tiles - io_tiles) * chip.tile_bytes


def uses_tiles(ir: Ir) -> bool:
    """Whether a program may fill some tiles more than others, so that its totals say nothing about its fit."""
    return any(graph.capture_advice or any(op.definition.on_tiles for op in graph.ops) for graph in ir.graphs)


def dtype_findings(program: Program, chip: Chip) -> list[Finding]:
    """A warning for each dtype that no IPU has. It names a variable if it can, since others follow from those."""
    uses: dict[dtypes.dtype, list[tuple[Buffer, Instruction]]] = defaultdict(list)
    for instruction in with_kernels(i for function in reversed(program.functions) for i in function.body):
        for view in instruction.operands:
            if view.buffer.dtype in _INSTEAD:
                uses[view.buffer.dtype].append((view.buffer, instruction))
    findings = []
    for dtype, found in uses.items():
        buffer, user = min(found, key=lambda use: (use[0].role != "variable", use[0].tensor is None))
        if buffer.tensor is None and dtype is not dtypes.bfloat16:  # an expansion's own precision
            continue
        t = described(buffer, user.placement, user)
        message = (
            f"The {chip.name} has no {dtype.name}, so this program cannot run on it: {printable(t.name)}, made at "
            f"{t.source}, is {t.spec}. {_INSTEAD[dtype]}."
        )
        findings.append(Finding("dtype", "warning", message, source=t.source, dtype=dtype.name))
    return findings


def check_dtypes(program: Program, ir: Ir, chip: Chip) -> None:
    """Raise UnsupportedOpError for float8 on a chip without it, and warn of bfloat16."""
    if not chip.float8 and not FLOAT8.isdisjoint(dtypes_of(program)):
        Layout(program, ir, chip)  # names the op that it declines
    for finding in dtype_findings(program, chip):
        if finding.dtype == dtypes.bfloat16.name:  # the wider ones serve to check a program's numbers
            warnings.warn_explicit(finding.message, RuntimeWarning, *user_line())


def check_fit(program: Program, ir: Ir, chip: Chip, only_warn: bool) -> None:
    """Raise OutOfMemoryError if a program certainly cannot fit, and warn if it probably cannot."""
    memory = Memory(Layout(program, ir, chip))
    found = overflow_findings(memory, overflows(memory))
    certain = [finding.message for finding in found if finding.certain]
    if certain and not only_warn:
        advice = "To run it here anyway, give the Session check_memory=False."
        raise OutOfMemoryError("\n".join([*certain, advice]), findings=tuple(certain))
    for finding in found:
        warnings.warn_explicit(finding.message, RuntimeWarning, *user_line())
