"""Gradient graphs with named arguments, and gradients that add up in place."""

from __future__ import annotations

import re
from collections.abc import Iterable

import popxl
from popxl import Op, Tensor, editing, ops
from popxl_addons._shared import accumulator_dtype_for, place_of
from popxl_addons.dot_tree import DotTree
from popxl_addons.graph import GradInfos, GraphWithNamedArgs, known_gradients, wrapped
from popxl_addons.initial_values import deferred_init
from popxl_addons.initializers import filled
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.variable_factory import NamedVariableFactories, VariableFactory

__all__ = ["autodiff", "autodiff_with_accumulation"]

_COUNTER = "mean_accum_counter"


def autodiff(
    graph: popxl.Graph | GraphWithNamedArgs,
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: GradInfos | None = None,
    *,
    allow_unused: bool = False,
) -> GraphWithNamedArgs:
    """`popxl.transforms.autodiff` for plain or wrapped graphs. The result's `grad_graph_info` describes it.

    It uses the hand-written gradients of the modules below the graph, but not that of the graph's own module.
    """
    forward = wrapped(graph)
    infos = known_gradients(forward, called_graphs_grad_info)
    info = popxl.transforms.autodiff(
        forward.graph, grads_provided, grads_required, infos, allow_unused=allow_unused
    )
    return GraphWithNamedArgs(info.graph, grad_graph_info=info)


def autodiff_with_accumulation(
    graph: popxl.Graph | GraphWithNamedArgs,
    tensors_to_accumulate_grads: Iterable[Tensor],
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: GradInfos | None = None,
    replica_groupings: DotTree[popxl.ReplicaGrouping] | None = None,
    *,
    reduction: str = "mean",
    accumulator_dtype: popxl.dtype | None = None,
    allow_unused: bool = False,
) -> tuple[NamedVariableFactories, GraphWithNamedArgs]:
    """A gradient graph that folds some gradients into accumulators, and the factories of those.

    Each accumulator is a by-reference named input, `accum.<key>`. They hold the mean over the calls since the
    named input `mean_accum_counter` was last zero.

    Args:
        graph: The forward graph.
        tensors_to_accumulate_grads: Its tensors whose gradients accumulate. A key is the tensor's in `graph.args`,
            or else is made from its name.
        grads_provided: As for `autodiff`.
        grads_required: The tensors whose gradients are outputs, by default none.
        called_graphs_grad_info: As for `autodiff`.
        replica_groupings: The accumulators' groupings by key. The default is all replicas.
        reduction: With "sum" there is no counter, and the accumulators themselves are zeroed to start again.
        accumulator_dtype: What the gradients are added up in. None means each tensor's dtype, and float64 stays.
        allow_unused: Leave out the tensors that no gradient reaches, such as frozen weights, with no error.
    """
    if reduction not in ("mean", "sum"):
        raise ValueError(f'reduction must be "mean" or "sum", not {reduction!r}')
    forward = wrapped(graph)
    keys = _keys(forward, listed(tensors_to_accumulate_grads))
    dtypes = {t: accumulator_dtype_for(t, accumulator_dtype) for t in keys}
    required = listed(grads_required)
    gradient = autodiff(
        forward, grads_provided, [*required, *keys], called_graphs_grad_info, allow_unused=allow_unused
    )
    reached = set(gradient.grad_graph_info.outputs)
    keys = {t: key for t, key in keys.items() if t in reached}
    groupings = replica_groupings.to_dict() if replica_groupings else {}
    with gradient.graph:
        factories = {_COUNTER: _zeros(_COUNTER, (), popxl.float32, None)} if reduction == "mean" else {}
        for t, key in keys.items():
            factories[f"accum.{key}"] = _zeros(f"accum.{key}", t.shape, dtypes[t], groupings.get(key))
        inputs = {name: factory.create_input() for name, factory in factories.items()}
        _accumulate(gradient.graph, [inputs[f"accum.{key}"] for key in keys.values()], inputs.get(_COUNTER))
    gradient.args = NamedTensors.from_dict(inputs)
    return NamedVariableFactories.from_dict(factories), gradient


def listed(tensors: Tensor | Iterable[Tensor] | DotTree[Tensor] | None) -> list[Tensor]:
    """A list of tensors from none, one, several or a tree of them."""
    if isinstance(tensors, DotTree):
        return tensors.values_flat()
    return [] if tensors is None else [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _keys(forward: GraphWithNamedArgs, tensors: list[Tensor]) -> dict[Tensor, str]:
    named = {t: key for key, t in forward.args.to_dict().items()}
    keys = {}
    for t in tensors:
        if not isinstance(t, Tensor):
            raise TypeError(f"only the gradients of tensors can accumulate, not those of {t!r}")
        word = re.sub(r"\W", "_", t.name)
        keys[t] = named.get(t) or (word if word.isidentifier() or word.isdecimal() else f"_{word}")
    DotTree.pack(keys.values(), keys)  # refuses keys that clash, before any graph changes
    return keys


def _zeros(
    name: str, shape: tuple[int, ...], dtype: popxl.dtype, grouping: popxl.ReplicaGrouping | None
) -> VariableFactory:
    with deferred_init():  # zeros draw no random numbers, so nothing can tell when they are made
        return VariableFactory(filled(shape, dtype, 0), dtype, name, by_ref=True, replica_grouping=grouping)


def _accumulate(graph: popxl.Graph, accumulators: list[Tensor], counter: Tensor | None) -> None:
    """Turn the graph's last outputs into updates, each right after its gradient so that this is freed at once."""
    if not accumulators:
        return
    kept = len(graph.outputs) - len(accumulators)
    gradients = graph.outputs[kept:]
    counters = {} if counter is None else _counter_by_ipu(graph, counter, gradients)
    for accumulator, gradient in zip(accumulators, gradients, strict=True):
        producer = gradient.producer
        assert producer is not None
        with editing.inserting(after=producer), editing.on_behalf_of(producer), editing.beside(gradient):
            if counter is None:
                total = ops.var_updates.accumulate_(accumulator, gradient)
            else:
                total = ops.var_updates.accumulate_mean_(
                    accumulator, gradient, counters[place_of(gradient)[0]]
                )
        editing.set_role(total, "gradients")
    for index in reversed(range(kept, kept + len(gradients))):
        editing.remove_output(graph, index)
    if counter is not None:
        readers = counter.consumers
        with editing.on_behalf_of(readers[0]), editing.beside(gradients[0]):
            counted = ops.add_(counter, popxl.constant(1, popxl.float32))
        editing.set_role(counted, "gradients")
        assert counted.producer is not None
        editing.add_constraint(readers, counted.producer)


def _counter_by_ipu(graph: popxl.Graph, counter: Tensor, gradients: Iterable[Tensor]) -> dict[int, Tensor]:
    """The counter lives with the first gradient. Other IPUs get a copy before any work starts."""
    home, *others = dict.fromkeys(place_of(t)[0] for t in gradients)
    first: Op = graph.ops[0]
    with editing.inserting(before=first), editing.on_behalf_of(first), popxl.ipu(home):
        return {home: counter} | {ipu: ops.ipu_copy(counter, ipu, home) for ipu in others}
