"""What an importer returns: a graph and its named weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from popxl import dtypes, editing, ops
from popxl.context import gcg
from popxl.errors import UndefinedValue
from popxl.extending import checked_cast, open_blocks, recording
from popxl.graph import Graph
from popxl.ir import Ir
from popxl.ops.utils import cast_if_needed
from popxl.tensor import Constant, Tensor, TensorSpec, Variable, constant, variable
from popxl.transforms import insert_ipu_copies
from popxl.utils import Array

# On an op that passes a gradient to only some of its operands, their positions.
DIFFERENTIABLE_TAG = "differentiable operands"


class ImportedModel:
    """A graph whose inputs are a model's inputs and then its weights. It unpacks as `graph, weights`.

    Attributes:
        graph: An ordinary graph, to call, differentiate, shard or edit.
        weights: The weights' data by name, in the order of the graph's inputs.
        inputs: The graph's input for each of the model's inputs, by name.
        weight_inputs: The graph's input for each weight, by name.
        output_names: The names of the model's outputs, which are the graph's first.
        updated: The weights that a call changes, such as running statistics.
        updated_inputs: The inputs that a call overwrites.
        seed_input: The graph's input for its random seed, if it draws numbers.

    A graph that writes cannot be differentiated, so after the model's outputs the graph returns a new value for
    each of `updated` and `updated_inputs`. Calling the model stores those.
    """

    seed_input: Tensor | None = None

    def __init__(
        self,
        graph: Graph,
        weights: Mapping[str, Array],
        input_names: Sequence[str],
        output_names: Sequence[str],
        updated: Sequence[str] = (),
        updated_inputs: Sequence[str] = (),
    ) -> None:
        self.graph = graph
        self.weights = dict(weights)
        self.inputs = dict(zip(input_names, graph.inputs[: len(input_names)], strict=True))
        self.weight_inputs = dict(zip(weights, graph.inputs[len(input_names) :], strict=True))
        self.output_names = tuple(output_names)
        self.updated, self.updated_inputs = tuple(updated), tuple(updated_inputs)
        self._trainable = [name for name in weights if name not in updated]
        self._variables: dict[str, Variable] | None = None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.graph, self.weights))

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name}: {t.spec}" for name, t in self.inputs.items())
        return f"ImportedModel[({inputs}) -> ({', '.join(self.output_names)}), {len(self.weights)} weights]"

    @property
    def ir(self) -> Ir:
        """The Ir that the graph is in."""
        return self.graph.ir

    @property
    def input_specs(self) -> dict[str, TensorSpec]:
        """The type of each of the model's inputs."""
        return {name: t.spec for name, t in self.inputs.items()}

    @property
    def outputs(self) -> dict[str, Tensor]:
        """The graph's output for each of the model's outputs, by name."""
        return dict(zip(self.output_names, self.graph.outputs, strict=False))

    def variables(self) -> dict[str, Variable]:
        """A variable of the main graph for each weight. The first call makes them, and later ones share them."""
        if self._variables is None:
            with self.ir.main_graph:
                self._variables = {
                    name: variable(self.weights[name], t.dtype, name)
                    for name, t in self.weight_inputs.items()
                }
        return dict(self._variables)

    def trainable(self, *outputs: Tensor) -> dict[str, Tensor]:
        """The graph's inputs, by name, for the weights that get a gradient from `outputs` (by default all).

        That leaves out running statistics, frozen parameters, and what is read only through a detach or an
        integer. Pass the values to autodiff as `grads_required`.
        """
        reached = self.reached_by_gradients(*outputs)
        return {name: t for name in self._trainable if (t := self.weight_inputs[name]) in reached}

    def reached_by_gradients(self, *outputs: Tensor) -> set[Tensor]:
        """The tensors of the graph that a gradient from `outputs` (by default all) can flow to."""
        if foreign := [t for t in outputs if not isinstance(t, Tensor) or t.graph is not self.graph]:
            raise ValueError(f"{foreign[0]!r} is not a tensor of the model's graph: take one from `outputs`")
        reached = {t for t in outputs or self.outputs.values() if t.dtype.is_floating_point}
        for op in reversed(self.graph.ops):
            if op.differentiable and not reached.isdisjoint(op.outputs):
                sources = (op.inputs[i] for i in op.tags.get(DIFFERENTIABLE_TAG, range(len(op.inputs))))
                reached.update(t for t in sources if t.dtype.is_floating_point)
        return reached

    def call_with_info(self, *inputs: Any, weights: Mapping[str, Tensor] | None = None) -> ops.CallSiteInfo:
        """As calling the model, but returns the call site, which autodiff's `inputs_dict` takes."""
        given, chosen = self._by_name(inputs), dict(weights or {})
        if unknown := [name for name in chosen if name not in self.weight_inputs]:
            raise ValueError(f"the model has no weights named {unknown}")
        if len(chosen) < len(self.weight_inputs):
            chosen = {**self.variables(), **chosen}
        targets = [*(chosen[name] for name in self.updated), *(given[name] for name in self.updated_inputs)]
        with editing.unchecked_placement(), recording(gcg()) as added:
            arguments = {t: _as_argument(given[name], t) for name, t in self.inputs.items()}
            for name, t in self.weight_inputs.items():
                arguments[t] = _conformed(chosen[name], t.dtype, chosen[name], t)
            call_site = ops.call_with_info(self.graph, inputs_dict=arguments)
            for target, value in zip(targets, call_site.outputs[len(self.output_names) :], strict=False):
                if isinstance(target, Tensor) and not isinstance(target, Constant):
                    with editing.beside(target, value):
                        ops.var_updates.copy_var_update_(target, _converted(value, target.dtype))
        insert_ipu_copies(added)
        return call_site

    def structured(self, outputs: Sequence[Tensor]) -> Any:
        """What calling the model returns, given the graph's outputs."""
        return tuple(outputs[: len(self.output_names)])

    def __call__(self, *inputs: Any, weights: Mapping[str, Tensor] | None = None, **kwargs: Any) -> Any:
        """Call the graph from the current one, and return a tuple of the model's outputs.

        Args:
            inputs: A tensor or array for each input in order, or one dict of them by name.
            weights: Tensors to use for some weights. The others are `variables()`, which only the main graph
                can read, so a call from another graph must give them all.
            kwargs: The keyword arguments of a PyTorch module, whose results are also arranged as the module's.
        """
        return self.structured(self.call_with_info(*inputs, weights=weights, **kwargs).outputs)

    def _by_name(self, inputs: Sequence[Any]) -> Mapping[str, Any]:
        names = list(self.inputs)
        if len(inputs) == 1 and isinstance(inputs[0], Mapping):
            if set(inputs[0]) != set(names):
                raise ValueError(f"the model's inputs are {names}, but it was given {list(inputs[0])}")
            return inputs[0]
        if len(inputs) != len(names):
            raise ValueError(f"the model has the {len(names)} inputs {names}, but was given {len(inputs)}")
        return dict(zip(names, inputs, strict=True))


def target_ir(given: Ir | None) -> Ir:
    """Where an imported graph goes: the given Ir, or else the current one, or else a new one."""
    graphs = open_blocks().graphs
    return given or (graphs[-1].ir if graphs else Ir())


def ipu_of(value: Any) -> int | None:
    """Where a value is, if it is a tensor with a place."""
    try:
        return value.ipu if isinstance(value, Tensor) else None
    except UndefinedValue:
        return None


def _converted(t: Tensor, dtype: dtypes.dtype) -> Tensor:
    return checked_cast(t, dtype, f"a value of {t.name}") if dtype.is_int else cast_if_needed(t, dtype)


def _conformed(value: Any, dtype: dtypes.dtype, *beside: Tensor) -> Any:
    """Streams and variables are usually 32 bits wide where a model has 64, and may be given for such inputs."""
    if not isinstance(value, Tensor) or value.dtype is dtype:
        return value
    pair = {value.dtype, dtype}
    is_alike = all(each.is_int for each in pair) or pair == {dtypes.float32, dtypes.float64}
    with editing.beside(*beside):
        return _converted(value, dtype) if is_alike else value


def _as_argument(value: Any, graph_input: Tensor) -> Any:
    if not isinstance(value, Tensor):
        return constant(value, graph_input.dtype)
    return _conformed(value, graph_input.dtype, graph_input, value)
