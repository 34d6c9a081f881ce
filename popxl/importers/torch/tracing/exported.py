"""Reads from an exported program which node is which input, weight and result of the module."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from popxl.errors import UnsupportedOpError
from popxl.importers.torch.pytrees import Nesting

WEIGHT_KINDS = (InputKind.PARAMETER, InputKind.BUFFER)


class Results(NamedTuple):
    """What a traced call gives. The program returns the tensors of these, in order.

    Attributes:
        outputs: What the module returned.
        assigned: The new value of each weight that it assigned to.
        gradients: By the key of each custom backward, the gradient of each source, or why there are none.
    """

    outputs: Any
    assigned: dict[str, Any]
    gradients: dict[int, Any]


def weights_of(module: Any, with_ties: bool = False) -> dict[str, Any]:
    """A module's parameters and then its buffers. One with several names comes under the first, or under all."""
    once = not with_ties
    return dict(
        [*module.named_parameters(remove_duplicate=once), *module.named_buffers(remove_duplicate=once)]
    )


def own_path(path: str) -> str:
    """The path of a submodule or weight within the user's module, given that within the wrapper that is traced."""
    return path.partition(".")[2]


class Exported:
    """A traced module.

    Attributes:
        graph: Its ATen ops, none of which writes.
        inputs: How its arguments are nested.
        outputs: How its results are nested.
        input_nodes: The path among the arguments that each of these placeholders stands for.
        weight_nodes: The weight that each of these placeholders stands for, by its first name.
        constants: The value of each other placeholder.
        output_nodes: The tensors among its results.
        new_weights: By name, the node for the new value of each weight that a call changes.
        new_inputs: By path, the same for each input.
        gradients: As in `Results`, with nodes for tensors.
    """

    def __init__(self, program: Any, module: Any, inputs: Nesting, results: Results) -> None:
        self.graph, self.inputs, self.outputs = program.graph, inputs, Nesting(results.outputs)
        first_names = {t: name for name, t in weights_of(module).items()}
        self._first_names = {name: first_names[t] for name, t in weights_of(module, with_ties=True).items()}
        self.input_nodes: dict[Any, str] = {}
        self.weight_nodes: dict[Any, str] = {}
        self.constants: dict[Any, Any] = {}
        self.new_weights: dict[str, Any] = {}
        self.new_inputs: dict[str, Any] = {}
        self._read_inputs(program)
        self._read_outputs(program, Nesting(results))

    def set_outputs(self, nodes: dict[str, Any]) -> None:
        """Make the results these nodes, by name."""
        self.output_nodes = list(nodes.values())
        self.outputs = Nesting({name: node.meta["val"] for name, node in nodes.items()})

    def _read_inputs(self, program: Any) -> None:
        nodes, paths = self.graph.find_nodes(op="placeholder"), iter(self.inputs.paths)
        for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True):
            if spec.kind is InputKind.USER_INPUT:
                self.input_nodes[node] = next(paths)
            elif spec.kind in WEIGHT_KINDS:
                self.weight_nodes[node] = self._first_names[own_path(spec.target)]
            elif spec.kind is InputKind.CONSTANT_TENSOR:
                self.constants[node] = program.constants[spec.target].detach().cpu()
            else:
                raise UnsupportedOpError(
                    f"the module needs a {spec.kind.name.lower()}, which is not a tensor"
                )

    def _read_outputs(self, program: Any, nesting: Nesting) -> None:
        returned, paths = [], {node.name: path for node, path in self.input_nodes.items()}
        nodes = self.graph.output_node().args[0]
        for node, spec in zip(nodes, program.graph_signature.output_specs, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                returned.append(node)
            elif spec.kind is OutputKind.USER_INPUT_MUTATION:
                self.new_inputs[paths[spec.target]] = node
            elif spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
                if (name := own_path(spec.target)) not in self._first_names:
                    raise UnsupportedOpError(
                        f"the module writes to {name}. Make it a buffer: register_buffer"
                    )
                self.new_weights[self._first_names[name]] = node
        outputs, assigned, self.gradients = nesting.filled(returned)
        self.output_nodes = [leaf for leaf in pytree.tree_leaves(outputs) if isinstance(leaf, torch.fx.Node)]
        self.new_weights |= assigned
