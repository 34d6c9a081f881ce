"""The second level of IR: functions of instructions over strided views of buffers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from popxl._base.source import SourceLine
from popxl._base.traversal import post_order
from popxl._ir import (
    Buffer,
    DeviceToHostStream,
    HostToDeviceStream,
    OpKind,
    Placement,
    RemoteBuffer,
    SessionOptions,
    Tensor,
    View,
)
from popxl._ir.op import MOST_TRIPS, MicroBatchTag
from popxl.compiler.listing import program_listing
from popxl.compiler.numerics import Numerics

# How an instruction uses an operand. WRITE sets every element and reads none.
READ, WRITE, UPDATE = "r", "w", "u"

COPY = OpKind("copy", elementwise=True, exact=True)

T = TypeVar("T")


def for_ops(value: T, *ops: Any) -> dict[OpKind, T]:
    """Rows for a table that is looked up by an instruction's kind: one value for all of these ops."""
    return {op.kind: value for op in ops}


class Origin(NamedTuple):
    """The user's op that an instruction comes from."""

    op_id: int
    kind: str
    source: SourceLine
    name_scopes: tuple[str, ...] = ()
    label: str | None = None
    exchange: int | None = None  # shared by the transfers of a merged exchange
    in_sequence: bool = False
    serial: int = 0  # tells the ops of one function apart, whichever of them are pruned
    inherited_scopes: int = 0  # how many of the scopes are a call site's, open while the graph was traced
    trips: int | None = None  # of a repeat
    micro_batch: MicroBatchTag | None = None
    part_of: str | None = None  # the one op of the user's that this op and its like neighbours stand for
    implied_scopes: tuple[str, ...] = ()  # its ONNX node, or the layer whose weights a call passes
    gradient_operand: int | None = None  # in a backward pass, the op's first operand that is a gradient
    is_fully_connected: bool = False  # of a matmul that is marked as part of such a layer
    # Only instructions that call a function or the host have these two.
    caller: Origin | None = None  # the innermost call that was inlined around it
    inner: Origin | None = None  # within a custom op, the op of its body

    def __str__(self) -> str:
        return f"the {self.kind} at {self.source}"


class Instruction(NamedTuple):
    """One step of a function.

    The op's operands come first, one for each of `names`, and then its results. Control flow has no names:
    after a conditional's condition come the arguments of each callee in turn, which are contiguous. A while loop
    runs its callee for as long as its first argument is true, and the callee counts the trips in its second. What an
    instruction writes overlaps no other operand, except that an elementwise result may be the very view of one.
    """

    kind: OpKind
    operands: tuple[View, ...]
    modes: str
    names: tuple[str, ...]
    attributes: Mapping[str, Any]
    origin: Origin
    placement: Placement
    callees: tuple[Function, ...] = ()

    @property
    def named(self) -> dict[str, Any]:
        """The op's operands by name."""
        return self.kind.group(self.names, self.operands[: len(self.names)])

    @property
    def results(self) -> tuple[View, ...]:
        """Where the op's results go. An op that returns its overwritten operand has none."""
        return self.operands[len(self.names) :]

    @property
    def written(self) -> list[View]:
        """The operands that the instruction overwrites or updates."""
        return [view for view, mode in zip(self.operands, self.modes, strict=True) if mode != READ]

    @property
    def has_effect(self) -> bool:
        """Whether the instruction acts on the world outside or may never end, at any depth."""
        return self.kind.effect or self.kind.unbounded or any(callee.has_effect for callee in self.callees)

    @property
    def has_condition(self) -> bool:
        """Whether the first operand decides what runs, as in a conditional or a while loop."""
        return len(self.callees) > 1 or self.kind.unbounded

    @property
    def most_trips(self) -> int:
        """The most times that control flow may run a callee. For a while loop it is 2**63 - 1."""
        return MOST_TRIPS if self.kind.unbounded else int(self.attributes.get("count", 1))

    @property
    def is_exact(self) -> bool:
        """Whether no way of rounding changes its results."""
        exact = self.kind.exact
        return exact if isinstance(exact, bool) else bool(exact({**self.attributes, **self.named}))

    def with_operands(self, operands: Iterable[View]) -> Instruction:
        """The same instruction on other views."""
        return Instruction(self.kind, tuple(operands), *self[2:])

    def calls(self) -> list[tuple[Function, tuple[View, ...]]]:
        """Each callee with its arguments."""
        start = len(self.operands) - sum(len(callee.parameters) for callee in self.callees)
        calls = []
        for callee in self.callees:
            calls.append((callee, self.operands[start : start + len(callee.parameters)]))
            start += len(callee.parameters)
        return calls

    def retargeted(self, operand: View, base: View) -> View | None:
        """`operand` if its buffer's elements were those of `base`, or None if this instruction cannot take that."""
        view = base.select(operand.offset, operand.shape, operand.strides)
        return None if view is None or (self.callees and not view.contiguous) else view


def copy_instruction(target: View, source: View, origin: Origin, placement: Placement) -> Instruction:
    """`target = source`."""
    return Instruction(COPY, (source, target), READ + WRITE, ("t",), {}, origin, placement)


class Function:
    """Instructions in order. `parameters` maps each to its mode, which is the function's summary."""

    def __init__(self, name: str, parameters: Mapping[Buffer, str], body: Iterable[Instruction]) -> None:
        self.name = name
        self.parameters = parameters
        self.body = tuple(body)
        self.callees = tuple({callee: None for instruction in self.body for callee in instruction.callees})
        own_effect = any(i.kind.effect or i.kind.unbounded for i in self.body)
        self.has_effect: bool = own_effect or any(callee.has_effect for callee in self.callees)

    def __repr__(self) -> str:
        return f"Function[{self.name}]"


def functions_under(entry: Function) -> list[Function]:
    """`entry` and all that it runs, each after its callees."""
    return post_order(entry, lambda function: function.callees)


def redirected(body: Iterable[Instruction], new: Mapping[Function, Function]) -> list[Instruction]:
    """The instructions, running the new form of each callee."""
    return [i._replace(callees=tuple([new[f] for f in i.callees])) if i.callees else i for i in body]


def rewrite_functions(entry: Function, rewrite: Callable[[list[Instruction]], list[Instruction]]) -> Function:
    """New functions with each body rewritten, callees first. The old ones stay as they were."""
    new: dict[Function, Function] = {}
    for function in functions_under(entry):
        new[function] = Function(function.name, function.parameters, rewrite(redirected(function.body, new)))
    return new[entry]


@dataclass(frozen=True, eq=False)
class Program:
    """A snapshot of an Ir. Later edits to the Ir do not reach it."""

    main: Function
    variables: Mapping[Tensor, Buffer]  # the variables and shards that stay on the chip
    inputs: tuple[HostToDeviceStream, ...]
    outputs: tuple[DeviceToHostStream, ...]
    replica_indices: range  # the global index of each replica in this process
    ipus: int  # per replica
    options: SessionOptions
    numerics: Numerics
    lowered_main: Function  # `main` before any check was added or op decomposed. It decides where buffers are
    remote_buffers: Mapping[RemoteBuffer, Buffer] = field(default_factory=dict)  # axis 0 counts entries
    index_checks: frozenset[str] = frozenset()  # those of `debug`, which legalisation adds
    noise_key: Buffer | None = None  # the variable that a Session sets before each run, to round at random
    counters: Mapping[Hashable, Buffer] = field(
        default_factory=dict
    )  # the variables that a Session reads after it

    @property
    def replicas(self) -> int:
        """The number of replicas in this process. Back ends and host arrays count them from 0."""
        return len(self.replica_indices)

    @functools.cached_property
    def functions(self) -> list[Function]:
        """Every function after its callees, so `main` is last."""
        return functions_under(self.main)

    def __str__(self) -> str:
        return program_listing(self.functions)
