"""Which of its two forms `popops::map` takes for a tree, and what each form can be trusted with.

PopLibs either compiles one fused codelet, or runs a stock vertex for each operation. It fuses only if no operand
is broadcast, no type is narrow, and every constant is finite. Each call names its form in its options.
"""

from __future__ import annotations

import enum
import math

import numpy as np

from popxl import dtypes
from popxl._ir import View
from popxl.backends.poplar.cpp import without_repeats
from popxl.backends.poplar.expressions import (
    PREDICATES,
    Expression,
    Node,
    Number,
    is_long,
    is_narrow,
    size_of,
    terms_in,
    views_in,
)


class Form(enum.Enum):
    """Each value names the options, in `runtime/tensors.h`, that ask for the form."""

    FUSED = "kFused"
    STEPWISE = "kStepwise"


def _required_form(tree: Expression) -> Form | None:
    """No stock vertex selects or narrows 64 bits, and a codelet would take an integer's power in floats."""
    for node in (term for term in terms_in(tree) if isinstance(term, Node)):
        if node.name == "Pow" and node.dtype.is_int:
            return Form.STEPWISE
        if is_long(node.arguments[0]) and (
            node.name == "Select" or (node.name == "Cast" and not is_long(node))
        ):
            return Form.FUSED
    return None


def can_merge(inner: Expression, outer: Expression) -> bool:
    """Whether one tree may become part of another. A narrow type in the middle would rule a codelet out."""
    return not is_narrow(inner) and Form.STEPWISE not in map(_required_form, (inner, outer))


def _may_repeat(view: View) -> bool:
    reach = 0
    for axis in sorted(range(len(view.shape)), key=lambda axis: abs(view.strides[axis])):
        if view.shape[axis] > 1 and abs(view.strides[axis]) <= reach:
            return True
        reach += (view.shape[axis] - 1) * abs(view.strides[axis])
    return False


def hinders_fusion(view: View) -> bool:
    """Whether a codelet needs a wide, dense copy in place of this operand."""
    return is_narrow(view) or (without_repeats(view).size > 1 and _may_repeat(view))


def form_of(tree: Node) -> Form:
    """The form that a tree needs, or else the one with fewer passes over the data."""
    passes = sum(map(hinders_fusion, views_in(tree))) + 1 + is_narrow(tree)
    return _required_form(tree) or (Form.FUSED if passes < size_of(tree) else Form.STEPWISE)


def can_be_const(number: Number) -> bool:
    """Whether a codelet can hold a number. PopLibs would print 1e9 as `1e+09.f`, which does not compile."""
    if not math.isfinite(number.value):
        return False
    digits = f"{float(np.float32(number.value)):.9g}"
    return number.dtype is not dtypes.float32 or "e" not in digits or "." in digits


def is_mistyped_when_fused(tree: Expression) -> bool:
    """Whether a codelet would give this bool as a float, as it does for IsNaN and IsInf."""
    if not isinstance(tree, Node):
        return False
    if tree.name in ("Not", "Select"):
        return any(map(is_mistyped_when_fused, tree.arguments[:2]))
    return tree.name in ("IsNaN", "IsInf")


def can_overwrite(tree: Node, form: Form, target: View) -> bool:
    """Whether `mapInPlace` is safe. Steps work in the leftmost leaf, and lose the result if its type changes."""
    term: Expression = tree
    keeps_type = True
    while isinstance(term, Node):
        keeps_type &= term.name != "Cast" and term.name not in PREDICATES
        term = term.arguments[0]
    return form is Form.FUSED or keeps_type or term != target
