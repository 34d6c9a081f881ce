"""What is known at import about small integer tensors, such as that `(i + 4) - i` is 4, or that a count is at most 9.

An element is an int or an `Affine`. Arrays of those go through the rules that fold constants.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl.importers.onnx.analysis import plain_domain
from popxl.importers.onnx.calling import apply_rule
from popxl.importers.onnx.node import Conversion, Node
from popxl.importers.onnx.padded import Padded
from popxl.importers.onnx.registry import Rule
from popxl.importers.onnx.values import Value
from popxl.utils import Array

_MOST_ELEMENTS, _MOST_TERMS = 64, 8

_MOVING = {
    "Concat",
    "Expand",
    "Flatten",
    "Gather",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
}
_FOLLOWED = _MOVING | {"Abs", "Add", "Cast", "Equal", "Mul", "Neg", "ReduceSum", "Sub", "Where"}


class Bounds(NamedTuple):
    """The least and the greatest value that an integer can have."""

    low: float = -math.inf
    high: float = math.inf


_UNBOUNDED = Bounds()


@dataclasses.dataclass(eq=False)
class Symbol:
    """An integer that is known only at run time. If it is the length of a `Padded` tensor, that is `measured`."""

    bounds: Bounds = _UNBOUNDED
    measured: Padded | None = None


@dataclasses.dataclass(eq=False)
class Affine:
    """A constant plus multiples of symbols. Arithmetic in which they all cancel gives an int."""

    terms: dict[Symbol, int]
    constant: int = 0

    def __add__(self, other: Affine | int) -> Affine | int:
        addend = other if isinstance(other, Affine) else Affine({}, other)
        sums = {s: self.terms.get(s, 0) + addend.terms.get(s, 0) for s in self.terms | addend.terms}
        terms, constant = {s: n for s, n in sums.items() if n}, self.constant + addend.constant
        if len(terms) > _MOST_TERMS:
            return Affine({Symbol(): 1})
        return Affine(terms, constant) if terms else constant

    def __mul__(self, other: Affine | int) -> Affine | int:
        if isinstance(other, Affine):
            return Affine({Symbol(): 1})
        return Affine({s: n * other for s, n in self.terms.items()}, self.constant * other) + 0

    def __abs__(self) -> Affine:
        return self if bounds_of(self).low >= 0 else Affine({Symbol(): 1})

    def __neg__(self) -> Affine | int:
        return self * -1

    def __sub__(self, other: Affine | int) -> Affine | int:
        return self + -other

    def __rsub__(self, other: int) -> Affine | int:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__


def bounds_of(element: Affine | int) -> Bounds:
    """The range that an element keeps to."""
    if not isinstance(element, Affine):
        return Bounds(element, element)
    ranges = [sorted(n * limit for limit in symbol.bounds) for symbol, n in element.terms.items()]
    return Bounds(*(element.constant + sum(limits) for limits in zip(*ranges, strict=True)))


def _symbols(shape: Sequence[int], bounds: Bounds = _UNBOUNDED) -> Array:
    return np.array([Affine({Symbol(bounds): 1}) for _ in range(math.prod(shape))], object).reshape(shape)


def elements_of(conversion: Conversion, x: Value) -> Array:
    """An array or a tensor as an array of ints and `Affine`s. A tensor always gives the same ones."""
    if not isinstance(x, Tensor):
        return np.asarray(x).astype(object)
    if x not in conversion.elements:
        conversion.elements[x] = _symbols(x.shape)
    return conversion.elements[x]


def _is_followed(x: Value) -> bool:
    """Whether this is a few signed integers, of a type so wide that sizes do not wrap."""
    if not isinstance(x, Tensor | np.ndarray) or math.prod(x.shape) > _MOST_ELEMENTS:
        return False
    return popxl.dtype.as_dtype(x.dtype) in (popxl.int32, popxl.int64)


def _is_flags(t: Tensor) -> bool:
    """Whether a tensor was cast from bool."""
    while t.dtype is not popxl.bool and (op := t.producer) is not None and op.is_a(ops.cast, ops.identity):
        t = op.inputs[0]
    return t.dtype is popxl.bool


def _derived(rule: Rule, node: Node, given: Sequence[Value], attributes: Mapping[str, Any], y: Tensor) -> Any:
    """The elements of each of a node's results, or None if nothing follows from those of its inputs."""
    kind, first = node.proto.op_type, given[0]
    if kind == "ReduceSum":
        is_count = isinstance(first, Tensor) and _is_followed(y) and _is_flags(first)
        return [_symbols(y.shape, Bounds(0, first.nelms // max(y.nelms, 1)))] if is_count else None
    count = 1 if kind in _MOVING and kind != "Concat" else len(given)
    data = range(kind == "Where", count)
    if any(isinstance(x, Tensor) for i, x in enumerate(given) if i not in data):
        return None
    if not all(_is_followed(given[i]) for i in data):
        return None
    inputs = [elements_of(node.conversion, x) if i in data else x for i, x in enumerate(given)]
    if kind == "Cast":  # a float keeps its elements for a Range
        return inputs if _is_followed(y) or y.dtype in (popxl.float32, popxl.float64) else None
    if kind == "Equal":
        ranges = [bounds_of(each) for each in np.ravel(inputs[0] - inputs[1])]
        if any(low <= 0 <= high and low != high for low, high in ranges):
            return None
        return [np.array([low == 0 for low, _ in ranges], object).reshape(y.shape)]
    if rule.fold is not None:
        return [np.asarray(rule.fold(*inputs), object)]
    return apply_rule(rule, dataclasses.replace(node, inputs=inputs), attributes)


def followed(
    rule: Rule,
    node: Node,
    given: Sequence[Value],
    attributes: Mapping[str, Any],
    results: Sequence[Value],
    long_type: np.dtype[Any] | None,
) -> Sequence[Value]:
    """Record the elements of a node's results, and return those. One in which lengths all cancel becomes an array.

    `given` are the inputs before `narrowing` changed their widths, and `long_type` is as that gives it.
    """
    kind = node.proto.op_type
    if kind not in _FOLLOWED or plain_domain(node.proto.domain):
        return results
    if not all(isinstance(y, Tensor) and y.nelms <= _MOST_ELEMENTS for y in results):
        return results
    derived = _derived(rule, node, given, attributes, results[0])
    if derived is None:
        return results
    recorded = node.conversion.elements
    read = [each for x in given if isinstance(x, Tensor) and x in recorded for each in recorded[x].flat]
    # Other integers than lengths might wrap, so that what seems to cancel does not.
    reaches = [max(map(abs, bounds_of(each))) for each in read if isinstance(each, Affine)]
    are_lengths = max(reaches, default=math.inf) < 2**31
    settled = []
    for y, elements in zip(results, derived, strict=True):
        recorded[y], exact = elements, long_type if long_type and y.dtype.is_int else y.dtype.as_numpy()
        is_constant = are_lengths and y.nelms and not any(isinstance(each, Affine) for each in elements.flat)
        settled.append(elements.astype(exact) if is_constant else y)
    return settled
