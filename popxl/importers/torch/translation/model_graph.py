"""Builds an imported module's graph: its inputs, its outputs and the pipeline stage of each op."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from popxl import Op, dtypes, editing, ops
from popxl.context import ipu
from popxl.errors import DTypeError
from popxl.importers.model import target_ir
from popxl.importers.torch.converters.registry import Unsupported, dtype_of
from popxl.importers.torch.front_end import FrontEnd
from popxl.importers.torch.model import SEED, TorchModel
from popxl.importers.torch.tracing.export import export
from popxl.importers.torch.tracing.exported import Exported, weights_of
from popxl.importers.torch.translation.model_translator import ModelTranslator
from popxl.ir import Ir
from popxl.tensor import Tensor, graph_input


class ModuleTrace:
    """The trace of a module that has passed `check_module`. It can be converted many times, each with other places.

    Attributes:
        exported: Its ATen ops.
        callers: For the ops of the last conversion, the submodules that were being called, outermost first.
    """

    def __init__(
        self, module: Any, inputs: Any, kwargs: Mapping[str, Any] | None, front_end: FrontEnd
    ) -> None:
        self._module, self._originals = module, weights_of(module)
        self._traced = {name: front_end.traced_weight(name, t) for name, t in self._originals.items()}
        replaced = {self._originals[name]: t for name, t in self._traced.items()}
        with torch.inference_mode(False):
            self.exported = export(module, inputs, kwargs, front_end, replaced)
        front_end.edit_exported(self.exported)
        self.callers: dict[Op, list[str]] = {}

    def convert(self, front_end: FrontEnd, ir: Ir | None) -> TorchModel:
        """Add the model's graph to an Ir, which is chosen as in `from_torch`."""
        module, exported = self._module, self.exported
        ir, translator = target_ir(ir), ModelTranslator(exported, front_end)
        self.callers = translator.callers

        def forward() -> list[Tensor]:
            with editing.unchecked_placement():
                return _build_graph(type(module).__name__, self._traced, exported, translator)

        forward.__qualname__ = type(module).__name__
        graph = ir.create_graph(forward)
        weights = {name: front_end.weight_data(t) for name, t in self._originals.items()}
        updated = list(exported.new_weights)
        if translator.shared.seeds.input is not None:
            weights[SEED] = front_end.seed_data(ir)
            updated.append(SEED)
        model = TorchModel(graph, weights, module, exported, updated)
        front_end.finish(model)
        return model


def check_module(module: Any) -> None:
    """Raise unless the module and its weights are of kinds that can be imported."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"from_torch needs a torch.nn.Module, not {type(module).__name__}")
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError(
            "torch.export cannot trace TorchScript. Pass the module that it was made from, or export it to ONNX "
            "for from_onnx"
        )
    for name, t in weights_of(module).items():
        if torch.nn.parameter.is_lazy(t):
            raise ValueError(f"{name} has no data yet. Load the weights, or run a lazy module once, first")
        _checked_dtype(name, t)


def _checked_dtype(name: str, t: Any) -> dtypes.dtype:
    try:
        return dtype_of(t.dtype)
    except Unsupported as reason:
        raise DTypeError(f"{name} cannot be imported, as {reason}") from None


def _build_graph(
    title: str, traced_weights: Mapping[str, Any], exported: Exported, translator: ModelTranslator
) -> list[Tensor]:
    """The graph takes the inputs, the weights and a seed. It returns the outputs and what it updates."""
    inputs = _graph_inputs({path: node.meta["val"] for node, path in exported.input_nodes.items()})
    weights = _graph_inputs(traced_weights)
    values = {node: inputs[path] for node, path in exported.input_nodes.items()}
    values |= {node: weights[name] for node, name in exported.weight_nodes.items()} | exported.constants
    input_ipus = dict.fromkeys(inputs.values(), translator.place.ipu)
    wanted = [*exported.output_nodes, *exported.new_weights.values(), *exported.new_inputs.values()]
    translator.evaluate(translator.shared.dependencies, wanted, values)
    translator.raise_if_unsupported(title)

    def result(node: Any) -> Tensor:
        """A constant or an input has no IPU of its own, but a copy of it has."""
        if isinstance(values[node], torch.Tensor):
            _checked_dtype("a result", values[node])
        t: Tensor = translator.as_graph_tensor(values[node])
        return t if t.producer else _early_copy(t, input_ipus)

    with ipu(translator.place.ipu):
        outputs = [result(node) for node in exported.output_nodes]
        updates = {weights[name]: result(node) for name, node in exported.new_weights.items()}
        if (seeds := translator.shared.seeds).input is not None:
            updates[seeds.input] = seeds.next
        updates |= {inputs[path]: result(node) for path, node in exported.new_inputs.items()}
    for target, value in updates.items():
        if target.consumers:
            old = _early_copy(target, input_ipus)  # a gradient graph may need it after the caller's update
            editing.replace_uses(target, old)
            if value.ipu != old.ipu:
                with ipu(old.ipu):
                    updates[target] = ops.identity(value)
    return [*outputs, *updates.values()]


def _early_copy(t: Tensor, input_ipus: Mapping[Tensor, int]) -> Tensor:
    """A copy that starts no new stage: before all ops for an input, and otherwise before the first reader."""
    later = t.graph.ops if t in input_ipus else editing.in_order(t.consumers)
    if not later:
        return ops.identity(t)
    with editing.inserting(before=later[0]), ipu(input_ipus.get(t, later[0].ipu)):
        return ops.identity(t)


def _graph_inputs(examples: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: graph_input(tuple(t.shape), _checked_dtype(name, t), name) for name, t in examples.items()}
