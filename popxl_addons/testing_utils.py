"""Helpers for testing modules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import popxl
from popxl.utils import Array
from popxl_addons.graph_cache import tensor_arguments
from popxl_addons.module import Module
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.ops.streams import host_store
from popxl_addons.weights import load_weights

__all__ = ["TensorInput", "ops_of_type", "run_module"]


@dataclass(eq=False)
class TensorInput:
    """Marks an argument of `run_module` as the data of a tensor."""

    data: Any
    dtype: popxl.dtype | None = None
    name: str | None = None


def ops_of_type(ops: Iterable[Any], op_type: Any) -> int:
    """How many of `ops`, such as a graph's, are of a kind: a name like `"matmul"`, an op function or a class."""
    if isinstance(op_type, type):
        return sum(isinstance(op, op_type) for op in ops)
    kind = op_type if isinstance(op_type, str) else op_type.__name__
    return sum(op.kind == kind for op in ops)


def run_module(
    module: Module,
    *args: Any,
    weights: Callable[[NamedTensors], Mapping[Any, Any]] | Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> list[Array]:
    """Build a module in a new Ir, run it once, and return its outputs.

    Args:
        module: The module. The other arguments go to its `build`, with a variable for each `TensorInput`.
        weights: Arrays by dotted name, or a function from the module's variables to a dict of their data.
    """
    ir = popxl.Ir()

    def as_tensors(value: Any) -> Any:
        if isinstance(value, TensorInput):
            return popxl.variable(value.data, value.dtype, value.name)
        return type(value)(map(as_tensors, value)) if type(value) in (list, tuple) else value

    with ir.main_graph, popxl.in_sequence():
        args, kwargs = as_tensors(args), {key: as_tensors(value) for key, value in kwargs.items()}
        factories, graph = module.create_graph(*args, **kwargs)
        variables = factories.init()
        outputs = graph.bind(variables).call(*tensor_arguments(module, args, kwargs))
        streams = [host_store(output) for output in outputs]
    session = popxl.Session(ir)
    if callable(weights):
        session.write_variables_data(weights(variables))
    elif weights is not None:
        load_weights(session, variables, weights)
    with session:
        results = session.run()
    return [results[stream] for stream in streams]
