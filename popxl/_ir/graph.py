"""Graphs: ordered lists of ops with inputs and outputs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from popxl._base.handle import Handle
from popxl._base.traversal import post_order, reachable
from popxl._ir.context import get_current_graph, pop_graph, push_graph
from popxl._ir.display.listing import graph_listing
from popxl._ir.display.notebook import graph_html
from popxl._ir.op import Op
from popxl._ir.op_kind import Family
from popxl._ir.tensor.base import Constant, Tensor
from popxl._ir.tensor.variables import Variable
from popxl.errors import CoreError

if TYPE_CHECKING:
    from popxl._ir.ir import Ir

# Positions leave room between ops, so that inserting one seldom renumbers the rest.
_APPEND_GAP, _INSERT_GAP = 2**40, 2**20


class Names:
    """The counters that the graphs of one Ir share."""

    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.clashes = itertools.count()
        self.edits = 0  # outdates what was worked out about placement


class Graph(Handle):
    """A list of ops that behaves as if they ran one at a time, in order. `with graph:` makes it current.

    Attributes:
        id: Unique in the Ir. The main graph's is the empty string.
        ir: The Ir that the graph is in.
        is_in_ir: False for a draft, such as a custom op's body, which `Ir.graphs` does not list.
        differentiable: Set it to False to make `autodiff` refuse a call of this graph whose gradient graph
            was not supplied.
        differentiated_ops: For a gradient graph, the forward ops that its gradients pass through.
        activations: For a gradient graph, the forward tensor that each input stands for, gradients apart.
        sites_in_custom_ops: The call sites that `call_sites` leaves out, since custom ops hide them.
        capture_advice: For a kernel, how to give it a tensor of the graph outside.
    """

    differentiable = True
    capture_advice = ""
    differentiated_ops: tuple[Op, ...] = ()
    activations: Mapping[Tensor, Tensor] = MappingProxyType({})
    sites_in_custom_ops: list[Op]
    ir: Ir
    id: str
    is_in_ir: bool

    _names: Names
    _tensors: dict[str, Tensor]
    _stream_ids: set[str]
    _name_uses: dict[str, int]  # how many results have asked for each name that is made from another
    _inputs: dict[Tensor, bool]  # whether each is by reference
    _outputs: list[Tensor]
    _first: Op | None = None
    _last: Op | None = None
    _call_sites: dict[Op, None]
    _hooks: dict[int, Callable[[Op], Any]]
    _hook_handles: Iterator[int]

    def __init__(self) -> None:
        raise TypeError("graphs come from Ir.main_graph, Ir.create_graph and Ir.create_empty_graph")

    @classmethod
    def _create(cls, ir: Ir, graph_id: str, names: Names | None = None) -> Graph:
        """A new graph. Without the Ir's `names` it is a draft, which leaves no trace in the Ir."""
        graph = object.__new__(cls)
        graph.ir, graph.id = ir, graph_id
        graph._names, graph.is_in_ir = names or Names(), names is not None
        graph._tensors, graph._stream_ids, graph._inputs, graph._outputs = {}, set(), {}, []
        graph._call_sites, graph._hooks, graph._hook_handles = {}, {}, itertools.count()
        graph.sites_in_custom_ops, graph._name_uses = [], {}
        return graph

    @property
    def name(self) -> str:
        """The same as `id`."""
        return self.id

    @property
    def main_graph(self) -> Graph:
        """The Ir's main graph."""
        return self.ir.main_graph

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The inputs in order."""
        return tuple(self._inputs)

    @property
    def inputs_by_name(self) -> dict[str, Tensor]:
        """The inputs keyed by name."""
        return {t.name: t for t in self._inputs}

    @property
    def by_ref_inputs(self) -> tuple[Tensor, ...]:
        """The inputs that every call site copies back."""
        return tuple(t for t, by_ref in self._inputs.items() if by_ref)

    def has_input(self, t: object) -> bool:
        """Whether this is one of the inputs."""
        return isinstance(t, Tensor) and t in self._inputs

    def is_by_ref(self, t: Tensor) -> bool:
        """Whether this is one of `by_ref_inputs`."""
        return self._inputs.get(t, False)

    @property
    def modified_inputs(self) -> tuple[Tensor, ...]:
        """The inputs that an op may overwrite or passes by reference, directly or through a view."""
        written = storage_of(t for op in self.ops for t in op.modified_inputs)
        return tuple(t for t in self._inputs if t in written)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """The outputs in order. One may repeat, or be an input."""
        return tuple(self._outputs)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Every tensor."""
        return tuple(self._tensors.values())

    @property
    def variables(self) -> tuple[Variable, ...]:
        """The variables, sorted by id."""
        return tuple(sorted((t for t in self.tensors if isinstance(t, Variable)), key=lambda t: t.name))

    @property
    def constants(self) -> tuple[Constant, ...]:
        """The constants, sorted by id."""
        return tuple(sorted((t for t in self.tensors if isinstance(t, Constant)), key=lambda t: t.name))

    @property
    def ops(self) -> tuple[Op, ...]:
        """The ops in the order that defines the graph's results."""
        return self.ops_from(self._first) if self._first else ()

    def ops_from(self, first: Op) -> tuple[Op, ...]:
        """One op and all those after it, at a cost that does not depend on how many come before."""
        if first.graph is not self or first.erased:
            raise ValueError(f"{first} is not an op of {self.title}")
        ops: list[Op] = []
        op: Op | None = first
        while op is not None:
            ops.append(op)
            op = op.next_op
        return tuple(ops)

    @property
    def called_graphs(self) -> tuple[Graph, ...]:
        """The distinct graphs that this graph's own ops run."""
        return tuple({graph: None for op in self.ops if op.definition.sites for graph in op.called_graphs})

    @property
    def call_sites(self) -> tuple[Op, ...]:
        """The calls, repeats and conditionals that run this graph."""
        return tuple(self._call_sites)

    def get_tensor(self, tensor_id: str) -> Tensor:
        """The tensor with this full id."""
        found = self._tensors.get(str(tensor_id).removeprefix(f"{self.id}/" if self.id else ""))
        if found is None or found.id != tensor_id:
            raise CoreError(f"{self.title} has no tensor with the id {tensor_id!r}")
        return found

    def add_output(self, t: Tensor) -> None:
        """Append an output. Existing calls gain a result; existing repeats and conditionals do not."""
        self.add_outputs([t])

    def add_outputs(self, tensors: Sequence[Tensor]) -> None:
        """As `add_output` for several, at the cost of one."""
        for t in tensors:
            if not isinstance(t, Tensor) or t not in self:
                raise ValueError(f"an output of {self.title} must be one of its tensors, not {t!r}")
        added = range(len(self._outputs), len(self._outputs) + len(tensors))
        self._outputs += tensors
        for index in added:
            self._outputs[index]._output_at |= {index}
        for site in self._call_sites:
            if site.family is Family.CALL:
                callee = site._attributes["callee"]
                site._attributes["callee"] = callee._replace(outputs=(*callee.outputs, *added))
                site.outputs += tuple(
                    site._new_result(t.spec, i) for i, t in enumerate(tensors, len(site.outputs))
                )

    def register_op_created_hook(self, fn: Callable[[Op], Any]) -> int:
        """Call `fn(op)` after each op is added to this graph. Returns a handle for removing it."""
        if not callable(fn):
            raise TypeError(f"a hook must be callable, not {fn!r}")
        handle = next(self._hook_handles)
        self._hooks[handle] = fn
        return handle

    def remove_op_created_hook(self, handle: int) -> None:
        """Stop calling a hook."""
        if self._hooks.pop(handle, None) is None:
            raise ValueError(f"{self.title} has no hook with the handle {handle!r}")

    def __contains__(self, t: Any) -> bool:
        if not isinstance(t, Tensor):
            raise TypeError(f"only a tensor can be in a graph, not {type(t).__name__}")
        return self._tensors.get(t._name) is t

    def __enter__(self) -> Graph:
        push_graph(self)
        return self

    def __exit__(self, *exception: object) -> None:
        pop_graph()

    def __repr__(self) -> str:
        return f"Graph[id={self.id} name={self.id}]"

    def _repr_html_(self) -> str:
        return graph_html(self)

    def __str__(self) -> str:
        return graph_listing(self)

    @property
    def title(self) -> str:
        """How a message speaks of the graph."""
        return f"the graph {self.id}" if self.id else "the main graph"

    def _next_number(self) -> int:
        return next(self._names.numbers)

    def _is_taken(self, name: str) -> bool:
        return name in self._tensors or name in self._stream_ids

    def _free_name(self, name: str) -> str:
        free = name
        while self._is_taken(free):
            free = f"{name}__t{next(self._names.clashes)}"
        return free

    def _register(self, tensor: Tensor, name: str) -> str:
        name = self._free_name(name)
        self._tensors[name] = tensor
        return name

    def _insert(self, op: Op, before: Op | None) -> None:
        """Link an op in ahead of `before`, or at the end."""
        while before is not None and before.erased:
            before = before.next_op
        previous = self._last if before is None else before._previous
        self._link(previous, op)
        self._link(op, before)
        low = 0 if previous is None else previous.position
        op.position = low + (
            _APPEND_GAP if before is None else min(_INSERT_GAP, (before.position - low) // 2)
        )
        if op.position == low:
            _spread_out(op, low)
        if op.definition.sites and self.is_in_ir:
            for callee in op.called_graphs:
                callee._call_sites[op] = None

    def _link(self, first: Op | None, second: Op | None) -> None:
        if first is None:
            self._first = second
        else:
            first.next_op = second
        if second is None:
            self._last = first
        else:
            second._previous = first

    def _arguments_for(self, graph_input: Tensor) -> Iterator[Tensor]:
        """What the call sites pass for an input."""
        if graph_input in self._inputs:
            for site in self._call_sites:
                yield from (bound[graph_input] for bound in site.bindings.arguments if graph_input in bound)


def draft_graph(ir: Ir, name: str) -> Graph:
    """An empty graph that may use the Ir's graphs, but leaves no trace in the Ir."""
    return Graph._create(ir, name)


def is_draft(graph: Graph) -> bool:
    """Whether `draft_graph` made a graph, whose ops then have numbers that the Ir's may have too."""
    return graph._names is not graph.main_graph._names


def _spread_out(first: Op, low: int) -> None:
    """Renumber the shortest run of ops from `first` that has ample room above the position `low`.

    Room for the square of their number makes an insertion cost O(log n), amortised (Dietz and Sleator).
    """
    crowded, end = [first], first.next_op
    while end is not None and end.position - low <= (len(crowded) + 1) ** 2:
        crowded.append(end)
        end = end.next_op
    gap = _APPEND_GAP if end is None else (end.position - low) // (len(crowded) + 1)
    for index, op in enumerate(crowded, 1):
        op.position = low + index * gap


@contextmanager
def recording(graph: Graph) -> Iterator[list[Op]]:
    """Yields a list that collects the ops added to the graph in the block."""
    created: list[Op] = []
    hook = graph.register_op_created_hook(created.append)
    try:
        yield created
    finally:
        graph.remove_op_created_hook(hook)


@contextmanager
def tagging(tag: str, value: Any = True, *, override: bool = False) -> Iterator[list[Op]]:
    """Tag the ops that the block adds to the current graph, and yield the list of them.

    An op that has the tag already, as from an inner block, keeps its value unless `override` is set.
    """
    with recording(get_current_graph()) as added:
        yield added
    for op in added:
        if override or tag not in op.tags:
            op.tags[tag] = value


def storage_of(tensors: Iterable[Tensor]) -> set[Tensor]:
    """The tensors, and all that they are views or overwritten forms of."""
    return set(reachable(tensors, lambda t: t.producer.aliased_inputs if t.producer else ()))


def callees_first(root: Graph, callees: Callable[[Graph], Iterable[Graph]] | None = None) -> list[Graph]:
    """`root` and the graphs below it, each after those that it runs."""
    return post_order(root, callees or (lambda graph: graph.called_graphs), _refuse_recursion)


def _refuse_recursion(caller: Graph, callee: Graph) -> None:
    site = next(op for op in caller.ops if callee in op.called_graphs)
    raise CoreError(
        f"{callee.title} ends up calling itself, through the {site.kind} at {site.source}. "
        "Graphs cannot be recursive: use ops.repeat"
    )


def ops_under(graph: Graph) -> Iterator[Op]:
    """The ops of a graph and of all the graphs below it."""
    return (op for below in callees_first(graph) for op in below.ops)


def has_effects(graph: Graph) -> bool:
    """Whether running the graph acts on the world outside, at any depth."""
    return any(op.definition.effect for op in ops_under(graph))
