"""Walks a graph of ATen ops, and adds ours to the current graph."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx.node import map_aggregate, map_arg
from torch.utils import _pytree as pytree

from popxl import dtypes, editing, ops
from popxl.context import get_ir, ipu, name_scope
from popxl.errors import CoreError, InternalError, UnsupportedOpError
from popxl.extending import SourceLine, user_line
from popxl.importers.torch.converters.table import Call, Declined, as_tensor, converter_for, dtype_of
from popxl.importers.torch.decomposing import Decompositions, definition_of
from popxl.importers.torch.exporting import frames_of, is_torch_file, own_path
from popxl.importers.torch.placing import Placer
from popxl.tensor import Tensor, constant, graph_input

# A value is a tensor of the graph, a torch tensor or a number that is known already, a list of values, or:
_MISSING = object()  # what depends on an op that could not be converted

_READS_NO_DATA = {
    f"aten::{name}"
    for fill in ("empty", "zeros", "ones", "full")
    for name in (f"{fill}_like", f"new_{fill}", "new_empty_strided", "zero")
}
# The number that `item()` gives is known only at run time, so it stays a tensor. A few converters allow for that.
_ITEMS = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)
_ACCEPTS_ITEM = {f"aten::{name}" for name in ("add", "sub", "rsub", "mul", "div", "select")}
_NOT_STATIC = "its result's shape, or a Python number, depends on a tensor's values"


class Translator:
    """Converts nodes, and carries on past those that it cannot convert, so that one error can list them all."""

    def __init__(self, placer: Placer) -> None:
        self.seed: Tensor | None = None
        self._placer = placer
        self._decompositions = Decompositions()
        self._opened: list[Any] = []  # the decompositions and branches that are being converted
        self._problems: dict[tuple[str, str], dict[SourceLine, list[str]]] = {}
        self._replica_seed: Tensor | None = None
        self._draws = 0

    def run(self, module: Any, inputs: Sequence[Any]) -> Any:
        """The values that an fx module returns."""
        graph = module.graph
        values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in _needed(graph):
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                convert = self._convert if self._opened else self._convert_in_place
                values[node] = convert(node, args, kwargs)
        return map_arg(graph.output_node().args[0], values.__getitem__)

    def check(self, title: str) -> None:
        """Raise the error for all that could not be converted."""
        lines = []
        for (name, reason), places in self._problems.items():
            lines.append(f"\n  {name}" + (f": {reason}" if reason else ""))
            for source, paths in places.items():
                others = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
                lines.append(f"\n    at {source}" + (f", in {paths[0]}{others}" if paths[0] else ""))
        if lines:
            raise UnsupportedOpError(f"{title} uses ops that cannot be converted:{''.join(lines)}")

    def next_seed(self) -> Tensor:
        """The seed for the next call of the graph."""
        assert self.seed is not None
        with ipu(self._placer.home(self.seed)):
            return ops.create_random_seed(self.seed, constant(2**32 - 1, dtypes.uint32))

    def _new_seed(self) -> Tensor:
        if self._replica_seed is None:
            self.seed = graph_input((2,), dtypes.uint32, "random_seed")
            replica = ops.cast(ops.replication_index(), dtypes.uint32)
            self._replica_seed = self._placed(ops.create_random_seed(self._placer.fetch(self.seed), replica))
        self._draws += 1
        return ops.create_random_seed(
            self._placer.fetch(self._replica_seed), constant(self._draws, dtypes.uint32)
        )

    def _convert_in_place(self, node: Any, args: Any, kwargs: Any) -> Any:
        """Convert a node of the model itself, on its IPU and with its name scopes and line."""
        paths = [own_path(path) for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
        path = paths[-1] if paths else ""
        source = next((f for f in reversed(frames_of(node)) if not is_torch_file(f.file)), user_line())
        self._placer.enter(paths)
        with ipu(self._placer.ipu), editing.at_line(*source), _scopes(path):
            try:
                return self._convert(node, args, kwargs)
            except Declined as declined:
                key = str(node.target), str(declined)
                self._problems.setdefault(key, {}).setdefault(source, []).append(path)
                return _stand_in(node.meta.get("val"))

    def _convert(self, node: Any, args: Any, kwargs: Any) -> Any:
        op, expected, operands = node.target, node.meta.get("val"), pytree.tree_leaves((args, kwargs))
        is_aten = isinstance(op, torch._ops.OpOverload)
        if op is operator.getitem and args[0] is not _MISSING:
            item = args[0][args[1]]
            return self._checked(node, item() if callable(item) else item, expected)
        if any(value is _MISSING for value in operands):
            if is_aten and not (converter_for(op) or definition_of(op) or op._schema.name in _READS_NO_DATA):
                raise Declined
            return _MISSING
        if op is torch.ops.higher_order.cond:
            return self._conditional(*args)
        examples = map_arg((node.args, node.kwargs), lambda operand: operand.meta.get("val"))
        if is_aten and op._schema.name in _READS_NO_DATA and isinstance(args[0], Tensor):
            return _evaluated(op, (torch.empty(args[0].shape, dtype=examples[0][0].dtype), *args[1:]), kwargs)
        is_known = not any(isinstance(value, Tensor) for value in operands)
        if is_known and not (is_aten and _is_random(op)):
            return _evaluated(op, args, kwargs)
        if op in _ITEMS:
            return self._placed(ops.detach(ops.reshape(self._placer.fetch(args[0]), ())))
        if _takes_item(operands, examples) and not (is_aten and op._schema.name in _ACCEPTS_ITEM):
            raise Declined(_NOT_STATIC)
        if not is_aten:
            raise Declined
        if not _is_static(expected):
            raise Declined(_NOT_STATIC)
        if isinstance(expected, torch.Tensor) and not expected.numel():
            return torch.zeros(expected.shape, dtype=expected.dtype)
        if (converter := converter_for(op)) is None:
            return self._decompose(op, (args, kwargs), examples)
        first = expected[0] if isinstance(expected, list | tuple) else expected
        call = Call(op, _in_schema_order(op, *examples), first, self._new_seed)
        arguments = map_aggregate(_in_schema_order(op, args, kwargs), self._placer.fetch)
        try:
            return self._checked(node, converter(call, *arguments), expected)
        except Declined as declined:
            if declined.args:
                raise
            return self._decompose(op, (args, kwargs), examples)
        except InternalError:
            raise
        except (CoreError, TypeError, ValueError) as error:
            raise Declined(str(error).partition("\n")[0]) from error

    def _checked(self, node: Any, value: Any, expected: Any) -> Any:
        """A converter's result, in the dtype that PyTorch gives. The items of a list are checked when used."""
        if value is None:
            raise Declined("one of its results is not supported")
        if isinstance(value, Tensor):
            if value.shape != tuple(expected.shape):
                raise InternalError(
                    f"{node.target} gave the shape {value.shape}, not {tuple(expected.shape)}"
                )
            if value.dtype is not dtype_of(expected.dtype):
                value = as_tensor(self._placer.fetch(value), dtype_of(expected.dtype))
        return self._placed(value)

    def _placed(self, value: Any) -> Any:
        for t in pytree.tree_leaves(value):
            if isinstance(t, Tensor):
                self._placer.home(t)
        return value

    def _decompose(self, op: Any, arguments: Any, examples: Any) -> Any:
        given, typed = pytree.tree_flatten(arguments), pytree.tree_leaves(examples)
        pairs = list(zip(given[0], typed, strict=True))
        # A number that was worked out from constants is symbolic in the examples.
        leaves = [example if isinstance(value, Tensor) else value for value, example in pairs]
        module = self._decompositions.graph(op, *pytree.tree_unflatten(leaves, given[1]))
        if module in self._opened:  # an op and its prim may each be defined by the other
            raise Declined
        with self._opening(module):
            return self.run(module, [value for value in given[0] if isinstance(value, Tensor | torch.Tensor)])

    @contextlib.contextmanager
    def _opening(self, module: Any) -> Iterator[None]:
        self._opened.append(module)
        try:
            yield
        finally:
            self._opened.pop()

    def _conditional(self, condition: Any, then: Any, otherwise: Any, operands: Any) -> Any:
        if not isinstance(condition, Tensor):
            return self.run(then if condition else otherwise, operands)
        inputs = [self._placer.fetch(t) for t in operands if isinstance(t, Tensor)]

        def branch(module: Any, tensors: list[Tensor]) -> list[Tensor]:
            inner, remaining = Translator(Placer({}, self._placer.ipu)), iter(tensors)
            with inner._opening(module):
                results = inner.run(
                    module, [next(remaining) if isinstance(t, Tensor) else t for t in operands]
                )
            if inner.seed is not None:
                raise Declined("a branch draws random numbers")
            return [inner._placer.fetch(t) for t in results]

        graphs = [get_ir().create_graph(branch, module, inputs) for module in (then, otherwise)]
        taken = ops.reshape(as_tensor(self._placer.fetch(condition), dtypes.bool), ())
        return self._placed(list(ops.conditional(taken, graphs[0], graphs[1], inputs, inputs)))


def _needed(graph: Any) -> list[Any]:
    """The nodes that the outputs depend on, which leaves out assertions."""
    needed = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in needed]


@contextlib.contextmanager
def _scopes(path: str) -> Iterator[None]:
    with contextlib.ExitStack() as scopes:
        for name in filter(None, path.split(".")):
            scopes.enter_context(name_scope(name))
        yield


def _in_schema_order(op: Any, args: Any, kwargs: Any) -> list[Any]:
    return [*args, *(kwargs.get(a.name, a.default_value) for a in op._schema.arguments[len(args) :])]


def _is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags or (
        op.namespace == "prims" and op._opname == "normal"
    )


def _takes_item(operands: list[Any], examples: Any) -> bool:
    pairs = zip(operands, pytree.tree_leaves(examples), strict=False)
    return any(isinstance(t, Tensor) and not isinstance(example, torch.Tensor) for t, example in pairs)


def _is_static(example: Any) -> bool:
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


def _stand_in(example: Any) -> Any:
    """Something to convert the users of a failed node with."""
    with contextlib.suppress(Declined):
        if isinstance(example, torch.Tensor) and _is_static(example):
            return ops.init(tuple(example.shape), dtype_of(example.dtype))
    return _MISSING
