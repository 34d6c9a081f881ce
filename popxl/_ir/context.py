"""The with-blocks that say where new ops go. Their state is per thread and per task."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from popxl._base.arguments import as_int
from popxl._base.source import SourceLine, user_line
from popxl.errors import CoreError

if TYPE_CHECKING:
    from popxl._ir.graph import Graph
    from popxl._ir.ir import Ir
    from popxl._ir.op import Op

TileSetName = Literal["compute", "io"]

MAX_IPUS = 2**16
MAX_OPEN_GRAPHS = 64  # reached before Python's own recursion limit


class Placement(NamedTuple):
    """An IPU and one of its two sets of tiles."""

    ipu: int = 0
    tile_set: TileSetName = "compute"

    def __str__(self) -> str:
        return f"IPU {self.ipu}" + (" (IO tiles)" if self.tile_set == "io" else "")


class _Sequence:
    """One graph's progress through the `in_sequence` blocks that are open."""

    def __init__(self) -> None:
        self.last_ordered: tuple[Op, ...] = ()
        self.unordered_since: list[Op] = []

    def join(self, op: Op, ordered: bool) -> tuple[Op, ...]:
        """Take in a new op, and return the ops that it must follow."""
        if not ordered:
            self.unordered_since.append(op)
            return self.last_ordered
        predecessors = (*self.last_ordered, *self.unordered_since)
        self.last_ordered, self.unordered_since = (op,), []
        return predecessors


class Context(NamedTuple):
    """Everything that the open with-blocks say about the next op."""

    graphs: tuple[Graph, ...] = ()
    placement: Placement = Placement()
    name_scopes: tuple[str, ...] = ()
    sequence_mode: bool | Literal["pass"] = "pass"
    sequences: dict[Graph, _Sequence] | None = None
    label: str | None = None
    source: SourceLine | None = None
    insert_before: Op | None = None
    checks_placement: bool = True
    backprop: bool = True

    @property
    def graph(self) -> Graph:
        """The current graph."""
        if not self.graphs:
            raise RuntimeError(
                "there is no current graph: do this inside `with ir.main_graph:` or create_graph"
            )
        return self.graphs[-1]

    def order(self, op: Op) -> tuple[Op, ...]:
        """Enter a new op into the open sequence, and return the ops that it must follow."""
        if self.sequences is None or self.sequence_mode == "pass":
            return ()
        if op.graph not in self.sequences:
            self.sequences[op.graph] = _Sequence()
        return self.sequences[op.graph].join(op, self.sequence_mode)


_current = ContextVar("popxl_context", default=Context())  # noqa: B039 (a Context is immutable)

get_current_context = _current.get


@contextmanager
def changed_context(**changes: Any) -> Iterator[None]:
    """Change some fields of the context for a block."""
    before = _current.get()
    _current.set(before._replace(**changes))
    try:
        yield
    finally:
        _current.set(_current.get()._replace(**{field: getattr(before, field) for field in changes}))


class ReplacedContext:
    """A with-block that sets the whole context aside, for ops that popxl makes on the user's behalf."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def __enter__(self) -> None:
        self._token = _current.set(self._context)

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._token)


def push_graph(graph: Graph) -> None:
    """Make a graph current."""
    context = _current.get()
    if context.graphs and context.graphs[-1].ir is not graph.ir:
        raise RuntimeError(f"cannot enter a graph of {graph.ir} inside a graph of {context.graph.ir}")
    if len(context.graphs) >= MAX_OPEN_GRAPHS and len({*context.graphs, graph}) > MAX_OPEN_GRAPHS:
        raise CoreError(
            f"at most {MAX_OPEN_GRAPHS} graphs can be open, one inside another, and {graph.title} is one more. "
            "A function cannot trace itself without end: use ops.repeat, or create the inner graphs first"
        )
    _current.set(context._replace(graphs=(*context.graphs, graph)))


def pop_graph() -> None:
    """Undo the last `push_graph`."""
    context = _current.get()
    _current.set(context._replace(graphs=context.graphs[:-1]))


def get_current_graph() -> Graph:
    """The graph that new ops go into."""
    return _current.get().graph


def get_main_graph() -> Graph:
    """The main graph of the current graph's Ir."""
    return get_current_graph().main_graph


def get_ir() -> Ir:
    """The current graph's Ir."""
    return get_current_graph().ir


gcg, gmg, gir = get_current_graph, get_main_graph, get_ir


def as_ipu(index: Any) -> int:
    """A checked IPU index."""
    checked = as_int(index, "an IPU index")
    if not 0 <= checked < MAX_IPUS:
        raise ValueError(f"an IPU index must be from 0 to {MAX_IPUS - 1}, not {checked}")
    return checked


@contextmanager
def ipu(ipu: int) -> Iterator[int]:
    """Place the ops of the block on this IPU."""
    index = as_ipu(ipu)
    with changed_context(placement=Placement(index, _current.get().placement.tile_set)):
        yield index


@contextmanager
def io_tiles() -> Iterator[None]:
    """Place the ops of the block on the current IPU's IO tiles."""
    with changed_context(placement=Placement(_current.get().placement.ipu, "io")):
        yield


@contextmanager
def name_scope(name: str) -> Iterator[list[str]]:
    """Prefix the names made in the block with `name/`. Yields the open scopes."""
    scopes = (*_current.get().name_scopes, str(name))
    with changed_context(name_scopes=scopes):
        yield list(scopes)


@contextmanager
def in_sequence(mode: bool | Literal["pass"] = True) -> Iterator[None]:
    """Order the ops of the block as they are created.

    Inside another sequence, a block with `False` is one step whose ops are unordered among themselves, and
    ops under `"pass"` get no constraints at all.
    """
    if mode not in (True, False, "pass"):
        raise TypeError(f'in_sequence takes True, False or "pass", not {mode!r}')
    open_sequences = _current.get().sequences
    with changed_context(sequence_mode=mode, sequences={} if open_sequences is None else open_sequences):
        yield


@contextmanager
def no_backprop() -> Iterator[None]:
    """Let no gradient through the ops of the block, as if their results were detached.

    It also covers the graphs that are traced in the block, wherever they are called from.
    """
    with changed_context(backprop=False):
        yield


def op_debug_context(name: str | Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function so that its ops carry its name and its caller's line.

    Use it bare, or call it with the name to use.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        label = name if isinstance(name, str) else getattr(function, "__name__", type(function).__name__)

        @functools.wraps(function)
        def labelled(*args: Any, **kwargs: Any) -> Any:
            with changed_context(label=label, source=user_line()):
                return function(*args, **kwargs)

        return labelled

    return decorate if isinstance(name, str) else decorate(name)
