"""Writes maps and copies."""

from __future__ import annotations

import numpy as np

from popxl import dtypes
from popxl._ir import View
from popxl._ir.storage.overlap import may_overlap
from popxl.backends.poplar import cpp
from popxl.backends.poplar.expressions import Expression, Node, Number
from popxl.backends.poplar.writer import Writer
from popxl.compiler import Instruction

_ZEROED = (dtypes.float16, dtypes.float32, dtypes.int32, dtypes.uint32)  # what popops::zero is given
_NAMED_PLACEHOLDERS = 20  # PopLibs declares _1 to _20


class _Placeholders:
    """Numbers the tensors of an expression as it is turned to text."""

    def __init__(self, first: View | None) -> None:
        self.tensors: list[View | Number] = [] if first is None else [first]

    def text(self, expression: Expression) -> str:
        if isinstance(expression, View):
            if expression not in self.tensors:
                self.tensors.append(expression)
            return self._placeholder(self.tensors.index(expression))
        if isinstance(expression, Number):
            name = "ConstHalf" if expression.dtype is dtypes.float16 else "Const"
            return f"{name}({cpp.literal(*expression)})"
        first, *others = expression.arguments
        if expression.name == "Select":  # its condition has a type of its own
            texts = [*self._typed(first, others[0]), *self._typed(others[1])]
        else:
            texts = self._typed(first, *others)
        if expression.name == "Cast":
            texts.append(cpp.TYPES[expression.dtype])
        elif not others and isinstance(first, Node) and first.name == expression.name:
            texts = [f"static_cast<const Expr &>({texts[0]})"]  # or C++ would take Neg(Neg(x)) for a copy
        return f"{expression.name}({', '.join(texts)})"

    def _typed(self, first: Expression, *others: Expression) -> list[str]:
        """Arguments of one type. PopLibs infers it from a tensor, so one of them must be or hold a tensor."""
        if isinstance(first, Number) and all(isinstance(other, Number) for other in others):
            self.tensors.append(first)
            return [self._placeholder(len(self.tensors) - 1), *map(self.text, others)]
        return [self.text(argument) for argument in (first, *others)]

    @staticmethod
    def _placeholder(index: int) -> str:
        return f"_{index + 1}" if index < _NAMED_PLACEHOLDERS else f"PlaceHolder({index + 1})"


def _operands(w: Writer, tensors: list[View | Number], result: View) -> str:
    """PopLibs broadcasts operands itself, but only as far as their shapes tell it to."""
    shapes = [cpp.without_repeats(t).shape if isinstance(t, View) else () for t in tensors]
    if np.broadcast_shapes(*shapes) != result.shape:
        shapes[0] = result.shape
    return cpp.braces(
        w.tensor(t._replace(shape=shape)) if isinstance(t, View) else w.scalar(*t, shape)
        for t, shape in zip(tensors, shapes, strict=True)
    )


def write_map(w: Writer, instruction: Instruction) -> None:
    """One call computes a fused expression."""
    expression, (*inputs, result) = instruction.attributes["expression"], instruction.operands
    if isinstance(expression, Number):
        return w.copy(w.scalar(expression.value, result.dtype, result.shape), w.tensor(result))
    if isinstance(expression, View):
        return _copy(w, expression, result)
    is_apart = not any(view != result and may_overlap(view, result) for view in inputs)
    in_place = is_apart and result in inputs
    placeholders = _Placeholders(result if in_place else None)
    arguments = f"{w.graph}, {placeholders.text(expression)}, {_operands(w, placeholders.tensors, result)}"
    if in_place:
        w.line(f"popops::mapInPlace({arguments}, prog, {w.debug});")
    elif is_apart and (w.is_declared(result) or not result.is_whole):
        w.line(f"popops::mapWithOutput({arguments}, {w.tensor(result)}, prog, {w.debug});")
    else:
        w.assign(result, f"popops::map({arguments}, prog, {w.debug})", result.shape)


def _copy(w: Writer, source: View, target: View) -> None:
    if source == target:
        return
    w.place, number = w.place_of(target), cpp.scalar_of(source)
    tensor = w.tensor(source)
    if cpp.TYPES[source.dtype] != cpp.TYPES[target.dtype]:
        w.copy(f"{tensor}.reinterpret({cpp.TYPES[target.dtype]})", w.tensor(target))
    elif number == 0 and not np.signbit(number) and target.dtype in _ZEROED:
        w.line(f"popops::zero({w.graph}, {w.tensor(target)}, prog, {w.debug});")
    elif may_overlap(source, target):  # fusion can bring the two together
        w.assign(target, f"fresh({w.graph}, {tensor}, prog, {w.debug})", source.shape)
    elif keeps_layout(w, source, target) and w.place_of(source) == w.place:
        w.assign(target, f"poputil::duplicate({w.graph}, {tensor}, prog, {w.debug})", source.shape)
    else:
        w.copy(tensor, w.tensor(target))


def keeps_layout(w: Writer, source: View, target: View) -> bool:
    """Whether a copy's target is new, and can be laid out as its source."""
    is_plain = source.buffer.role != "constant" and source.transpose(cpp.storage_order(source)).contiguous
    return is_plain and target.is_whole and not w.is_declared(target)


def write_copy(w: Writer, instruction: Instruction) -> None:
    """A copy of values or of bits, between any two places."""
    _copy(w, *instruction.operands)


def write_iota(w: Writer, instruction: Instruction) -> None:
    """PopLibs counts only in 32 bits, which is more than a chip holds."""
    (result,) = instruction.operands
    is_wide = result.dtype.itemsize == 8
    dtype, shape = dtypes.uint32 if is_wide else result.dtype, (result.size,)
    counter = w.local("iota", w.variable(dtype, shape)) if is_wide else w.tensor(result, shape)
    w.line(f"popops::iota({w.graph}, {counter}, {cpp.literal(0, dtype)}, prog, {w.debug});")
    if is_wide:
        w.assign(result, f"popops::cast({w.graph}, {counter}, {cpp.TYPES[result.dtype]}, prog, {w.debug})")
