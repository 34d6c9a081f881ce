"""Writes maps and copies."""

from __future__ import annotations

import numpy as np

from popxl import dtypes
from popxl._ir import View
from popxl._ir.storage.overlap import may_overlap
from popxl.backends.poplar import cpp
from popxl.backends.poplar.expressions import (
    Expression,
    Node,
    Number,
    is_narrow,
    size_of,
    substituted,
    views_in,
    widened,
)
from popxl.backends.poplar.forms import (
    Form,
    can_be_const,
    can_overwrite,
    form_of,
    hinders_fusion,
    is_mistyped_when_fused,
)
from popxl.backends.poplar.writer import Writer
from popxl.compiler import Instruction
from popxl.compiler.emitter import temporary

_ZEROED = (dtypes.float16, dtypes.float32, dtypes.int32, dtypes.uint32)  # what popops::zero is given
_NAMED_PLACEHOLDERS = 20  # PopLibs declares _1 to _20


class _Placeholders:
    """Numbers the tensors of an expression as it is turned to text."""

    def __init__(self, first: View | None) -> None:
        self.tensors: list[View | Number] = [] if first is None else [first]

    def text(self, expression: Expression) -> str:
        if isinstance(expression, Number) and can_be_const(expression):
            name = "ConstHalf" if expression.dtype is dtypes.float16 else "Const"
            return f"{name}({cpp.literal(*expression)})"
        if not isinstance(expression, Node):
            if expression not in self.tensors:
                self.tensors.append(expression)
            return self._placeholder(self.tensors.index(expression))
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


def write_map(w: Writer, instruction: Instruction) -> None:
    """One call computes a merged expression, with steps before and after it for what a codelet cannot take."""
    _compute(w, instruction.attributes["expression"], instruction.operands[-1])


def _compute(w: Writer, tree: Expression, result: View) -> None:
    if isinstance(tree, Number):
        return w.copy(w.scalar(tree.value, result.dtype, result.shape), w.tensor(result))
    if isinstance(tree, View):
        return _copy(w, tree, result)
    views = views_in(tree)
    shape = np.broadcast_shapes((1,) * len(result.shape), *(cpp.without_repeats(t).shape for t in views))
    if shape != result.shape:  # all operands repeat along some axis
        part = temporary(result.dtype, shape)
        _compute(w, substituted(tree, lambda t: t._replace(shape=shape)), part)
        return w.copy(w.tensor(part.broadcast(result.shape)), w.tensor(result))
    form = form_of(tree)
    if form is Form.STEPWISE:
        return _call(w, tree, form, result)
    if is_narrow(tree):
        (inner,) = tree.arguments
        wide = temporary(inner.dtype, shape)
        _compute(w, inner, wide)
        return _compute(w, tree._replace(arguments=(wide,)), result)
    tree = tree._replace(arguments=tuple([_with_pairs_computed(w, x) for x in tree.arguments]))
    views = views_in(tree)
    copies = {t: _dense_copy(w, t, views) for t in views if hinders_fusion(t)}
    tree = substituted(tree, lambda t: copies.get(t, t))
    assert isinstance(tree, Node)
    return _call(w, Node("Cast", (tree,), tree.dtype) if is_mistyped_when_fused(tree) else tree, form, result)


def _with_pairs_computed(w: Writer, tree: Expression) -> Expression:
    """An operation on two broadcasts, as for a one-hot mask, is one step. Fused, it would need a copy of each."""
    if not isinstance(tree, Node):
        return tree
    if size_of(tree) == 1 and sum(map(hinders_fusion, views := views_in(tree))) > 1:
        value = temporary(tree.dtype, views[0].shape)
        _compute(w, tree, value)
        return value
    return tree._replace(arguments=tuple([_with_pairs_computed(w, x) for x in tree.arguments]))


def _dense_copy(w: Writer, view: View, others: list[View]) -> View:
    """An operand as a codelet takes it. If it can be, it is laid out as another operand."""
    value, own = widened(view), cpp.without_repeats(view)
    if own.size == 1:
        single = temporary(value.dtype, own.shape)
        _compute(w, widened(own), single)
        return single.broadcast(view.shape)
    copy = temporary(value.dtype, view.shape)
    like = (t for t in others if t.dtype is copy.dtype and keeps_layout(w, t, copy))
    if view.broadcasts and (other := next(like, None)):
        w.tensor(copy, create=f"{w.graph}.clone({w.tensor(other)}, {w.debug})")
    _compute(w, value, copy)
    return copy


def _call(w: Writer, tree: Node, form: Form, result: View) -> None:
    """PopLibs broadcasts the operands itself."""
    inputs = views_in(tree)
    is_apart = not any(may_overlap(view, result) for view in inputs if view != result)
    in_place = is_apart and result in inputs and can_overwrite(tree, form, result)
    placeholders = _Placeholders(result if in_place else None)
    text = placeholders.text(tree)
    operands = cpp.braces(
        w.tensor(cpp.without_repeats(t))
        if isinstance(t, View)
        else w.scalar(*t, () if inputs else result.shape)
        for t in placeholders.tensors
    )
    arguments, tail = f"{w.graph}, {text}, {operands}", f"prog, {w.debug}, {form.value}"
    if in_place:
        w.line(f"popops::mapInPlace({arguments}, {tail});")
    elif is_apart and result not in inputs and (w.is_declared(result) or not result.is_whole):
        w.line(f"popops::mapWithOutput({arguments}, {w.tensor(result)}, {tail});")
    else:
        w.assign(result, f"popops::map({arguments}, {tail})", result.shape)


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
