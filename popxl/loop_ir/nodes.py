"""The loop IR's expressions and statements."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from popxl._ir import OpKind
from popxl.dtypes import dtype as DType

_GUESSED_TRIPS = 64  # of a while loop


@dataclass(eq=False)
class Array:
    """Elements on the tile. Scratch and local arrays last for one run of the kernel, and the latter are small.

    An operand's array runs from its lowest element to its highest, and `origin` is where its first one is.
    """

    name: str
    dtype: DType
    size: int
    role: Literal["input", "output", "scratch", "local"]
    origin: int = 0


@dataclass(eq=False)
class Scalar:
    """A name for one value: either one of the kernel's variables, or what a Let defines."""

    name: str
    dtype: DType


@dataclass(eq=False)
class Counter:
    """A For's position, from 0 to below `count`."""

    name: str
    count: int


@dataclass(eq=False)
class Guarded:
    """An integer that is known only at run time if it is from 0 to below `count`, and otherwise 0."""

    value: Scalar
    count: int


@dataclass(eq=False)
class Index:
    """An offset plus multiples of terms. Each term has a known range, and so every Index has one."""

    offset: int = 0
    terms: tuple[tuple[Counter | Guarded, int], ...] = ()

    def __add__(self, other: Index | int) -> Index:
        other = Index(other) if isinstance(other, int) else other
        return Index(self.offset + other.offset, self.terms + other.terms)

    def __mul__(self, factor: int) -> Index:
        return Index(self.offset * factor, tuple((term, by * factor) for term, by in self.terms if factor))

    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value."""
        spans = [(term.count - 1) * by for term, by in self.terms]
        return self.offset + sum(min(s, 0) for s in spans), self.offset + sum(max(s, 0) for s in spans)


@dataclass(eq=False)
class Number:
    """A constant."""

    value: float
    dtype: DType


@dataclass(eq=False)
class Position:
    """An Index as an integer."""

    index: Index
    dtype: DType


@dataclass(eq=False)
class Load:
    """An element of an array."""

    array: Array
    index: Index

    @property
    def dtype(self) -> DType:
        """The array's."""
        return self.array.dtype


@dataclass(eq=False)
class Apply:
    """An elementwise op on single values. Floats of under 32 bits are only cast, chosen and stored."""

    kind: OpKind
    arguments: tuple[Expression, ...]
    dtype: DType
    attributes: Mapping[str, Any] = field(default_factory=dict)


Expression = Number | Scalar | Position | Load | Apply


@dataclass(eq=False)
class Let:
    """Names a value for the rest of its block."""

    target: Scalar
    value: Expression


@dataclass(eq=False)
class Assign:
    """Sets a variable or an element of an array."""

    target: Scalar | Load
    value: Expression


@dataclass(eq=False)
class For:
    """A counted loop. The trips of an `independent` one may run at once, and it has only Lets and stores."""

    counter: Counter
    body: list[Statement]
    independent: bool = False


@dataclass(eq=False)
class While:
    """Runs its body for as long as the condition holds before it."""

    condition: Expression
    body: list[Statement]


@dataclass(eq=False)
class If:
    """A branch."""

    condition: Expression
    body: list[Statement]
    otherwise: list[Statement]


@dataclass(eq=False)
class Return:
    """Ends the kernel."""


Statement = Let | Assign | For | While | If | Return


@dataclass(eq=False)
class Kernel:
    """What one tile does. Its variables start from zero, and its own arrays from anything."""

    name: str
    operands: list[Array]
    arrays: list[Array]
    variables: list[Scalar]
    body: list[Statement]

    def __str__(self) -> str:
        from popxl.loop_ir.listing import kernel_listing

        return kernel_listing(self)


def blocks_of(statement: Statement) -> list[list[Statement]]:
    """The bodies that a statement holds."""
    if isinstance(statement, If):
        return [statement.body, statement.otherwise]
    return [statement.body] if isinstance(statement, For | While) else []


def statements_under(body: Iterable[Statement]) -> Iterator[Statement]:
    """The statements at any depth, in order."""
    for statement in body:
        yield statement
        for block in blocks_of(statement):
            yield from statements_under(block)


def expressions_in(statement: Statement) -> list[Expression]:
    """A statement's own expressions at any depth, with the target of an Assign, but nothing from its blocks."""
    found: list[Expression] = [statement.target] if isinstance(statement, Assign) else []
    found += [statement.value] if isinstance(statement, Let | Assign) else []
    found += [statement.condition] if isinstance(statement, While | If) else []
    for expression in found:
        if isinstance(expression, Apply):
            found += expression.arguments
        elif isinstance(expression, Load | Position):
            found += [term.value for term, _ in expression.index.terms if isinstance(term, Guarded)]
    return found


def work_of(body: Iterable[Statement]) -> int:
    """Roughly how many loads, stores and operations the statements make."""
    total = 0
    for statement in body:
        trips = _GUESSED_TRIPS if isinstance(statement, While) else 1
        trips = statement.counter.count if isinstance(statement, For) else trips
        total += 1 + sum(isinstance(found, Load | Apply) for found in expressions_in(statement))
        total += trips * max(map(work_of, blocks_of(statement)), default=0)
    return total
