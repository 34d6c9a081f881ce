"""Appends statements to a kernel, and knows where each buffer is."""

from __future__ import annotations

import collections
import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from popxl import dtypes, ops
from popxl._base.arguments import Shape
from popxl._ir import Buffer, OpKind, View
from popxl.dtypes import dtype as DType
from popxl.loop_ir import nodes
from popxl.loop_ir.fusion import number_in
from popxl.loop_ir.nodes import Expression, Index
from popxl.loop_ir.steps import Lookup, Value
from popxl.ops.casts import round_to_float8

_LOCAL_BYTES = 64
_LONGEST_NAME = 20

Point = Mapping[int, Index]  # the position on each axis where it is not 0
Axis = tuple[int, int]  # an axis, and the trips of a loop that walks it and those merged into it


def cast(value: Expression, dtype: DType) -> Expression:
    """A value in a dtype."""
    if value.dtype is dtype:
        return value
    if isinstance(value, nodes.Number) and value.dtype.compute_dtype is dtype:
        return nodes.Number(value.value, dtype)
    return nodes.Apply(ops.cast.kind, (value,), dtype)


def apply(
    kind: OpKind,
    *given: Expression | float,
    dtype: DType | None = None,
    attributes: Mapping[str, Any] | None = None,
) -> Expression:
    """An op, computed as the engine does. Numbers take the last other argument's dtype, as the result may."""
    like = next(value.dtype for value in reversed(given) if isinstance(value, Expression))
    arguments = [value if isinstance(value, Expression) else nodes.Number(value, like) for value in given]
    dtype = dtype or like
    if kind in (ops.cast.kind, round_to_float8.kind):
        return cast(arguments[0], dtype)
    if kind in (ops.where.kind, ops.bitcast.kind):
        return nodes.Apply(kind, tuple(arguments), dtype)
    widened = tuple(cast(argument, argument.dtype.compute_dtype) for argument in arguments)
    return cast(nodes.Apply(kind, widened, dtype.compute_dtype, attributes or {}), dtype)


def holds(kind: OpKind, *arguments: Expression | float) -> Expression:
    """An op that gives a bool."""
    return apply(kind, *arguments, dtype=dtypes.bool)


def guard(position: nodes.Scalar, count: int) -> Index:
    """A position that cannot leave its range."""
    return Index(0, ((nodes.Guarded(position, count), 1),))


def is_inside(position: nodes.Scalar, count: int) -> Expression:
    """Whether an integer is from 0 to below a count."""
    is_wide = position.dtype.itemsize == 8 or count >= 2**31
    return holds(ops.greater.kind, count, cast(position, dtypes.uint64 if is_wide else dtypes.uint32))


def index_of(view: View, point: Point) -> Index:
    """Where a view's element at a point is in its buffer."""
    return sum((position * view.strides[axis] for axis, position in point.items()), Index(view.offset))


def loop_axes(shape: Shape, axes: Iterable[int], views: Sequence[View]) -> list[Axis]:
    """The fewest loops that walk some axes, outermost first, in the memory order of the first view that moves."""
    moving = [axis for axis in axes if shape[axis] != 1]
    leader = next((view for view in views if all(view.strides[axis] for axis in moving)), None)
    loops: list[Axis] = []
    for axis in sorted(moving, key=lambda axis: -abs(leader.strides[axis]) if leader else 0):
        count = shape[axis]
        if loops and all(view.strides[loops[-1][0]] == view.strides[axis] * count for view in views):
            count *= loops.pop()[1]
        loops.append((axis, count))
    return loops


class Builder:
    """Makes one kernel. A temporary of one element is a variable, and any other gets an array when it is first used.

    Attributes:
        places: What stands for each buffer.
        constants: The buffers of constants that have become inputs.
        widest: The float in which long sums are kept.
    """

    def __init__(self, name: str, widest: DType) -> None:
        self.kernel, self.widest = nodes.Kernel(name, [], [], [], []), widest
        self.places: dict[Buffer, nodes.Array | nodes.Scalar] = {}
        self.constants: list[Buffer] = []
        self._block, self._depth = self.kernel.body, 0
        self._names = collections.Counter[str]()

    def name(self, hint: str | Buffer) -> str:
        """A new name of letters and digits. It ends in a number, so it is no keyword of any language."""
        text = hint if isinstance(hint, str) else "" if hint.tensor is None else hint.tensor.name
        word = next(iter(re.findall("[A-Za-z]+", text)), "t")[:_LONGEST_NAME].lower()
        self._names[word] += 1
        return f"{word}_{self._names[word] - 1}"

    def add(self, statement: nodes.Statement) -> None:
        """Append a statement to the open block."""
        self._block.append(statement)

    def assign(self, target: nodes.Scalar | nodes.Load, value: Expression | float) -> None:
        """Set a variable or an element, to a value in its dtype."""
        value = value if isinstance(value, Expression) else nodes.Number(value, target.dtype)
        self.add(nodes.Assign(target, cast(value, target.dtype)))

    def let(self, hint: str | Buffer, value: Expression) -> nodes.Scalar:
        """A name for a value, until the open block ends."""
        self.add(nodes.Let(named := nodes.Scalar(self.name(hint), value.dtype), value))
        return named

    def variable(
        self, hint: str | Buffer, dtype: DType, value: Expression | float | None = None
    ) -> nodes.Scalar:
        """A new variable, which is set here if a value is given."""
        self.kernel.variables.append(variable := nodes.Scalar(self.name(hint), dtype))
        if value is not None:
            self.assign(variable, value)
        return variable

    def array(self, hint: str | Buffer, dtype: DType, size: int, is_local: bool = False) -> nodes.Array:
        """A new array of the kernel's own."""
        role: Literal["local", "scratch"] = (
            "local" if is_local or size * dtype.itemsize <= _LOCAL_BYTES else "scratch"
        )
        self.kernel.arrays.append(array := nodes.Array(self.name(hint), dtype, size, role))
        return array

    @contextlib.contextmanager
    def inside(self, block: list[nodes.Statement]) -> Iterator[None]:
        """Append to another block."""
        outer, self._block = self._block, block
        yield
        self._block = outer

    @contextlib.contextmanager
    def when(self, condition: Expression) -> Iterator[None]:
        """Append to a new If."""
        self.add(branch := nodes.If(condition, [], []))
        with self.inside(branch.body):
            yield

    @contextlib.contextmanager
    def loop(self, count: int, independent: bool = False) -> Iterator[Index]:
        """Append to a new For of at least one trip, whose position it gives."""
        if count == 1:
            yield Index()
            return
        self.add(loop := nodes.For(nodes.Counter(f"i{self._depth}", count), [], independent))
        self._depth += 1
        with self.inside(loop.body):
            yield Index(0, ((loop.counter, 1),))
        self._depth -= 1

    @contextlib.contextmanager
    def loops(self, axes: Sequence[Axis], independent: bool = False) -> Iterator[dict[int, Index]]:
        """Append to nested loops, of which only the innermost is marked as independent."""
        with contextlib.ExitStack() as stack:
            yield {a: stack.enter_context(self.loop(n, independent and a == axes[-1][0])) for a, n in axes}

    def element(self, view: View, point: Point, further: Index | int = 0) -> nodes.Scalar | nodes.Load:
        """A view's element at a point, or one that is further on in its buffer."""
        buffer = view.buffer
        if buffer not in self.places:
            if buffer.role == "constant":
                self.constants.append(buffer)
                self.places[buffer] = nodes.Array(self.name("constant"), buffer.dtype, buffer.size, "input")
            elif buffer.size == 1:
                self.places[buffer] = self.variable(buffer, buffer.dtype)
            else:
                self.places[buffer] = self.array(buffer, buffer.dtype, buffer.size)
        place = self.places[buffer]
        return (
            place if isinstance(place, nodes.Scalar) else nodes.Load(place, index_of(view, point) + further)
        )

    def value(self, value: Value, point: Point) -> Expression:
        """The expression for a value at a point."""
        if isinstance(value, View):
            if value.buffer.role == "positions":
                return nodes.Position(index_of(value, point), value.dtype)
            number = number_in(value)
            return self.element(value, point) if number is None else nodes.Number(number, value.dtype)
        if isinstance(value, Lookup):
            if not value.limit:
                return nodes.Number(0, value.dtype)
            position = self.let("position", self.value(value.position, point))
            found = self.element(value.first, point, guard(position, value.limit) * value.stride)
            return apply(ops.where.kind, is_inside(position, value.limit), found, 0)
        arguments = [self.value(argument, point) for argument in value.arguments]
        return apply(value.kind, *arguments, dtype=value.dtype, attributes=value.attributes)
