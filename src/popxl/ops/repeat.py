"""Loops with a fixed count."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from popxl import dtypes
from popxl.arguments import as_int
from popxl.context import Context, ReplacedContext
from popxl.errors import CoreError
from popxl.graph import Graph
from popxl.op_kind import OpKind
from popxl.ops.binding import bind
from popxl.ops.call import CALL, CallSiteInfo, call, create_site, item_at
from popxl.source import names_user_line
from popxl.tensor import Tensor, graph_input

REPEAT = OpKind("repeat", sites=CALL.sites, variadic=CALL.variadic, differentiable=False)

_MAX_COUNT = 2**63 - 1


def _check_carry(inner: Tensor, output: Tensor) -> None:
    if inner.spec != output.spec:
        raise CoreError(
            f"the output {output.name} ({output.spec}) of {inner.graph._title} is carried to its input "
            f"{inner.name} ({inner.spec}), so they must have one spec"
        )


class RepeatSiteInfo(CallSiteInfo):
    """A live window on a repeat.

    Indices are those of a wrapper around the body, which has two more inputs in front (a counter and a flag)
    and one more output (the flag). Tensors of the body and of the wrapper can both be looked up.
    """

    @property
    def body(self) -> Graph:
        """The graph that is repeated."""
        return self._op.called_graphs[0]

    @functools.cached_property
    def called_graph(self) -> Graph:
        """The wrapper. It only describes the loop: editing it changes nothing."""
        wrapper = Graph._create(self.body.ir, f"{self.body.id}_loop_wrapper")
        with ReplacedContext(Context(graphs=(wrapper,), placement=self._op.placement)):
            graph_input((), dtypes.int32, "Iterator___")
            wrapper.add_output(graph_input((), dtypes.bool, "LoopCond___"))
            inputs = [graph_input(name=t.name, **t.spec) for t in self.body.inputs]
            results = call(self.body, *inputs)
            for index in self._op.sites[0][0].outputs:
                wrapper.add_output(results[index])
        return wrapper

    def graph_to_parent_output_index(self, idx: int) -> int:
        """The result's index for an output of the wrapper."""
        return idx - 1

    def parent_to_graph_output_index(self, idx: int) -> int:
        """The wrapper's output index for a result's."""
        return idx + 1

    @names_user_line
    def parent_input(self, idx: int) -> Tensor:
        """The argument for an input of the wrapper, so argument 0 has index 2."""
        return item_at(self.inputs, idx - 2, "argument")

    def graph_to_parent(self, graph_tensor: Tensor) -> Tensor:
        """The argument or result for an input or output of the body, or of the wrapper."""
        if getattr(graph_tensor, "graph", None) is not self.body:
            outer = self.called_graph.inputs[2:] + self.called_graph.outputs[1:]
            if graph_tensor in outer:
                return (self.inputs + self.outputs)[outer.index(graph_tensor)]
        return super().graph_to_parent(graph_tensor)

    @names_user_line
    def carry(self, graph_input: Tensor, graph_output: Tensor) -> Tensor:
        """Feed an output of the body to a bound input at each iteration. Returns the loop's new result."""
        op, callee = self._op, self._op.sites[0][0]
        if graph_input not in callee.inputs or graph_input in callee.carried:
            raise ValueError(f"{graph_input!r} must be a bound input of the body that is not yet carried")
        if graph_output not in self.body.outputs:
            raise ValueError(f"{graph_output!r} is not an output of the body")
        _check_carry(graph_input, graph_output)
        outputs = (*callee.outputs, self.body.outputs.index(graph_output))
        op._attributes["callee"] = callee._replace(outputs=outputs, carried=(*callee.carried, graph_input))
        op.outputs += (op._new_result(graph_output.spec, len(op.outputs)),)
        vars(self).pop("called_graph", None)
        return op.outputs[-1]


@names_user_line
def repeat_with_info(
    graph: Graph,
    repeat_count: int,
    *inputs: Any,
    inputs_dict: Mapping[Tensor, Any] | None = None,
    check_inputs: bool = True,
) -> RepeatSiteInfo:
    """As `repeat`, returning the site. With `check_inputs=False`, inputs may be bound later."""
    count = as_int(repeat_count, "repeat_count")
    if not 0 <= count <= _MAX_COUNT:
        raise ValueError(f"repeat_count must be from 0 to 2**63 - 1, not {count}")
    callee, arguments = bind(graph, inputs, inputs_dict, check_inputs)
    if len(graph.outputs) > len(graph.inputs):
        raise ValueError(
            f"each output of a loop body is carried to an input, but {graph._title} has "
            f"{len(graph.outputs)} outputs and only {len(graph.inputs)} inputs"
        )
    carried = graph.inputs[: len(graph.outputs)]
    for inner, output in zip(carried, graph.outputs, strict=True):
        _check_carry(inner, output)
    site = create_site(REPEAT, {"inputs": arguments}, callee=callee._replace(carried=carried), count=count)
    return RepeatSiteInfo(site)


def repeat(
    graph: Graph, repeat_count: int, *inputs: Any, inputs_dict: Mapping[Tensor, Any] | None = None
) -> tuple[Tensor, ...]:
    """Run a graph `repeat_count` times, and return copies of its last outputs.

    Output i becomes input i of the next iteration. The other inputs start each iteration from their
    arguments, unless they are by reference, in which case writes to them last.
    """
    return repeat_with_info(graph, repeat_count, *inputs, inputs_dict=inputs_dict).outputs
