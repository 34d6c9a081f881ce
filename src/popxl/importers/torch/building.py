"""Lays out the inputs and outputs of an imported module's graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from popxl import dtypes, editing, ops
from popxl.context import ipu
from popxl.errors import DTypeError, UnsupportedOpError
from popxl.extending import open_blocks
from popxl.importers.model import target_ir
from popxl.importers.torch.converters.table import Declined, dtype_of
from popxl.importers.torch.exporting import Exported, export, own_path
from popxl.importers.torch.model import SEED, TorchModel, tensors_of
from popxl.importers.torch.placing import Placer, assignments
from popxl.importers.torch.translating import Translator
from popxl.ir import Ir
from popxl.random_seed import create_seeds
from popxl.tensor import Tensor, graph_input

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER)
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
    exported = export(module, inputs, kwargs)
    builder = _Builder(module, exported, Placer(assigned, open_blocks().ipu))

    def forward() -> list[Tensor]:
        return builder.trace()

    forward.__qualname__ = type(module).__name__
    graph = target_ir(ir).create_graph(forward)
    weights = {name: t.numpy(force=True).copy() for name, t in builder.weights.items()}
    if SEED in builder.updated:
        weights[SEED] = create_seeds(torch.initial_seed())
    return TorchModel(graph, weights, module, exported, builder.updated)


def _dtype(name: str, t: Any) -> dtypes.dtype:
    try:
        return dtype_of(t.dtype)
    except Declined as declined:
        raise DTypeError(f"{name} cannot be imported, as {declined}") from None


class _Builder:
    """The graph takes the inputs, the weights and a seed. It returns the outputs and the updated weights."""

    def __init__(self, module: Any, exported: Exported, placer: Placer) -> None:
        self._module, self._exported, self._placer = module, exported, placer
        self._signature = exported.program.graph_signature
        self._all = tensors_of(module, with_ties=True)
        self._first_names = {id(t): name for name, t in tensors_of(module).items()}
        self.weights = tensors_of(module)
        self.updated: list[str] = []

    def _name(self, target: str) -> str:
        """The first of a weight's names."""
        return self._first_names[id(self._all[own_path(target)])]

    def trace(self) -> list[Tensor]:
        """Fill the current graph, and return its outputs."""
        program, placer = self._exported.program, self._placer
        nodes = program.graph.find_nodes(op="placeholder")
        specs = self._signature.input_specs
        examples = [
            n.meta["val"] for n, s in zip(nodes, specs, strict=True) if s.kind is InputKind.USER_INPUT
        ]
        inputs = _declared(dict(zip(self._exported.inputs.paths, examples, strict=True)))
        weights = _declared(self.weights)
        placer.enter([""])
        for t in inputs.values():
            placer.home(t)

        translator = Translator(placer)
        results = translator.run(program.graph_module, self._arguments(inputs, weights))
        translator.check(type(self._module).__name__)

        outputs, updates = [], {}
        for spec, value in zip(self._signature.output_specs, results, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                with ipu(placer.home(value) if isinstance(value, Tensor) else placer.ipu) as home:
                    outputs.append(_placed_result(placer.fetch(value, home)))
            elif spec.kind in _UPDATES:
                updates[self._updated_name(spec.target)] = value
        for name, value in updates.items():
            with ipu(placer.home(weights[name])) as home:
                updates[name] = _placed_result(placer.fetch(value, home))
        if translator.seed is not None:
            weights[SEED], updates[SEED] = translator.seed, translator.next_seed()
        self.updated = list(updates)
        for name in updates:
            _read_through_copy(weights[name], placer.home(weights[name]))
        return [*outputs, *updates.values()]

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
            elif spec.kind in _WEIGHTS:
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


def _placed_result(t: Tensor) -> Tensor:
    """A constant or an input has no IPU of its own, but a copy of it has."""
    return t if t.producer is not None else ops.identity(t)


def _read_through_copy(t: Tensor, index: int) -> None:
    """A gradient graph may need a buffer's old value after the caller has updated the buffer."""
    readers = editing.in_order(t.consumers)
    if readers:
        with editing.inserting(before=readers[0]), ipu(index):
            copy = ops.identity(t)
        editing.replace_uses(t, copy)
