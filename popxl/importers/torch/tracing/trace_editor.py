"""Edits the graph that `torch.export` is recording, from inside the model's `forward`."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from popxl.extending import reachable
from popxl.importers.torch.aten_ops import aten, is_aten, may_draw, storage_of, storages, written_nodes
from popxl.importers.torch.front_end import FrontEnd
from popxl.importers.torch.source_lines import annotate
from popxl.importers.torch.tracing.exported import own_path
from popxl.importers.torch.tracing.stop_gradients import detach_operands, separate_aliases


class TraceEditor:
    """Edits the graph that is being traced. The edits do nothing once `discarding` has begun.

    Args:
        ops_run: Counts the ops that have reached PyTorch's dispatcher.
    """

    def __init__(self, ops_run: Callable[[], int]) -> None:
        self._tracer = get_proxy_mode().tracer
        self._graph = self._tracer.graph
        self._ops_run = ops_run
        self._is_discarding, self._wrapper = False, self._open_module()
        self._constants: set[Any] = set()

    @contextlib.contextmanager
    def recording(self, front_end: FrontEnd) -> Iterator[None]:
        """Trace the block, and then turn its `no_grad` blocks and detached writes into data flow."""
        create_node = self._tracer.create_node
        made: list[tuple[Any, bool, int]] = []

        def create_and_record(*args: Any, **kwargs: Any) -> Any:
            node = create_node(*args, **kwargs)
            annotate(node, front_end.line(), front_end.note())
            if self._constants.issuperset(node.all_input_nodes):
                self._constants.add(node)
            made.append((node, torch.is_grad_enabled(), self._ops_run()))
            return node

        with mock.patch.multiple(self._tracer, create_node=create_and_record, record_stack_traces=False):
            yield
        no_grad_blocks, block = {}, 0
        counts = [*(count for *_, count in made[1:]), self._ops_run()]
        for (node, has_gradient, before), after in zip(made, counts, strict=False):
            block += has_gradient
            # An op that ran nothing, such as `float()` of a float, returned its operand, which keeps its gradient.
            if not has_gradient and is_aten(node.target) and after > before:
                no_grad_blocks[node] = block
        for node in self._graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled):
            self._graph.erase_node(node)
        detach_operands(self._graph, no_grad_blocks)
        separate_aliases(self._graph)

    @contextlib.contextmanager
    def discarding(self) -> Iterator[None]:
        """Trace the block and then erase it. Untraced, PyTorch would run other ops for the same calls."""
        last, self._is_discarding = self.last(), True
        try:
            yield
        finally:
            self.erase_after(last)

    def last(self) -> Any:
        """The newest node, or else the end of the empty list."""
        return next(iter(reversed(self._graph.nodes)), self._graph._root)

    def module_path(self) -> str:
        """The path of the submodule that is being called."""
        return own_path(self._open_module().removeprefix(self._wrapper).lstrip("."))

    def _open_module(self) -> str:
        return next((str(path) for path, _ in reversed(self._tracer.module_stack.values())), "")

    def _after(self, start: Any) -> Iterator[Any]:
        """The nodes after one, newest first."""
        return itertools.takewhile(lambda node: node is not start, reversed(self._graph.nodes))

    def erase_after(self, start: Any) -> None:
        """Erase what was traced after a node."""
        for node in list(self._after(start)):
            self._graph.erase_node(node)

    @contextlib.contextmanager
    def without_side_effects(self) -> Iterator[None]:
        """Raise if the block writes to a tensor that it did not make."""
        start = self.last()
        yield
        nodes = dict.fromkeys(self._after(start))
        outside = storages(*(t for node in nodes for t in node.all_input_nodes if t not in nodes))
        if any(outside & storages(*written_nodes(node)) for node in nodes):
            raise NotImplementedError("a branch or a backward pass writes to a tensor from outside it")

    def node_of(self, t: Any) -> Any:
        """The node that a tensor stands for now. It is None for a constant."""
        tracked = None if self._is_discarding else self._tracer.tensor_tracker.get(t)
        return tracked and tracked.proxy.node

    def is_constant(self, t: Any) -> bool:
        """Whether a traced tensor comes from no input or weight. It may be asked once the trace is over."""
        return self.node_of(t) in self._constants

    def value_of(self, t: Any) -> Any:
        """Compute a constant, such as a range, or else return None. All modes must be switched off."""
        if not self.is_constant(t):
            return None
        own = self.node_of(t)
        needed = set(reachable([own], lambda node: node.all_input_nodes))
        held, values = storages(*needed), dict[Any, Any]()
        for node in self._graph.nodes:
            if node not in needed:
                if held & storages(*written_nodes(node)):
                    return None
            elif (
                may_draw(node.target, node.args, node.kwargs)
                or getattr(node.target, "namespace", "") == "popxl"
            ):
                return None
            elif node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(self._tracer.root).clone()
            else:
                args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*args, **kwargs)
        return values[own]

    def rebind(self, t: Any, other: Any) -> None:
        """From now on, trace uses of `t` as uses of the other tensor."""
        if (old := self.node_of(t)) is not None:
            self.node_of(other).meta["val"] = old.meta["val"]  # later views of `t` share its storage
            self._tracer.tensor_tracker[t] = self._tracer.tensor_tracker[other]

    def bypass_no_op(self, t: Any) -> None:
        """After an op has returned its operand, as `float()` of a float does, leave one node for the tensor."""
        node = self.node_of(t)
        if node is self.last() and is_aten(node.target) and not node.target._schema.is_mutable:
            self._tracer.tensor_tracker[t].proxy.node = node.all_input_nodes[0]

    @contextlib.contextmanager
    def finding_saved_results(self) -> Iterator[None]:
        """Autograd keeps an op's result as a tensor that the trace does not know, and detaches that to use it."""
        create_arg, saved = self._tracer.create_arg, []
        hidden = NotImplementedError("torch.autograd.grad needs a tensor that an op keeps to itself")

        def found(value: Any) -> Any:
            if not isinstance(value, FakeTensor):
                return create_arg(value)
            made = next((n for n in self._graph.nodes if _view(n.meta.get("val")) == _view(value)), None)
            if made is None:
                raise hidden
            saved.append(self._graph.call_function(aten.alias.default, (made,)))
            saved[-1].meta.update(made.meta)
            return saved[-1]

        with mock.patch.object(self._tracer, "create_arg", found):
            yield
        for user in [user for node in saved for user in node.users]:
            if user.target is not aten.detach.default:
                raise hidden
            user.target = aten.alias.default

    def last_change(self, t: Any) -> Any:
        """The node after which a tensor has had its present value."""
        own = self.node_of(t)
        held = storages(own) if own else set()
        for node in reversed(self._graph.nodes):
            if not own or node is own or node.op == "placeholder" or held & storages(*written_nodes(node)):
                return node

    def insert_after(self, start: Any, tensors: list[Any], function: Callable[[], list[Any]]) -> list[Any]:
        """Trace a function right after an earlier node. Its first results replace the tensors from there on."""
        later = set(self._after(start))
        with self._graph.inserting_before(start.next):
            results = function()
        for node in set(self._after(start)) - later:
            node.meta["custom"] = start.meta.get("custom") or {}  # they belong where `start` does
        for t, result in zip(tensors, results, strict=False):
            if (old := self.node_of(t)) is not None:
                old.replace_all_uses_with(self.node_of(result), later.__contains__)
                self.rebind(t, result)
        return results


def _view(t: Any) -> Any:
    return isinstance(t, FakeTensor) and (storage_of(t), t.shape, t.stride(), t.storage_offset())
