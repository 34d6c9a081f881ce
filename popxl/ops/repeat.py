"""Loops with a fixed count."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from popxl import dtypes
from popxl._base.arguments import as_int
from popxl._ir import Context, Family, Graph, Op, OpKind, ReplacedContext, Tensor, mutation
from popxl._ir.graph import draft_graph
from popxl._ir.op import MOST_TRIPS
from popxl._ir.tensor.creation import graph_input
from popxl.errors import CoreError
from popxl.ops.binding import bind, check_same_tiles
from popxl.ops.call import CALL, CallSiteInfo, create_site, item_at

__all__ = ["RepeatSiteInfo", "repeat", "repeat_with_info"]

REPEAT = OpKind(
    "repeat", Family.REPEAT, sites=CALL.sites, variadic=CALL.variadic, named_after=CALL.named_after
)


def _check_carry(inner: Tensor, output: Tensor) -> None:
    if inner.spec != output.spec:
        raise CoreError(
            f"the output {output.name} ({output.spec}) of {inner.graph.title} is carried to its input "
            f"{inner.name} ({inner.spec}), so they must have one spec"
        )
    check_same_tiles(inner, output)


def carried_inputs(body: Graph) -> tuple[Tensor, ...]:
    """The input that each output of a loop's body feeds."""
    if len(body.outputs) > len(body.inputs):
        raise ValueError(
            f"each output of a loop body is carried to an input, but {body.title} has "
            f"{len(body.outputs)} outputs and only {len(body.inputs)} inputs"
        )
    carried = body.inputs[: len(body.outputs)]
    for inner, output in zip(carried, body.outputs, strict=True):
        _check_carry(inner, output)
    return carried


def _wrapper_of(op: Op) -> Graph:
    callee = op.sites[0][0]
    wrapper = draft_graph(op.graph.ir, f"{callee.graph.id}_loop_wrapper")
    with ReplacedContext(Context(graphs=(wrapper,), placement=op.placement)):
        graph_input((), dtypes.int32, "Iterator___")
        flag = graph_input((), dtypes.bool, "LoopCond___")
        inputs = tuple(graph_input(name=t.name, **t.spec) for t in callee.inputs)
        call = create_site(CALL, {"inputs": inputs}, callee=callee._replace(carried=()))
    wrapper.add_outputs([flag, *call.outputs])
    return wrapper


class RepeatSiteInfo(CallSiteInfo):
    """Describes a repeat.

    Indices are those of a wrapper around the body, which has two more inputs in front (a counter and a flag)
    and one more output (the flag). Tensors of the body and of the wrapper can both be looked up.
    """

    _wrapper: tuple[object, Graph] | None = None  # with the interface that it was made for

    @property
    def body(self) -> Graph:
        """The graph that is repeated."""
        return self._op.called_graphs[0]

    @property
    def called_graph(self) -> Graph:
        """The wrapper. It only describes the loop: editing it changes nothing."""
        callee = self._op.sites[0][0]
        if self._wrapper is None or self._wrapper[0] != (callee.inputs, callee.outputs):
            self._wrapper = (callee.inputs, callee.outputs), _wrapper_of(self._op)
        return self._wrapper[1]

    def graph_to_parent_output_index(self, idx: int) -> int:
        """The result's index for an output of the wrapper."""
        return idx - 1

    def parent_to_graph_output_index(self, idx: int) -> int:
        """The wrapper's output index for a result's."""
        return idx + 1

    def parent_input(self, idx: int) -> Tensor:
        """The argument for an input of the wrapper, so argument 0 has index 2."""
        return item_at(self.inputs, as_int(idx, "the index") - 2, "argument")

    def parent_to_graph(self, parent_tensor: Tensor) -> Tensor:
        """The wrapper's first input that has this argument."""
        inner = super().parent_to_graph(parent_tensor)
        return self.called_graph.inputs[2 + self._op.sites[0][0].inputs.index(inner)]

    def _find_parents(self) -> dict[Tensor, Tensor]:
        wrapper = self.called_graph
        wrapped = zip(wrapper.inputs[2:] + wrapper.outputs[1:], self.inputs + self.outputs, strict=True)
        return super()._find_parents() | dict(wrapped)

    def carry(self, graph_input: Tensor, graph_output: Tensor) -> Tensor:
        """Feed an output of the body to a bound input at each iteration. Returns the loop's new result."""
        op, callee = self._op, self._op.sites[0][0]
        if graph_input not in callee.inputs or graph_input in callee.carried:
            raise ValueError(f"{graph_input!r} must be a bound input of the body that is not yet carried")
        free = [i for i, t in enumerate(self.body.outputs) if t is graph_output and i not in callee.outputs]
        if not free:
            raise ValueError(
                f"{graph_output!r} must be an output of the body that is not yet carried. graph_output adds one"
            )
        _check_carry(graph_input, graph_output)
        callee = callee._replace(outputs=(*callee.outputs, free[0]), carried=(*callee.carried, graph_input))
        mutation.set_attributes(op, {"callee": callee})
        return mutation.add_result(op, graph_output.spec)


def repeat_with_info(
    graph: Graph,
    repeat_count: int,
    *inputs: Any,
    inputs_dict: Mapping[Tensor, Any] | None = None,
    check_inputs: bool = True,
) -> RepeatSiteInfo:
    """As `repeat`, returning the call site. With `check_inputs=False`, inputs may be bound later."""
    count = as_int(repeat_count, "repeat_count")
    if not 0 <= count <= MOST_TRIPS:
        raise ValueError(f"repeat_count must be from 0 to 2**63 - 1, not {count}")
    callee, arguments = bind(graph, inputs, inputs_dict, check_inputs)
    callee = callee._replace(carried=carried_inputs(graph))
    return RepeatSiteInfo(create_site(REPEAT, {"inputs": arguments}, callee=callee, count=count))


def repeat(
    graph: Graph, repeat_count: int, *inputs: Any, inputs_dict: Mapping[Tensor, Any] | None = None
) -> tuple[Tensor, ...]:
    """Run a graph `repeat_count` times, and return copies of its last outputs.

    Output i becomes input i of the next iteration. The other inputs start each iteration from their
    arguments, unless they are by reference, in which case writes to them last.
    """
    return repeat_with_info(graph, repeat_count, *inputs, inputs_dict=inputs_dict).outputs
