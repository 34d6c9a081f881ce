"""What an instruction becomes for the engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from popxl import dtypes
from popxl._base.arguments import Shape
from popxl._ir import Rule, View
from popxl.backends.cpu.map_steps import MapProgram
from popxl.compiler import Instruction
from popxl.compiler.program import READ
from popxl.compiler.target import OpQuery
from popxl.dtype_sets import FLOATS

# The storage formats that the vector kernels read and write. They compute in float32.
VECTOR_FLOATS = frozenset(dtype for dtype in FLOATS if dtype.compute_dtype is dtypes.float32)


class MapCall(NamedTuple):
    """A map's program and operands. An input that is only a dtype stands for the kernel's own result."""

    program: MapProgram
    inputs: Sequence[View | dtypes.dtype]
    outputs: Sequence[View]
    shape: Shape | None = None  # if there is no output


class KernelCall(NamedTuple):
    """One kernel of the engine, on views."""

    name: str
    reads: Sequence[View] = ()
    writes: Sequence[View] = ()
    attributes: Mapping[str, Any] = {}
    map: MapCall | None = None


class Kernel(NamedTuple):
    """Which ops of a kind the engine takes, and the call for one. With `contiguous`, all operands must be."""

    call: Callable[[Instruction], KernelCall]
    accepts: Callable[[OpQuery], bool] = lambda query: True
    contiguous: bool = False


class OwnExpansion(NamedTuple):
    """How to decompose the ops of a kind that it suits, into ops that only the engine has."""

    rule: Rule
    suits: Callable[[OpQuery], bool]


def sum_attributes(instruction: Instruction) -> dict[str, int]:
    """What tells a product's kernel to keep its running sums in float16, if it is to."""
    sums = instruction.attributes.get("sums")
    return {"share": sums.share, "saturate": int(sums.saturates)} if sums else {}


def kernel_reads(instruction: Instruction) -> tuple[View, ...]:
    """What a kernel reads itself, and not through an epilogue."""
    program = instruction.attributes.get("program")
    return instruction.operands[: instruction.modes.count(READ) - (program.inputs - 1 if program else 0)]


def epilogue_call(instruction: Instruction) -> MapCall:
    """The map whose operands follow the kernel's own. Its input 0, the kernel's result, is not among them."""
    program: MapProgram = instruction.attributes["program"]
    rest, count = instruction.operands[len(kernel_reads(instruction)) :], program.inputs - 1
    return MapCall(program, [instruction.attributes["product"], *rest[:count]], rest[count:])
