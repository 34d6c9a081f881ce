"""Calls of graphs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from popxl._base.arguments import as_int
from popxl._ir import Family, Graph, Op, OpKind, Tensor, get_current_context, mutation
from popxl._ir.naming import its_callees_output
from popxl._ir.op import create_op
from popxl._ir.reordering import delay_until_after
from popxl.errors import CoreError
from popxl.ops.binding import as_argument, bind, check_unbound_input
from popxl.ops.checks import flatten_operands

__all__ = ["CallSiteInfo", "call", "call_with_info"]

CALL = OpKind(
    "call",
    Family.CALL,
    sites=(("callee", "inputs"),),
    variadic=frozenset({"inputs"}),
    named_after=its_callees_output,
)


def create_site(kind: OpKind, operands: Mapping[str, Any], **attributes: Any) -> Op:
    """Add a control-flow op whose results are those of its first callee."""
    specs = [t.spec for t in attributes[kind.sites[0][0]].returned]
    return create_op(get_current_context(), kind, flatten_operands(operands), attributes, specs)


def item_at(items: Sequence[Tensor], index: int, what: str) -> Tensor:
    """`items[index]`, with no wrapping of negative indices."""
    if not 0 <= as_int(index, "the index") < len(items):
        raise IndexError(f"the call site has no {what} at index {index}")
    return items[index]


class CallSiteInfo:
    """Describes a call, even as it is edited. It relates the callee's tensors to the caller's (the parent's)."""

    _tensor_hint = "The results are in its `outputs`"

    def __init__(self, op: Op) -> None:
        self._op = op
        self._known: tuple[object, dict[Tensor, Tensor]] = None, {}  # with the state that it holds for

    @property
    def op(self) -> Op:
        """The node."""
        return self._op

    @property
    def called_graph(self) -> Graph:
        """The callee."""
        return self._op.called_graphs[0]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The arguments, in the order of the callee's inputs."""
        return self._op.inputs

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """The results. There are more after autodiff extends the callee."""
        return self._op.outputs

    @property
    def unbound_inputs(self) -> tuple[Tensor, ...]:
        """The callees' inputs that have no argument yet, for `bind_input`."""
        bound = zip(self._op.called_graphs, self._op.bindings.arguments, strict=True)
        return tuple({t: None for graph, arguments in bound for t in graph.inputs if t not in arguments})

    def graph_to_parent_input_index(self, idx: int) -> int:
        """The argument's index for an input's."""
        return idx

    def parent_to_graph_input_index(self, idx: int) -> int:
        """The input's index for an argument's."""
        return idx

    def graph_to_parent_output_index(self, idx: int) -> int:
        """The result's index for an output's."""
        return idx

    def parent_to_graph_output_index(self, idx: int) -> int:
        """The output's index for a result's."""
        return idx

    def parent_input(self, idx: int) -> Tensor:
        """One argument."""
        return item_at(self.inputs, idx, "input")

    def parent_output(self, idx: int) -> Tensor:
        """One result."""
        return item_at(self.outputs, idx, "output")

    def graph_to_parent(self, graph_tensor: Tensor) -> Tensor:
        """The argument for an input of the callee, or else the result for an output."""
        arguments = self._op.bindings.arguments[0]
        if isinstance(graph_tensor, Tensor) and graph_tensor in arguments:
            return arguments[graph_tensor]
        if not isinstance(graph_tensor, Tensor) or graph_tensor not in self.parents:
            raise ValueError(f"{graph_tensor!r} is not an input or output of {self._title}")
        return self.parents[graph_tensor]

    @property
    def _title(self) -> str:
        return f"the {self._op.kind} at {self._op.source}"

    @property
    def parents(self) -> Mapping[Tensor, Tensor]:
        """The parent's tensor for each of the callee's. Where there are several, the first."""
        state = mutation.edit_count(self._op.graph), len(self.outputs)
        if self._known[0] != state:
            self._known = state, self._find_parents()
        return self._known[1]

    def _find_parents(self) -> dict[Tensor, Tensor]:
        pairs: list[tuple[Tensor, Tensor]] = []
        for callee, arguments in self._op.sites:
            pairs += zip(callee.inputs + callee.returned, arguments + self.outputs, strict=True)
        return dict(reversed(pairs))

    def _inputs_given(self, argument: object) -> list[Tensor]:
        return self._op.bindings.inputs.get(argument, []) if isinstance(argument, Tensor) else []

    def parent_to_graph(self, parent_tensor: Tensor) -> Tensor:
        """The callee's first input that has this argument."""
        if inputs := self._inputs_given(parent_tensor):
            return inputs[0]
        raise ValueError(f"{parent_tensor!r} is not an argument of {self._title}")

    def set_parent_input_modified(self, parent_tensor: Tensor, infer_modified_regions: bool = False) -> None:
        """Pass this argument by reference, at this call site only."""
        inputs = self._inputs_given(parent_tensor)
        if not inputs:
            raise CoreError(f"{parent_tensor!r} is not an argument of {self._title}")
        for (attribute, _), bound in zip(self._op.definition.sites, self._op.bindings.arguments, strict=True):
            callee = self._op.attributes[attribute]
            marked = {inner for inner in inputs if bound.get(inner) is parent_tensor}
            mutation.set_attributes(self._op, {attribute: callee._replace(modified=callee.modified | marked)})

    def bind_input(self, graph_input: Tensor, parent_tensor: Any, modified: bool = False) -> None:
        """Give an argument to an input that has none, such as one added after the call was made.

        With `modified`, it is passed by reference. A call that is ahead of the argument's producer moves behind
        it, as with `editing.add_constraint`.
        """
        self.bind_inputs({graph_input: parent_tensor}, modified)

    def bind_inputs(self, inputs_dict: Mapping[Tensor, Any], modified: bool = False) -> None:
        """As `bind_input` for several inputs. Each call takes time in proportion to all the arguments."""
        op = self._op
        if op.erased:
            raise ValueError(f"{op} has been erased")
        callees, bound = [callee for callee, _ in op.sites], op.bindings.arguments
        for inner in inputs_dict:
            owners = [i for i, callee in enumerate(callees) if callee.graph is getattr(inner, "graph", None)]
            first = next((i for i in owners if inner not in bound[i]), owners[0] if owners else 0)
            check_unbound_input(callees[first].graph, inner, bound[first])
        arguments = {inner: as_argument(op.graph, inner, value) for inner, value in inputs_dict.items()}
        producers = [t.producer for t in arguments.values() if t.producer is not None]
        for producer in sorted(producers, key=lambda producer: producer.position, reverse=True):
            delay_until_after(op, producer)
        operands = op.operands
        for (attribute, operand), callee, old in zip(op.definition.sites, callees, bound, strict=True):
            new = {i: t for i, t in arguments.items() if i.graph is callee.graph and i not in old}
            given = old | new
            if new:
                callee = callee._replace(
                    inputs=tuple(inner for inner in callee.graph.inputs if inner in given),
                    modified=callee.modified.union(new) if modified else callee.modified,
                )
                mutation.set_attributes(op, {attribute: callee})
            del operands[operand]  # the callees' operands stay in their order
            operands[operand] = tuple(given[inner] for inner in callee.inputs)
        mutation.set_operands(op, *flatten_operands(operands))


def call_with_info(
    graph: Graph, *inputs: Any, inputs_dict: Mapping[Tensor, Any] | None = None, check_inputs: bool = True
) -> CallSiteInfo:
    """As `call`, returning the call site. With `check_inputs=False`, inputs may be bound later."""
    callee, arguments = bind(graph, inputs, inputs_dict, check_inputs)
    return CallSiteInfo(create_site(CALL, {"inputs": arguments}, callee=callee))


def call(graph: Graph, *inputs: Any, inputs_dict: Mapping[Tensor, Any] | None = None) -> tuple[Tensor, ...]:
    """Run a graph, and return a tuple of copies of its outputs.

    Positional arguments bind to its inputs in order, and `inputs_dict` maps the other inputs to theirs.
    Arguments are passed by value, unless the input is by reference.
    """
    return call_with_info(graph, *inputs, inputs_dict=inputs_dict).outputs
