"""The work for one micro-batch, before it is spread over IPUs and put in loops."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import popxl
from popxl import Op, Tensor, TensorSpec, editing, ops
from popxl.errors import CoreError
from popxl.extending import clone_graph_body
from popxl.importers import ImportedModel
from popxl.tensor import Variable
from popxl_addons._shared import abridged
from popxl_addons.dot_tree import Named, flattened
from popxl_addons.graph import GradInfos, GraphWithNamedArgs, wrapped
from popxl_addons.transforms._building import input_like

CHECKPOINT_TAG = "checkpoint"


@dataclass
class MicroBatch:
    """A forward graph with no copies between IPUs, and what its tensors stand for. A `Step` uses it up.

    Attributes:
        graph: Its ops say where they run with `op.ipu` and, if they have one, `op.stage`.
        seed: The graph's input for this micro-batch's random numbers.
        inputs: The graph's inputs that come from the host, by name.
        weights: Its other inputs.
        variables: The variable of each weight. One with a replica grouping gives each group its own weight.
        results: The tensors that can be the loss or an output.
        updates: The next value of each weight that the forward pass changes, such as a running mean.
        frozen: The weights that are not trained.
        gradient_graphs: Hand-written gradients of the graphs that it calls.
    """

    graph: popxl.Graph
    seed: Tensor
    inputs: dict[str, Tensor]
    weights: dict[str, Tensor]
    variables: dict[str, Variable]
    results: dict[str, Tensor]
    updates: dict[str, Tensor] = field(default_factory=dict)
    frozen: Collection[str] = ()
    gradient_graphs: GradInfos = field(default_factory=dict)

    @classmethod
    def from_model(cls, model: ImportedModel, variables: Mapping[str, Variable] | None = None) -> MicroBatch:
        """A copy of what `from_torch` or `from_onnx` returned, which trains these variables or else the model's."""
        if not isinstance(model, ImportedModel):
            raise TypeError(
                f"expected a model from from_torch or from_onnx, not {type(model).__name__}. "
                "For a graph, use MicroBatch.from_graph(graph, variables)"
            )
        inputs, weights, seed = model.inputs, model.weight_inputs, model.seed_input
        variables = model.variables() if variables is None else variables
        batch = cls._copy(wrapped(model.graph), seed, inputs, weights, variables, model.output_names)
        updates = zip(model.updated, batch.graph.outputs[len(model.output_names) :], strict=False)
        batch.updates = {name: t for name, t in updates if name in batch.weights}
        batch.frozen = weights.keys() - model.trainable()
        return batch

    @classmethod
    def from_graph(
        cls,
        graph: popxl.Graph | GraphWithNamedArgs,
        variables: Named,
        results: Sequence[str] = ("loss",),
        seed: str | None = None,
    ) -> MicroBatch:
        """A copy of a plain graph or of a module's. The weights that it overwrites are not trained.

        Args:
            graph: The inputs that have no variable come from the host.
            variables: By the name of an input, or by its key in a module's `graph.args`.
            results: A name for each of the graph's first outputs.
            seed: The name of the input that takes a random seed.
        """
        source, given = wrapped(graph), flattened(variables, "variables")
        keys = {t: key for key, t in source.args.to_dict().items()}
        named = {keys.get(t, t.name): t for t in source.graph.inputs}
        if unknown := [name for name in (*given, seed) if name is not None and name not in named]:
            raise ValueError(f"the graph has no input {unknown[0]!r}, only {abridged(named)}")
        if missing := [key for key in keys.values() if key not in given]:
            raise ValueError(f"`variables` lacks {abridged(missing)}")
        if isinstance(results, str) or len(results) > len(source.graph.outputs):
            raise ValueError(f"results must list at most {len(source.graph.outputs)} names, not {results!r}")
        written = set(source.graph.modified_inputs)
        for name, variable in given.items():
            if not isinstance(variable, Variable) or variable.spec != named[name].spec:
                raise TypeError(f"{name} needs a variable of {named[name].spec}, not {variable!r}")
            if named[name] in written and not source.graph.is_by_ref(named[name]):
                raise ValueError(f"the graph overwrites the weight {name}, so it must take it by reference")
        inputs = {name: t for name, t in named.items() if name not in given}
        weights = {name: named[name] for name in given}
        batch = cls._copy(source, None if seed is None else named[seed], inputs, weights, given, results)
        batch.frozen = {name for name, t in weights.items() if t in written}
        return batch

    @classmethod
    def _copy(
        cls,
        source: GraphWithNamedArgs,
        seed: Tensor | None,
        inputs: Mapping[str, Tensor],
        weights: Mapping[str, Tensor],
        variables: Mapping[str, Variable],
        results: Sequence[str],
    ) -> MicroBatch:
        gradients = dict(source.called_graphs_grad_info)
        with source.graph.ir.create_empty_graph("model") as graph:
            own_seed = popxl.graph_input((2,), popxl.uint32, "seed")
            own = {t: own_seed if t is seed else input_like(t) for t in source.graph.inputs}
            if source.graph.differentiable:
                graph.add_outputs(clone_graph_body(source.graph, own.values()))
            else:  # its hand-written gradient needs a call
                gradients[source.graph] = source.autodiff(force=True).grad_graph_info
                graph.add_outputs(ops.call(source.graph, *own.values()))
        while calls := list(filter(_must_be_inlined, graph.ops)):
            for call in calls:
                editing.inline_call(call)
        popxl.transforms.remove_ipu_copies(graph)
        inputs, weights = (
            {n: own[t] for n, t in each.items() if t is not seed} for each in (inputs, weights)
        )
        named = dict(zip(results, graph.outputs, strict=False))
        used = {name: variables[name] for name in weights}
        return cls(graph, own_seed, inputs, weights, used, named, gradient_graphs=gradients)

    def add_loss(self, function: Callable[..., Tensor], /, **targets: TensorSpec) -> None:
        """Add the result `"loss"`, as `function(results, **targets)` on the last IPU. Each target is a new input."""
        if taken := targets.keys() & self.inputs.keys() or self.results.keys() & {"loss"}:
            raise ValueError(f"the model has {abridged(taken)} already")
        last = max(reversed(self.graph.ops), key=lambda op: op.stage or 0, default=None)
        with self.graph, popxl.ipu(last.ipu if last else 0), editing.unchecked_placement():
            added = {name: popxl.graph_input(t.shape, t.dtype, name) for name, t in targets.items()}
            loss = function(dict(self.results), **added)
        if not isinstance(loss, Tensor):
            raise TypeError(f"the loss function must return a tensor, not {loss!r}")
        self.inputs, self.results = self.inputs | added, self.results | {"loss": loss}

    def tensor(self, name: str) -> Tensor:
        """A result, input or weight."""
        for named in (self.results, self.inputs, self.weights):
            if name in named:
                return named[name]
        raise CoreError(
            f"{name!r} is not a result, input or weight. The results are {abridged(self.results)}"
        )


def _must_be_inlined(op: Op) -> bool:
    """An op is in only one stage, and is recomputed whole or not at all."""
    if op.family is not editing.Family.CALL or not op.called_graphs[0].differentiable:
        return False  # a hand-written gradient needs its call
    below = editing.callees_first(op.called_graphs[0])
    return any(inner.ipu != op.ipu or inner.tag(CHECKPOINT_TAG) for graph in below for inner in graph.ops)
