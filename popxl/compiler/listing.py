"""Programs as readable text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from popxl._ir import Buffer, Constant, Placement, View
from popxl._ir.display.listing import attribute_texts, constant_text, printable

if TYPE_CHECKING:
    from popxl.compiler.program import Function, Instruction

_MODE_WORDS = {"r": "in", "w": "out", "u": "inout"}


class _Names:
    """Names one function's buffers after their tensors, numbering those that would clash."""

    def __init__(self) -> None:
        self.names: dict[Buffer, str] = {}
        self.taken = Counter[str]()

    def of(self, buffer: Buffer) -> str:
        if isinstance(buffer.tensor, Constant) and buffer.role == "constant":
            return constant_text(buffer.tensor)
        if buffer not in self.names:
            unnamed = "remote" if buffer.role == "remote" else "tmp"
            base = unnamed if buffer.tensor is None else printable(buffer.tensor.name)
            self.names[buffer] = f"%{base}'{self.taken[base]}" if self.taken[base] else f"%{base}"
            self.taken[base] += 1
        return self.names[buffer]

    def view(self, view: View, mode: str) -> str:
        text = f"{_MODE_WORDS[mode]} {self.of(view.buffer)}"
        if view == view.buffer.whole() or view.buffer.size == 1:
            return text
        strides = "" if view.contiguous else f" by {list(view.strides)}"
        return f"{text}<{list(view.shape)}{strides}{f' from {view.offset}' if view.offset else ''}>"


def _line(instruction: Instruction, names: _Names) -> str:
    parts = [
        *(f"@{printable(callee.name)}" for callee in instruction.callees),
        *map(names.view, instruction.operands, instruction.modes),
        *attribute_texts(instruction.attributes),
    ]
    place = "" if instruction.placement == Placement() else f", {instruction.placement}"
    return (
        f"  {instruction.kind.name} {', '.join(parts)}  # {printable(instruction.origin.source.short)}{place}"
    )


def program_listing(functions: Iterable[Function]) -> str:
    """A line per instruction. A view that is not its whole buffer shows as `<shape by strides from offset>`."""
    lines = []
    for function in functions:
        names = _Names()
        parameters = (
            f"{_MODE_WORDS[mode]} {names.of(buffer)}: {buffer.dtype.name}{list(buffer.shape)}"
            for buffer, mode in function.parameters.items()
        )
        lines.append(f"function @{printable(function.name)}({', '.join(parameters)}):")
        lines += [_line(instruction, names) for instruction in function.body]
    return "\n".join(lines)
