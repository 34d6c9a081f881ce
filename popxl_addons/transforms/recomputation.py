"""Backward passes that compute their activations again, so that these need not be kept."""

from __future__ import annotations

from collections.abc import Container, Iterable

import popxl
from popxl import Op, Tensor, editing, ops
from popxl.extending import reachable
from popxl.transforms import ExpectedConnection, ExpectedConnectionType, GradGraphInfo
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.transforms._building import input_like

__all__ = ["recompute_graph"]


def recompute_graph(grad_graph: GraphWithNamedArgs) -> GraphWithNamedArgs:
    """A graph that runs the forward graph and then its gradient graph, so it needs only the forward inputs.

    Its inputs are the provided gradients and the forward inputs that the gradient graph takes, in their old order;
    the other forward inputs by name; and then extra inputs such as accumulators, by name. Dropout repeats exactly,
    because its seed is an input. The second forward run prints, stores and updates nothing.
    """
    info = getattr(grad_graph, "grad_graph_info", None)
    if not isinstance(info, GradGraphInfo):
        raise TypeError(
            f"recompute_graph needs a gradient graph from the addons' autodiff, not {grad_graph!r}"
        )
    forward, backward = info.forward_graph, grad_graph.graph
    forward_inputs, by_ref = set(forward.inputs), set(backward.by_ref_inputs)
    silent = popxl.transforms.without_effects(forward)
    graph = forward.ir.create_empty_graph(f"{backward.name}_recompute")
    with graph, popxl.in_sequence():
        arguments: dict[Tensor, Tensor] = {}  # for the gradient graph's inputs
        values: dict[Tensor, Tensor] = {}  # for the forward graph's tensors
        connections = []
        for inner, connection in zip(backward.inputs, info.expected_inputs, strict=False):
            is_value = connection.connection_type is ExpectedConnectionType.Fwd
            if not is_value or connection.fwd_tensor in forward_inputs:
                arguments[inner] = input_like(inner)
                connections.append(connection)
                if is_value:
                    values[connection.fwd_tensor] = arguments[inner]
        for t in sorted(forward_inputs.difference(values), key=lambda t: t.name):
            values[t] = input_like(t)
            connections.append(ExpectedConnection.value_of(t))
        for inner in sorted(backward.inputs[len(info.expected_inputs) :], key=lambda t: t.name):
            arguments[inner] = input_like(inner, inner in by_ref)

        given = dict(values)
        for t in forward.modified_inputs:
            with editing.beside(t):
                given[t] = ops.identity(values[t])
        with editing.tagging(editing.RECOMPUTED_TAG):
            results = ops.call(silent, *(given[t] for t in forward.inputs))
        values = dict(zip(forward.outputs, results, strict=True)) | values
        for inner, t in zip(backward.inputs, info.inputs, strict=False):
            if inner not in arguments:
                arguments[inner] = values[t]
        graph.add_outputs(ops.call(backward, inputs_dict=arguments))
    new_info = GradGraphInfo.create(graph, forward, connections, info.expected_outputs[: len(graph.outputs)])
    return GraphWithNamedArgs(graph, grad_graph.args.remap(arguments), new_info)


def recompute_operands(readers: Iterable[Op], chosen: Container[Op], kept: Container[Tensor] = ()) -> None:
    """Run the chosen ops again, each just before the first of the readers on its IPU that needs its result.

    No op runs again for the sake of a `kept` tensor.
    """
    again: dict[Tensor, Tensor] = {}

    def missing(op: Op) -> list[Op]:
        sources = (t.producer for t in op.inputs if t.producer and t not in again and t not in kept)
        return [source for source in sources if source in chosen and source.ipu == op.ipu]

    for reader in readers:
        with editing.inserting(before=reader), editing.tagging(editing.RECOMPUTED_TAG):
            editing.clone_ops(reachable(missing(reader), missing), again)
        for t in reader.inputs:
            if t in again and again[t].ipu == reader.ipu:
                editing.replace_uses(t, again[t], reader)
