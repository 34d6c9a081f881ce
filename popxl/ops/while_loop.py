"""Loops that end by their data.

A while loop is a repeat with no count, which goes on while its first carried value is true. Its second counts the
trips. The graph that it repeats calls the user's body and then their condition, so passes see only calls and carries.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from popxl import dtypes
from popxl._base.source import SourceLine, user_line
from popxl._ir import Context, Family, Graph, OpKind, ReplacedContext, Tensor, get_current_context, mutation
from popxl._ir.context import in_sequence
from popxl._ir.graph import draft_graph
from popxl._ir.placement import placement_of
from popxl._ir.tensor.creation import graph_input
from popxl.errors import CoreError
from popxl.ops.binding import bind
from popxl.ops.call import CALL, create_site
from popxl.ops.repeat import carried_inputs

__all__ = ["while_loop"]

WHILE = OpKind(
    "while_loop",
    Family.REPEAT,
    sites=CALL.sites,
    variadic=CALL.variadic,
    named_after=CALL.named_after,
    unbounded=True,
)

# The tag of the calls that a while loop makes of its body and its condition.
TRIP_TAG = "while_loop"

# A gradient keeps the state of the latest trip whose number ends in 0, 1, ... zero bits, up to so many or more.
CHECKPOINT_LEVELS = 14


class Loop(NamedTuple):
    """Names a while loop, for its trip counts. Copies of the op share it.

    Attributes:
        name: The id of the body.
        source: The user's line.
        parts: For a loop of the gradient: whether it goes back through the trips, or recomputes their states.
    """

    name: str
    source: SourceLine
    parts: tuple[Literal["reversed", "recomputed"], ...] = ()

    def __repr__(self) -> str:
        return ", ".join([self.name, *self.parts])


def while_loop(
    condition_graph: Graph, body_graph: Graph, *state: Any, inputs_dict: Mapping[Tensor, Any] | None = None
) -> tuple[Tensor, ...]:
    """Run `body_graph` while `condition_graph` gives true, and return copies of its last outputs.

    The body is bound and repeated as by `repeat`: output i becomes input i of the next trip, and the other inputs
    start each trip from their arguments, unless they are by reference. With no trips, the results are the arguments.

    The condition runs before each trip, on each replica, and returns one bool. It takes the body's inputs in order,
    and may leave out the last ones. `inputs_dict` may also bind any of its inputs to an argument of their own.
    """
    if inputs_dict is not None and not hasattr(inputs_dict, "items"):
        raise TypeError(
            f"inputs_dict must map inputs to their arguments, but is a {type(inputs_dict).__name__}"
        )
    by_input = dict((inputs_dict or {}).items())
    own = {t: by_input.pop(t) for t in list(by_input) if getattr(t, "graph", None) is condition_graph}
    if condition_graph is body_graph:
        by_input, own = own, {}
    _, arguments = bind(body_graph, state, by_input, complete=True)
    condition, extras = bind(condition_graph, (), own, complete=False)
    shared = _shared_inputs(condition_graph, body_graph, condition.inputs)
    carried = carried_inputs(body_graph)
    outer = dict(zip(body_graph.inputs + condition.inputs, arguments + extras, strict=True))
    sources = [shared.get(t, t) for t in condition_graph.inputs]

    context = get_current_context()
    source = context.source or user_line()
    with ReplacedContext(context._replace(backprop=False)):
        first = _call(condition_graph, [outer[t] for t in sources])[0]
    ir, name = body_graph.ir, f"{body_graph.id}_while"
    trip = mutation.add_graph(ir, name) if context.graph.is_in_ir else draft_graph(ir, name)
    inside = Context((trip,), context.placement, source=source, checks_placement=False)
    with ReplacedContext(inside), in_sequence():
        flag, trips = graph_input((), dtypes.bool, "goes_on"), graph_input((), dtypes.int32, "trips")
        by_ref = {*body_graph.by_ref_inputs, *(shared.get(t, t) for t in condition_graph.by_ref_inputs)}
        inner = {t: graph_input(name=t.name, by_ref=t in by_ref, **t.spec) for t in outer}
        # The body may write a carried value where it is, since its output is about to replace it.
        reused = frozenset(carried).intersection(body_graph.modified_inputs) - by_ref
        following = _call(body_graph, [inner[t] for t in body_graph.inputs], reused)
        inner.update(zip(carried, following, strict=True))
        goes_on = _call(condition_graph, [inner[t] for t in sources])[0]
        place = placement_of(goes_on) or context.placement
        with ReplacedContext(get_current_context()._replace(placement=place)):
            trip.add_outputs([_scalar(goes_on), trips + 1, *following])
    with ReplacedContext(context._replace(placement=placement_of(first) or context.placement)):
        first = _scalar(first)
    callee, given = bind(trip, (), dict(zip(trip.inputs, (first, 0, *outer.values()), strict=True)), True)
    callee = callee._replace(carried=(flag, trips, *trip.inputs[2 : 2 + len(carried)]))
    return create_site(WHILE, {"inputs": given}, callee=callee, loop=Loop(body_graph.id, source)).outputs[2:]


def _shared_inputs(condition: Graph, body: Graph, bound: tuple[Tensor, ...]) -> dict[Tensor, Tensor]:
    """The body's input for each input of the condition that has no argument of its own."""
    outputs = condition.outputs
    if len(outputs) != 1 or outputs[0].dtype is not dtypes.bool or outputs[0].nelms != 1:
        raise CoreError(
            f"the condition of a while_loop must return one bool, but {condition.title} returns "
            f"({', '.join(str(t.spec) for t in outputs)}). The condition comes first, and then the body"
        )
    free = [t for t in condition.inputs if t not in bound]
    if len(free) > len(body.inputs):
        raise ValueError(
            f"the condition takes the inputs of the body, but {condition.title} has {len(free)} and {body.title} "
            f"only {len(body.inputs)}. Bind the others with inputs_dict"
        )
    shared = dict(zip(free, body.inputs, strict=False))
    for t, twin in shared.items():
        if t.spec != twin.spec:
            raise CoreError(
                f"the condition takes the inputs of the body, but the input {t.name} of {condition.title} is "
                f"{t.spec}, and the input {twin.name} of {body.title} is {twin.spec}"
            )
    return shared


def _call(
    graph: Graph, arguments: list[Tensor], modified: frozenset[Tensor] = frozenset()
) -> tuple[Tensor, ...]:
    callee, given = bind(graph, (), dict(zip(graph.inputs, arguments, strict=True)), complete=True)
    site = create_site(CALL, {"inputs": given}, callee=callee._replace(modified=modified))
    site.tags[TRIP_TAG] = True
    return site.outputs


def _scalar(flag: Tensor) -> Tensor:
    return flag.reshape_(()) if flag.shape else flag
