"""Finds the values that come back through a remote buffer, since no gradient can follow them there."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from popxl import ops
from popxl._ir import Callee, Graph, Op, Tensor
from popxl._ir.graph import callees_first
from popxl.errors import GradientError
from popxl.ops.remote import constant_entry
from popxl.transforms.autodiff.paths import is_continuous


class _Entry(NamedTuple):
    buffer: object
    offset: int | None  # None may be any


class _Flow:
    """What each tensor and remote entry depends on after some ops, as a bit set of `origins`.

    The origins are the given sources, and then the entries that are loaded, as they were before the ops.
    """

    def __init__(
        self, forward_ops: Iterable[Op], sources: Iterable[Tensor], callees: Mapping[Graph, _Flow]
    ) -> None:
        self.origins: list[Tensor | _Entry] = [t for t in dict.fromkeys(sources) if is_continuous(t)]
        self.bits = {origin: 1 << index for index, origin in enumerate(self.origins)}
        self.stored: dict[_Entry, int] = {}
        self.loaded: dict[Tensor, tuple[Op, int]] = {}  # the bits that come straight from a buffer
        self._anywhere: dict[object, int] = {}  # by buffer
        for op in forward_ops:
            if op.definition is ops.remote_load_.kind or (
                op.differentiable and op.definition is ops.remote_load.kind
            ):
                bits = self._load(_Entry(op.channel, constant_entry(op)))
                for t in (*op.outputs, *op.modified_inputs):
                    self._reload(t, op, bits)
            elif not op.differentiable:
                continue
            elif op.definition is ops.remote_store.kind:
                self._store(_Entry(op.channel, constant_entry(op)), self.of([op.operands["t"]]))
            elif op.sites:
                for callee, arguments in op.sites:
                    self._run(op, callee, arguments, callees[callee.graph])
            else:
                self._add(op.outputs, self.of(op.inputs))

    def of(self, tensors: Iterable[Tensor]) -> int:
        """What any of these depends on."""
        bits = 0
        for t in tensors:
            bits |= self.bits.get(t, 0)
        return bits

    def members(self, bits: int) -> Iterator[Tensor | _Entry]:
        """The origins in a bit set."""
        while bits:
            yield self.origins[(bits & -bits).bit_length() - 1]
            bits &= bits - 1

    def _add(self, tensors: Iterable[Tensor], bits: int) -> None:
        for t in filter(is_continuous, tensors):
            self.bits[t] = self.bits.get(t, 0) | bits

    def _reload(self, t: Tensor, op: Op, bits: int) -> None:
        if bits and is_continuous(t):
            self._add([t], bits)
            self.loaded[t] = op, self.loaded.get(t, (op, 0))[1] | bits

    def _load(self, entry: _Entry) -> int:
        if entry not in self.bits:
            self.bits[entry] = 1 << len(self.origins)
            self.origins.append(entry)
        if entry.offset is None:
            return self.bits[entry] | self._anywhere.get(entry.buffer, 0)
        return self.bits[entry] | self.stored.get(entry, 0) | self.stored.get(_Entry(entry.buffer, None), 0)

    def _store(self, entry: _Entry, bits: int) -> bool:
        """Returns whether that is news."""
        before = self.stored.get(entry, 0)
        self.stored[entry] = before | bits
        self._anywhere[entry.buffer] = self._anywhere.get(entry.buffer, 0) | bits
        return self.stored[entry] != before

    def _run(self, op: Op, callee: Callee, arguments: Sequence[Tensor], inner: _Flow) -> None:
        given = {t: self.of([outer]) for t, outer in zip(callee.inputs, arguments, strict=True)}
        reloaded = dict.fromkeys(given, 0)

        def outside(bits: int, inputs: Mapping[Tensor, int]) -> int:
            found = 0
            for origin in inner.members(bits):
                found |= self._load(origin) if isinstance(origin, _Entry) else inputs.get(origin, 0)
            return found

        returned = [inner.of([t]) for t in callee.returned]
        for _ in range(op.most_trips):  # a loop, until its next iteration adds nothing
            results = [(outside(bits, given), outside(bits, reloaded)) for bits in returned]
            stores = [(entry, outside(bits, given)) for entry, bits in inner.stored.items()]
            grew = sum(self._store(entry, bits) for entry, bits in stores) > 0
            for t, (bits, from_buffers) in zip(op.outputs, results, strict=True):
                self._add([t], bits)
                self._reload(t, op, from_buffers)
            for t, (bits, from_buffers) in zip(callee.carried, results, strict=False):
                grew |= bool(bits & ~given.get(t, 0) or from_buffers & ~reloaded.get(t, 0))
                given[t], reloaded[t] = given.get(t, 0) | bits, reloaded.get(t, 0) | from_buffers
            if not grew:
                break


class Reloads:
    """Follows values into remote buffers and out again, through any graphs, each of which is examined once."""

    def __init__(self) -> None:
        self._stores: dict[Graph, bool] = {}
        self._flows: dict[Graph, _Flow] = {}

    def among(
        self, forward_ops: Sequence[Op], sources: Iterable[Tensor]
    ) -> dict[Tensor, dict[Tensor, GradientError]]:
        """The tensors that take a source's value from a buffer, each with the error for each such source."""
        for graph in _new_graphs(forward_ops, self._stores):
            self._stores[graph] = self._any_stores(graph.ops)
        if not self._any_stores(forward_ops):
            return {}
        flow = self._flow(forward_ops, sources)
        found = {
            t: {source: _lost(op, source) for source in flow.members(bits) if isinstance(source, Tensor)}
            for t, (op, bits) in flow.loaded.items()
        }
        return {t: errors for t, errors in found.items() if errors}

    def _any_stores(self, forward_ops: Iterable[Op]) -> bool:
        return any(
            op.definition is ops.remote_store.kind or any(map(self._stores.get, op.called_graphs))
            for op in forward_ops
        )

    def _flow(self, forward_ops: Sequence[Op], sources: Iterable[Tensor]) -> _Flow:
        for graph in _new_graphs(forward_ops, self._flows):
            self._flows[graph] = _Flow(graph.ops, graph.inputs, self._flows)
        return _Flow(forward_ops, sources, self._flows)


def check_no_reloads(graph: Graph, sources: Iterable[Tensor], results: Iterable[Tensor]) -> None:
    """Raise GradientError if a gradient from `results` to `sources` would pass through a remote store and load."""
    reloads = Reloads()
    if reloaded := reloads.among(graph.ops, sources):
        flow = reloads._flow(graph.ops, reloaded)
        for t in flow.members(flow.of(results)):
            if isinstance(t, Tensor):
                raise next(iter(reloaded[t].values()))


def _new_graphs(forward_ops: Iterable[Op], known: Mapping[Graph, object]) -> Iterator[Graph]:
    """The graphs below these ops, callees first, for the caller to add to `known`."""
    for root in (graph for op in forward_ops for graph in op.called_graphs):
        if root not in known:
            yield from callees_first(root, lambda graph: [g for g in graph.called_graphs if g not in known])


def _lost(op: Op, source: Tensor) -> GradientError:
    return GradientError(
        f"the gradient of {source.name} reaches the {op.kind} at {op.source}, and cannot follow what that loads "
        "back to its remote_store. If no gradient should flow there, stop it with ops.detach. Otherwise pass the "
        "value on directly"
    )
