"""Lowers the kernel of a map, and makes the map a compute set or a loop over rows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from popxl import dtypes, ops
from popxl._ir import (
    Context,
    Graph,
    ReplacedContext,
    Tensor,
    TensorSpec,
    draft_graph,
    get_current_context,
)
from popxl._ir.op import create_op
from popxl._ir.tensor.creation import graph_input
from popxl.compiler.control_flow import Lowered, finish_function
from popxl.compiler.emitter import temporary
from popxl.compiler.inline import instantiate
from popxl.compiler.kernel_counts import holds, opened, with_counts
from popxl.compiler.lower import Lowering
from popxl.compiler.program import (
    READ,
    WRITE,
    Function,
    Instruction,
    copy_instruction,
    functions_under,
)
from popxl.compiler.runtime_checks import with_value_checks
from popxl.compiler.target import OpQuery
from popxl.ops.assign import copy_var_update_
from popxl.ops.tiles import COMPUTE_SET, Kernel, is_decided_by_data, over_rows, stacked_specs
from popxl.ops.transfers import call_host


def instructions_under(function: Function) -> list[Instruction]:
    """The instructions of a function and of all that it runs."""
    return [instruction for below in functions_under(function) for instruction in below.body]


def with_kernels(instructions: Iterable[Instruction]) -> Iterator[Instruction]:
    """The instructions, with those of each compute set's kernel after it."""
    for instruction in instructions:
        yield instruction
        if instruction.kind is COMPUTE_SET:
            yield from instructions_under(instruction.attributes["function"])


def put_as_copy(put: Instruction) -> Instruction:
    """A put that moves nothing between tiles."""
    return copy_instruction(put.operands[1], put.operands[0], put.origin, put.placement)


def lower_kernel(lowering: Lowering, at: Instruction) -> Lowered:
    """The kernel of a map, as a function that writes only its results."""
    kernel = at.attributes["kernel"]
    function, inputs, results = lowering.lower(kernel.body)
    function = opened(function, lowering, lambda i: holds(i, is_decided_by_data))
    if checks := at.attributes.get("checks"):
        function = with_value_checks(function, checks)
    copies = {old: temporary(old.dtype, old.shape, old.tensor) for old in inputs}
    body = [copy_instruction(copy, old.whole(), at.origin, at.placement) for old, copy in copies.items()]
    body += instantiate(function, copies | {r: r.whole() for r in results}, at, lambda inner: inner.origin)
    lowered = finish_function(function.name, body, inputs, results, lowering.options)
    return with_counts(lowered, kernel, at) if at.attributes.get("counts") else lowered


def with_single_rows(instruction: Instruction) -> Instruction:
    """A map whose replicated operands are cut down to the row that they repeat, so that nothing copies them."""
    return instruction.with_operands(
        view.slice(0, range(1)) if mode == READ and not view.strides[0] else view
        for view, mode in zip(instruction.operands, instruction.modes, strict=True)
    )


def stand_in(lowered: Lowered, lowering: Lowering, kernel: Kernel) -> Graph:
    """A graph for ops to call, of which `lowering` takes this to be the function."""
    graph = draft_graph(kernel.body.ir, kernel.body.id)
    with ReplacedContext(Context((graph,))):
        for t in kernel.body.inputs:
            graph_input(name=t.name, **t.spec)
        graph.add_outputs([ops.init(buffer.shape, buffer.dtype) for buffer in lowered.results])
    lowering.lowered[graph] = lowered
    return graph


def compute_set_query(function: Function, at: Instruction) -> OpQuery:
    """What a back end is asked about a map whose kernel has been legalised into `function`."""
    tiles, stops = at.attributes["tiles"], any(i.kind is call_host.kind for i in instructions_under(function))
    specs: dict[str, list[TensorSpec]] = {READ: [], WRITE: []}
    for parameter, mode in function.parameters.items():
        specs[mode].append(TensorSpec((len(tiles), *parameter.shape), parameter.dtype))
    results = (*specs[WRITE], *[TensorSpec((len(tiles),), dtypes.bool)] * stops)
    attributes: dict[str, Any] = {"function": function, "tiles": tiles, "stops": stops}
    attributes["kernel"] = at.attributes["kernel"]
    return OpQuery(COMPUTE_SET, attributes, {"operands": tuple(specs[READ])}, results)


def as_compute_set(
    query: OpQuery, lowered: Lowered, graph: Graph, operands: Sequence[Tensor]
) -> list[Tensor]:
    """Add the compute set that a query describes. If a check stops a row, a loop that calls `graph` starts again."""
    context, rows = get_current_context(), len(query.attributes["tiles"])
    used = [
        t if len(t) == rows else ops.broadcast_to(t, (rows, *t.shape[1:]))
        for t, buffer in zip(operands, lowered.inputs, strict=True)
        if buffer in lowered.function.parameters
    ]
    names = ["operands"] * len(used)
    results = list(
        create_op(context, COMPUTE_SET, (names, used), dict(query.attributes), query.results).outputs
    )
    if query.attributes["stops"]:
        stopped, again = ops.max(results.pop()), draft_graph(graph.ir, f"{graph.id}_again")
        with ReplacedContext(context._replace(graphs=(again,))):
            values = over_rows(graph, [graph_input(**t.spec) for t in operands], rows)
            for spec, value in zip(stacked_specs(graph, rows), values, strict=True):
                copy_var_update_(graph_input(by_ref=True, **spec), value)
        ops.conditional(stopped, again, draft_graph(graph.ir, f"{graph.id}_done"), [*operands, *results])
    return results
