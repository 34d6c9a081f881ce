"""Walks a graph of ATen ops, and adds ours to the current graph."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx.node import map_aggregate, map_arg
from torch.utils import _pytree as pytree

from popxl import ops
from popxl.errors import CoreError, InternalError
from popxl.extending import open_blocks
from popxl.importers.torch import markers, regions
from popxl.importers.torch.aliasing import is_aten
from popxl.importers.torch.converters.table import (
    VALUES_ONLY,
    Call,
    Declined,
    as_tensor,
    converter_for,
    dtype_of,
    look_up,
)
from popxl.importers.torch.decomposing import Signature, definition_of, has_own_derivative
from popxl.importers.torch.dependencies import Dependencies
from popxl.importers.torch.draws import Draws, is_random
from popxl.importers.torch.gradients import with_op_gradient
from popxl.importers.torch.placing import Placer
from popxl.tensor import Tensor

# A value is a tensor of the graph, a torch tensor or a number that is known already, a list of values, or:
MISSING = object()  # what depends on an op that could not be converted
Values = dict[Any, Any]

_READS_NO_DATA = {
    f"aten::{name}"
    for fill in ("empty", "zeros", "ones", "full")
    for name in (f"{fill}_like", f"new_{fill}", "new_empty_strided", "zero")
}
# The number that `item()` gives is known only at run time, so it stays a tensor. A few converters allow for that.
_ITEMS = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)
_ACCEPTS_ITEM = {f"aten::{name}" for name in ("add", "sub", "rsub", "mul", "div", "select")}
_NOT_STATIC = "its result's shape, or a Python number, depends on a tensor's values"


@dataclass
class Import:
    """What all the translators of one model share. PyTorch's graphs are traced once for each signature."""

    dependencies: Dependencies
    draws: Draws
    decompositions: dict[str, Any] = field(default_factory=dict)
    backwards: dict[tuple[str, tuple[int, ...]], Any] = field(default_factory=dict)


class Translator:
    """Converts nodes in the current graph, on the placer's IPU. It raises Declined for one that it cannot.

    Args:
        shared: The import that it is part of.
        placer: Brings the operands.
        replica_seed: Gives the seed that draws are derived from.
    """

    _names_ops = True  # in the reason for declining

    def __init__(self, shared: Import, placer: Placer, replica_seed: Callable[[], Tensor]) -> None:
        self.shared, self.placer, self.replica_seed = shared, placer, replica_seed
        self._opened: list[Any] = []  # the decompositions that are being converted
        self._wants_gradients = True  # False inside an op that takes its gradient as a whole
        self._draw: tuple[Any, int] = None, 0  # the model's node, and how many seeds it has had

    def inner(self, seed: Tensor | None = None) -> Translator:
        """A translator for the graph and the IPU that are current now, such as those of a branch or a gradient."""

        def replica_seed() -> Tensor:
            if seed is None:
                raise Declined("it draws random numbers")
            return seed

        return Translator(self.shared, Placer({}, open_blocks().ipu), replica_seed)

    def evaluate(self, graph: Dependencies, wanted: Sequence[Any], values: Values) -> list[Any]:
        """The values of some nodes, or None for None. `values` holds those at hand, and gains the rest."""
        for node in graph.needed(wanted, values):
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(node.graph.owning_module)
            else:
                if not self._opened:
                    self._draw = node, 0
                try:
                    values[node] = self.convert(node, values)
                except Declined as declined:
                    if self._opened and (declined.args or not self._names_ops):
                        raise
                    raise Declined(f"it uses {node.target}" + f": {declined}" * bool(declined.args)) from None
        return [None if node is None else values[node] for node in wanted]

    def _new_seed(self) -> Tensor:
        self._draw = self._draw[0], self._draw[1] + 1
        return self.shared.draws.seed_for(self._draw, self.replica_seed())

    def convert(self, node: Any, values: Values) -> Any:
        """The value of one node, given those of its operands."""
        op, expected = node.target, node.meta.get("val")
        if op is markers.incoming_gradients:
            raise Declined("it uses a gradient that other backward code was given")
        if op in regions.CONVERTERS:
            is_missing = any(values[t] is MISSING for t in self.shared.dependencies.operands(node))
            return MISSING if is_missing else self.placed(regions.CONVERTERS[op](self, node, values))
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        operands = pytree.tree_leaves((args, kwargs))
        if op is operator.getitem and args[0] is not MISSING:
            item = args[0][args[1]]
            return self.checked(node, item() if callable(item) else item, expected)
        if any(value is MISSING for value in operands):
            if is_aten(op) and not (
                converter_for(op) or definition_of(op) or op._schema.name in _READS_NO_DATA
            ):
                raise Declined
            return MISSING
        examples = map_arg((node.args, node.kwargs), lambda operand: operand.meta.get("val"))
        if is_aten(op) and op._schema.name in _READS_NO_DATA and isinstance(args[0], Tensor):
            return _evaluated(op, (torch.empty(args[0].shape, dtype=examples[0][0].dtype), *args[1:]), kwargs)
        if not any(isinstance(value, Tensor) for value in operands) and not is_random(op):
            return _evaluated(op, args, kwargs)
        if op in _ITEMS:
            return self.placed(ops.detach(ops.reshape(self.placer.fetch(args[0]), ())))
        takes_item = _takes_item(operands, examples)
        if takes_item and not (is_aten(op) and op._schema.name in _ACCEPTS_ITEM):
            raise Declined(_NOT_STATIC)
        if not is_aten(op):
            raise Declined
        if not is_static(expected):
            raise Declined(_NOT_STATIC)
        if isinstance(expected, torch.Tensor) and not expected.numel():
            return torch.zeros(expected.shape, dtype=expected.dtype)
        if converter_for(op) and (takes_item or not look_up(VALUES_ONLY, op)):
            with _unless_explained():
                return self._by_converter(node, args, kwargs, examples)
        return self._without_converter(node, args, kwargs, examples)

    def _by_converter(self, node: Any, args: Any, kwargs: Any, examples: Any) -> Any:
        op, expected = node.target, node.meta["val"]
        converter = converter_for(op)
        assert converter is not None
        first = expected[0] if isinstance(expected, list | tuple) else expected
        call = Call(op, _in_schema_order(op, *examples), first, self._new_seed)
        arguments = map_aggregate(_in_schema_order(op, args, kwargs), self.placer.fetch)
        try:
            return self.checked(node, converter(call, *arguments), expected)
        except InternalError:
            raise
        except (CoreError, TypeError, ValueError) as error:
            raise Declined(str(error).partition("\n")[0]) from error

    def checked(self, node: Any, value: Any, expected: Any) -> Any:
        """A converter's result, in the dtype that PyTorch gives. The items of a list are checked when used."""
        if value is None:
            raise Declined("one of its results is not supported")
        if isinstance(value, Tensor):
            if value.shape != tuple(expected.shape):
                raise InternalError(
                    f"{node.target} gave the shape {value.shape}, not {tuple(expected.shape)}"
                )
            if value.dtype is not dtype_of(expected.dtype):
                value = as_tensor(self.placer.fetch(value), dtype_of(expected.dtype))
        return self.placed(value)

    def placed(self, value: Any) -> Any:
        """Note that the tensors in a value were made on the current IPU, unless they have a home."""
        for t in pytree.tree_leaves(value):
            if isinstance(t, Tensor):
                self.placer.home(t)
        return value

    def _without_converter(self, node: Any, args: Any, kwargs: Any, examples: Any) -> Any:
        """Convert an op that has no converter, or one for its values only."""
        given, nesting = pytree.tree_flatten((args, kwargs))
        # A number that was worked out from constants is symbolic in the examples.
        pairs = zip(given, pytree.tree_leaves(examples), strict=True)
        typed = [example if isinstance(value, Tensor) else value for value, example in pairs]
        signature = Signature(node.target, *pytree.tree_unflatten(typed, nesting))

        tensors, result = list(filter(_is_tensor, given)), None
        takes_gradient = self._wants_gradients and has_own_derivative(node.target)
        if look_up(VALUES_ONLY, node.target):
            with _unless_explained():
                result = self._by_converter(node, args, kwargs, examples)
        if result is None:
            before, self._wants_gradients = (
                self._wants_gradients,
                self._wants_gradients and not takes_gradient,
            )
            try:
                result = self._decomposed(signature, tensors)
            finally:
                self._wants_gradients = before
        return with_op_gradient(self, node, signature, tensors, result) if takes_gradient else result

    def _decomposed(self, signature: Signature, tensors: Sequence[Any]) -> Any:
        if signature.key not in self.shared.decompositions:
            self.shared.decompositions[signature.key] = signature.decomposition()
        module = self.shared.decompositions[signature.key]
        if module in self._opened:  # an op and its prim may each be defined by the other
            raise Declined
        return self.run(module, tensors)

    def run(self, module: Any, inputs: Sequence[Any], known: Values | None = None) -> Any:
        """What a graph from PyTorch's tracing of one op returns. The values of some nodes may be known."""
        graph, output = module.graph, module.graph.output_node()
        values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True)) | (known or {})
        self._opened.append(module)
        try:
            self.evaluate(Dependencies(graph), output.all_input_nodes, values)
        finally:
            self._opened.pop()
        return map_arg(output.args[0], values.__getitem__)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor | torch.Tensor)


@contextlib.contextmanager
def _unless_explained() -> Iterator[None]:
    """A converter that declines with no reason leaves the op to PyTorch's decomposition."""
    try:
        yield
    except Declined as declined:
        if declined.args:
            raise


def _in_schema_order(op: Any, args: Any, kwargs: Any) -> list[Any]:
    return [*args, *(kwargs.get(a.name, a.default_value) for a in op._schema.arguments[len(args) :])]


def _takes_item(operands: list[Any], examples: Any) -> bool:
    pairs = zip(operands, pytree.tree_leaves(examples), strict=False)
    return any(isinstance(t, Tensor) and not isinstance(example, torch.Tensor) for t, example in pairs)


def is_static(example: Any) -> bool:
    """Whether a node's results are tensors of known shapes."""
    return all(
        t is None or (isinstance(t, torch.Tensor) and all(isinstance(size, int) for size in t.shape))
        for t in pytree.tree_leaves(example)
    )


def _evaluated(op: Any, args: Any, kwargs: Any) -> Any:
    """Work out now what depends on no input or weight, such as a mask or a range."""
    if "device" in kwargs:
        kwargs = {**kwargs, "device": torch.device("cpu")}
    with torch.no_grad():
        result = op(*args, **kwargs)
    return result.zero_() if "empty" in getattr(op, "__name__", "") else result
