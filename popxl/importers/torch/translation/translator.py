"""Walks a graph of ATen ops, and adds ours to the current graph."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.fx.node import map_aggregate, map_arg
from torch.utils import _pytree as pytree

from popxl import ops
from popxl.errors import CoreError, InternalError
from popxl.extending import plain_array
from popxl.importers.torch import marker_ops
from popxl.importers.torch.aten_ops import arguments_of, aten, is_aten, is_random
from popxl.importers.torch.converters.registry import (
    Call,
    Converter,
    Unsupported,
    as_tensor,
    broadcast,
    converter_for,
    dtype_of,
)
from popxl.importers.torch.translation import marker_converters
from popxl.importers.torch.translation.decompositions import Signature, definition_of, has_own_derivative
from popxl.importers.torch.translation.dependencies import Dependencies
from popxl.importers.torch.translation.gradients import with_op_gradient
from popxl.importers.torch.translation.seeds import Seeds
from popxl.tensor import Tensor, constant

# A value is a tensor of the graph, a torch tensor or a number that is known already, a list of values, or:
MISSING = object()  # what depends on an op that could not be converted
Values = dict[Any, Any]

_READS_NO_DATA = {
    f"aten::{name}"
    for fill in ("empty", "zeros", "ones", "full")
    for name in (f"{fill}_like", f"new_{fill}", "new_empty_strided", "zero")
}
# The number that `item()` gives is known only at run time, so it stays a tensor. A few converters allow for that.
_ITEMS = (aten.item.default, aten._local_scalar_dense.default)
_ACCEPTS_ITEM = {f"aten::{name}" for name in ("add", "sub", "rsub", "mul", "div", "select")}
_NOT_STATIC = "its result's shape, or a Python number, depends on a tensor's values"


@dataclass
class SharedState:
    """What all the translators of one model share. PyTorch's graphs are traced once for each signature."""

    dependencies: Dependencies
    seeds: Seeds = field(default_factory=Seeds)
    decompositions: dict[str, Any] = field(default_factory=dict)
    backwards: dict[tuple[str, tuple[int, ...]], Any] = field(default_factory=dict)


class Translator:
    """Converts nodes in the current graph, on the current IPU. It raises Unsupported for one that it cannot.

    Args:
        shared: The state of the import that it is part of.
        seed: The seed that random ops derive theirs from, if it may convert any.
    """

    _names_ops = True  # whether its errors say which op failed

    def __init__(self, shared: SharedState, seed: Tensor | None = None) -> None:
        self.shared, self._seed = shared, seed
        self._inlining: list[Any] = []  # the decompositions that are being converted
        self._wants_gradients = True  # False inside an op that takes its gradient as a whole
        self._seed_key: tuple[Any, int] = None, 0  # the model's current node, and how many seeds it has used
        self._constants: dict[Any, Tensor] = {}

    def nested(self, seed: Tensor | None = None) -> Translator:
        """A translator for another graph of the same import, such as a branch or a gradient."""
        return Translator(self.shared, seed)

    def replica_seed(self) -> Tensor:
        """The seed that random ops derive theirs from."""
        if self._seed is None:
            raise Unsupported("it draws random numbers")
        return self._seed

    def as_graph_tensor(self, value: Any) -> Any:
        """A constant for a torch tensor, and any other value as it is."""
        if not isinstance(value, torch.Tensor):
            return value
        if value not in self._constants:
            self._constants[value] = _constant(value)
        return self._constants[value]

    def evaluate(self, graph: Dependencies, wanted: Sequence[Any], values: Values) -> list[Any]:
        """The values of some nodes, or None for None. `values` holds those that are known, and gains the rest."""
        for node in graph.needed(wanted, values.__contains__):
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(node.graph.owning_module)
            else:
                if not self._inlining:
                    self._seed_key = node, 0
                try:
                    values[node] = self.convert(node, values)
                except Unsupported as reason:
                    if self._inlining and (reason.args or not self._names_ops):
                        raise
                    raise Unsupported(f"it uses {node.target}" + f": {reason}" * bool(reason.args)) from None
        return [None if node is None else values[node] for node in wanted]

    def new_seed(self) -> Tensor:
        """A seed that nothing else uses."""
        self._seed_key = self._seed_key[0], self._seed_key[1] + 1
        return self.shared.seeds.for_op(self._seed_key, self.replica_seed())

    def convert(self, node: Any, values: Values) -> Any:
        """The value of one node, given those of its operands."""
        op, expected = node.target, node.meta.get("val")
        if op is marker_ops.incoming_gradients:
            raise Unsupported("it uses a gradient that other backward code was given")
        if op in marker_converters.CONVERTERS:
            is_missing = any(values[t] is MISSING for t in self.shared.dependencies.operands(node))
            return MISSING if is_missing else marker_converters.CONVERTERS[op](self, node, values)
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        operands = pytree.tree_leaves((args, kwargs))
        if op is operator.getitem and args[0] is not MISSING:
            item = args[0][args[1]]
            return self.checked(node, item() if callable(item) else item, expected)
        if any(value is MISSING for value in operands):
            if is_aten(op) and not (
                converter_for(op) or definition_of(op) or op._schema.name in _READS_NO_DATA
            ):
                raise Unsupported
            return MISSING
        examples = map_arg((node.args, node.kwargs), lambda operand: operand.meta.get("val"))
        if is_aten(op) and op._schema.name in _READS_NO_DATA and isinstance(args[0], Tensor):
            return _constant_folded(
                op, (torch.empty(args[0].shape, dtype=examples[0][0].dtype), *args[1:]), kwargs
            )
        if not any(isinstance(value, Tensor) for value in operands) and not is_random(op):
            return _constant_folded(op, args, kwargs)
        if op in _ITEMS:
            return ops.detach(ops.reshape(args[0], ()))
        takes_item = _takes_item(operands, examples)
        if takes_item and not (is_aten(op) and op._schema.name in _ACCEPTS_ITEM):
            raise Unsupported(_NOT_STATIC)
        if not is_aten(op):
            raise Unsupported
        if not is_static(expected):
            raise Unsupported(_NOT_STATIC)
        if isinstance(expected, torch.Tensor) and not expected.numel():
            return torch.zeros(expected.shape, dtype=expected.dtype)
        if (converter := converter_for(op)) and (takes_item or not converter.values_only):
            with _falling_back():
                return self._by_converter(converter, node, args, kwargs, examples)
        return self._without_converter(node, args, kwargs, examples)

    def _by_converter(self, converter: Converter, node: Any, args: Any, kwargs: Any, examples: Any) -> Any:
        op, expected = node.target, node.meta["val"]
        first = expected[0] if isinstance(expected, list | tuple) else expected
        call = Call(op, list(arguments_of(op, *examples).values()), first, self.new_seed)
        arguments = map_aggregate(list(arguments_of(op, args, kwargs).values()), self.as_graph_tensor)
        try:
            return self.checked(node, converter.function(call, *arguments), expected)
        except InternalError:
            raise
        except (CoreError, TypeError, ValueError) as error:
            raise Unsupported(str(error).partition("\n")[0]) from error

    def checked(self, node: Any, value: Any, expected: Any) -> Any:
        """A converter's result, in the dtype that PyTorch gives. The items of a list are checked when used."""
        if value is None:
            raise Unsupported("one of its results is not supported")
        if not isinstance(value, Tensor):
            return value
        if value.shape != tuple(expected.shape):
            raise InternalError(f"{node.target} gave the shape {value.shape}, not {tuple(expected.shape)}")
        return as_tensor(value, dtype_of(expected.dtype))

    def _without_converter(self, node: Any, args: Any, kwargs: Any, examples: Any) -> Any:
        """Convert an op that has no converter, or one for its values only."""
        given, nesting = pytree.tree_flatten((args, kwargs))
        # A number that was worked out from constants is symbolic in the examples.
        pairs = zip(given, pytree.tree_leaves(examples), strict=True)
        typed = [example if isinstance(value, Tensor) else value for value, example in pairs]
        signature = Signature(node.target, *pytree.tree_unflatten(typed, nesting))

        tensors, result = [t for t in given if isinstance(t, Tensor | torch.Tensor)], None
        takes_gradient = self._wants_gradients and has_own_derivative(node.target)
        if (converter := converter_for(node.target)) and converter.values_only:
            with _falling_back():
                result = self._by_converter(converter, node, args, kwargs, examples)
        if result is None:
            before = self._wants_gradients
            self._wants_gradients = before and not takes_gradient
            try:
                result = self._decomposed(signature, tensors)
            finally:
                self._wants_gradients = before
        return with_op_gradient(self, node, signature, tensors, result) if takes_gradient else result

    def _decomposed(self, signature: Signature, tensors: Sequence[Any]) -> Any:
        if signature.key not in self.shared.decompositions:
            self.shared.decompositions[signature.key] = signature.decomposition()
        module = self.shared.decompositions[signature.key]
        if module in self._inlining:  # an op and its prim may each be defined by the other
            raise Unsupported
        return self.run(module, tensors)

    def run(self, module: Any, inputs: Sequence[Any], known: Values | None = None) -> Any:
        """Convert the traced decomposition or backward of one op. `known` has the values of some nodes."""
        graph, output = module.graph, module.graph.output_node()
        values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True)) | (known or {})
        self._inlining.append(module)
        try:
            self.evaluate(Dependencies(graph), output.all_input_nodes, values)
        finally:
            self._inlining.pop()
        return map_arg(output.args[0], values.__getitem__)


def _constant(value: Any) -> Tensor:
    """A constant that stores each repeated slice once, as masks and zero states have many."""
    dtype, data = dtype_of(value.dtype), plain_array(value)
    for axis in range(data.ndim if data.size else 0):
        first = data.take([0], axis)
        if np.broadcast_to(first, data.shape).tobytes() == data.tobytes():
            data = first
    return broadcast(constant(data, dtype), tuple(value.shape))


@contextlib.contextmanager
def _falling_back() -> Iterator[None]:
    """A converter that gives up with no reason leaves the op to PyTorch's decomposition."""
    try:
        yield
    except Unsupported as reason:
        if reason.args:
            raise


def _takes_item(operands: list[Any], examples: Any) -> bool:
    pairs = zip(operands, pytree.tree_leaves(examples), strict=False)
    return any(isinstance(t, Tensor) and not isinstance(example, torch.Tensor) for t, example in pairs)


def is_static(example: Any) -> bool:
    """Whether a node's results are tensors of known shapes."""
    return all(
        t is None or (isinstance(t, torch.Tensor) and all(isinstance(size, int) for size in t.shape))
        for t in pytree.tree_leaves(example)
    )


def _constant_folded(op: Any, args: Any, kwargs: Any) -> Any:
    """Compute now what depends on no input or weight, such as a mask or a range."""
    if "device" in kwargs:
        kwargs = {**kwargs, "device": torch.device("cpu")}
    with torch.no_grad():
        result = op(*args, **kwargs)
    return result.zero_() if "empty" in getattr(op, "__name__", "") else result
