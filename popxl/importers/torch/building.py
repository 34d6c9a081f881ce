"""Lays out the inputs and outputs of an imported module's graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from popxl import dtypes, editing, ops
from popxl.context import ipu
from popxl.errors import DTypeError, UnsupportedOpError
from popxl.extending import open_blocks
from popxl.importers.model import target_ir
from popxl.importers.torch.converters.table import Declined, dtype_of
from popxl.importers.torch.exporting import WEIGHTS, Exported, Results, export, tensors_of
from popxl.importers.torch.model import SEED, TorchModel
from popxl.importers.torch.model_translator import ModelTranslator
from popxl.importers.torch.origins import own_path
from popxl.importers.torch.placing import Placer, assignments
from popxl.ir import Ir
from popxl.random_seed import create_seeds
from popxl.tensor import Tensor, graph_input

_UPDATES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


def build(
    module: Any, inputs: Any, kwargs: Mapping[str, Any] | None, ipus: Mapping[Any, int] | None, ir: Ir | None
) -> TorchModel:
    """`from_torch`, once PyTorch is known to be installed."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"from_torch needs a torch.nn.Module, not {type(module).__name__}")
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError(
            "torch.export cannot trace TorchScript. Pass the module that it was made from, or export it to ONNX "
            "for from_onnx"
        )
    for name, t in tensors_of(module).items():
        if torch.nn.parameter.is_lazy(t) or t.is_meta:
            raise ValueError(f"{name} has no data yet. Load the weights, or run a lazy module once, first")
        _dtype(name, t)
    assigned = assignments(module, ipus)
    with torch.inference_mode(False):
        exported = export(module, inputs, kwargs)
    builder, ir = _Builder(module, exported, Placer(assigned, open_blocks().ipu)), target_ir(ir)

    def forward() -> list[Tensor]:
        return builder.trace()

    forward.__qualname__ = type(module).__name__
    graph = ir.create_graph(forward)
    weights = {name: t.numpy(force=True).copy() for name, t in builder.weights.items()}
    if SEED in builder.updated:
        # Two imports into one Ir differ even if torch.manual_seed comes before each.
        weights[SEED] = create_seeds(int(torch.randint(2**62, ())), offset=len(ir.graphs))
    return TorchModel(graph, weights, module, exported, builder.updated, builder.updated_inputs)


def _dtype(name: str, t: Any) -> dtypes.dtype:
    try:
        return dtype_of(t.dtype)
    except Declined as declined:
        raise DTypeError(f"{name} cannot be imported, as {declined}") from None


class _Builder:
    """The graph takes the inputs, the weights and a seed. It returns the outputs and what it updates."""

    def __init__(self, module: Any, exported: Exported, placer: Placer) -> None:
        self._module, self._exported, self._placer = module, exported, placer
        self._signature = exported.program.graph_signature
        self._all = tensors_of(module, with_ties=True)
        self._first_names = {id(t): name for name, t in tensors_of(module).items()}
        self.weights = tensors_of(module)
        self.updated: list[str] = []
        self.updated_inputs: list[str] = []

    def _name(self, target: str) -> str:
        """The first of a weight's names."""
        return self._first_names[id(self._all[own_path(target)])]

    def trace(self) -> list[Tensor]:
        """Fill the current graph, and return its outputs."""
        program, placer = self._exported.program, self._placer
        nodes = program.graph.find_nodes(op="placeholder")
        specs = self._signature.input_specs
        given = [node for node, spec in zip(nodes, specs, strict=True) if spec.kind is InputKind.USER_INPUT]
        names, paths = [node.name for node in given], self._exported.inputs.paths
        inputs = _declared({path: node.meta["val"] for path, node in zip(paths, given, strict=True)})
        weights = _declared(self.weights)
        placer.enter([""])
        for t in inputs.values():
            placer.home(t)

        results, written, overwritten = self._sorted_outputs(dict(zip(names, inputs, strict=True)))
        translator = ModelTranslator(program.graph, results.gradients, placer)
        values = dict(zip(nodes, self._arguments(inputs, weights), strict=True))
        outputs, updates = pytree.tree_leaves(results.outputs), written | results.assigned
        outputs = [node for node in outputs if isinstance(node, torch.fx.Node)]
        wanted = [*outputs, *updates.values(), *overwritten.values()]
        translator.evaluate(translator.shared.dependencies, wanted, values)
        translator.check(type(self._module).__name__)

        returned = [self._result(values[node]) for node in outputs]
        returned += [self._update(weights[name], values[node]) for name, node in updates.items()]
        self.updated, self.updated_inputs = list(updates), list(overwritten)
        new_inputs = [self._update(inputs[name], values[node]) for name, node in overwritten.items()]
        draws = translator.shared.draws
        if draws.seed is not None:
            self.updated.append(SEED)
            returned.append(draws.next_seed())
            weights[SEED] = draws.seed
        for t in [*(weights[name] for name in self.updated), *(inputs[name] for name in overwritten)]:
            _read_through_copy(t, placer.home(t))
        return returned + new_inputs

    def _sorted_outputs(self, paths: Mapping[str, str]) -> tuple[Results, dict[str, Any], dict[str, Any]]:
        """The nodes that the program returns: its results, and the new values of what it writes, by name."""
        returned, weights, inputs = [], {}, {}
        nodes = self._exported.program.graph.output_node().args[0]
        for spec, node in zip(self._signature.output_specs, nodes, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                returned.append(node)
            elif spec.kind is OutputKind.USER_INPUT_MUTATION:
                inputs[paths[spec.target]] = node
            elif spec.kind in _UPDATES:
                weights[self._updated_name(spec.target)] = node
        return self._exported.results.filled(returned), weights, inputs

    def _result(self, value: Any, home: int | None = None) -> Tensor:
        """A constant or an input has no IPU of its own, but a copy of it has."""
        if home is None:
            home = self._placer.home(value) if isinstance(value, Tensor) else self._placer.ipu
        if isinstance(value, torch.Tensor):
            _dtype("a result", value)
        with ipu(home):
            t: Tensor = self._placer.fetch(value, home)
            return t if t.producer is not None else ops.identity(t)

    def _update(self, target: Tensor, value: Any) -> Tensor:
        return self._result(value, self._placer.home(target))

    def _updated_name(self, target: str) -> str:
        if own_path(target) not in self._all:
            raise UnsupportedOpError(
                f"the module writes to {own_path(target)}. Make it a buffer: register_buffer"
            )
        return self._name(target)

    def _arguments(self, inputs: dict[str, Tensor], weights: dict[str, Tensor]) -> list[Any]:
        remaining, arguments = iter(inputs.values()), []
        for spec in self._signature.input_specs:
            if spec.kind is InputKind.USER_INPUT:
                arguments.append(next(remaining))
            elif spec.kind in WEIGHTS:
                arguments.append(weights[self._name(spec.target)])
            elif spec.kind is InputKind.CONSTANT_TENSOR:
                arguments.append(self._exported.program.constants[spec.target].detach().cpu())
            else:
                raise UnsupportedOpError(
                    f"the module needs a {spec.kind.name.lower()}, which is not a tensor"
                )
        return arguments


def _declared(tensors: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: graph_input(tuple(t.shape), _dtype(name, t), name) for name, t in tensors.items()}


def _read_through_copy(t: Tensor, index: int) -> None:
    """A gradient graph may need a buffer's old value after the caller has updated the buffer."""
    readers = editing.in_order(t.consumers)
    if readers:
        with editing.inserting(before=readers[0]), ipu(index):
            copy = ops.identity(t)
        editing.replace_uses(t, copy)
