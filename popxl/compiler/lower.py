"""Lowers graphs to functions. It makes every copy that the semantics imply; later passes remove most."""

from __future__ import annotations

import functools
from collections.abc import Collection, Container, Iterable, Sequence
from typing import Any

from popxl._base.source import SourceLine
from popxl._ir import Buffer, Constant, Family, Graph, Joined, Op, Placement, Tensor, View
from popxl._ir.graph import callees_first
from popxl._ir.op import (
    EXCHANGE_TAG,
    FULLY_CONNECTED_TAG,
    GRADIENT_TAG,
    MICRO_BATCH_TAG,
    ONNX_NODE_TAG,
    PART_TAG,
    SCALED_TAG,
)
from popxl._ir.placement import placement_of
from popxl._ir.storage.overlap import is_writable, may_overlap
from popxl.compiler.control_flow import Lowered, finish_function, lower_call, lower_conditional, lower_repeat
from popxl.compiler.emitter import Emitter, temporary
from popxl.compiler.options import CompilationOptions
from popxl.compiler.program import READ, UPDATE, WRITE, Origin
from popxl.compiler.tensor_paths import Scopes, scopes_of_weights, sources
from popxl.compiler.watching import PROBE
from popxl.errors import CoreError
from popxl.ops.assign import copy_var_update_
from popxl.ops.call import CALL
from popxl.ops.repeat import REPEAT

_SHARED_CONSTANT_BYTES = 64


class Lowering:
    """Lowers each graph once, however often it is called. Each `watched` tensor gets a probe."""

    def __init__(self, options: CompilationOptions, watched: Collection[Tensor] = ()) -> None:
        self.options, self.watched = options, watched
        self.variables: dict[Tensor, Buffer] = {}
        self.lowered: dict[Graph, Lowered] = {}
        self.scopes_of_weights = functools.cache(scopes_of_weights)
        self._constants: dict[object, Buffer] = {}

    def lower(self, root: Graph) -> Lowered:
        """The function for a graph."""
        for graph in callees_first(root, lambda g: [c for c in g.called_graphs if c not in self.lowered]):
            self.lowered[graph] = _GraphLowering(graph, self).run()
        return self.lowered[root]

    def stored(self, t: Tensor) -> Buffer:
        """The buffer of a variable, a variable's shard or a constant. Equal small constants share one."""
        if not isinstance(t, Constant):
            return self.variables.setdefault(t, Buffer(t.dtype, t.shape, "variable", t))
        key = (t.dtype, t.shape, t.data.tobytes() if t.data.nbytes <= _SHARED_CONSTANT_BYTES else id(t.data))
        if key not in self._constants:
            self._constants[key] = Buffer(t.dtype, t.shape, "constant", t)
        return self._constants[key]


def _origin(op: Op, serial: int = 0, site_scopes: Container[Scopes] = (), implied: Scopes = ()) -> Origin:
    """`site_scopes` are the leading name scopes, of any length, of the call sites of the op's graph."""
    scopes, tags = op.name_scopes, op.tags
    inherited = len(scopes)
    while inherited and scopes[:inherited] not in site_scopes:
        inherited -= 1
    return Origin(
        op.id,
        op.kind,
        op.source,
        scopes,
        op.label,
        tags.get(EXCHANGE_TAG),
        bool(op.constraints),
        serial,
        inherited,
        op.attributes["count"] if op.definition is REPEAT else None,
        tags.get(MICRO_BATCH_TAG),
        f"gradient of {tags[GRADIENT_TAG]}" if GRADIENT_TAG in tags else tags.get(PART_TAG),
        tuple(filter(None, tags[ONNX_NODE_TAG].split("/"))) if ONNX_NODE_TAG in tags else implied,
        tags.get(SCALED_TAG),
        bool(tags.get(FULLY_CONNECTED_TAG)),
    )


def _attributes(op: Op) -> dict[str, Any]:
    """The op's attributes, with its replica groups resolved for the final replication factor."""
    attributes, ir = dict(op.attributes), op.graph.ir
    if op.definition.grouped:
        group = attributes["group"] = attributes["group"] or ir.replica_grouping()
        if group.num_replicas != ir.replication_factor:
            raise CoreError(
                f"the groups of the {op.kind} at {op.source} were made for a replication factor of "
                f"{group.num_replicas}, but it is now {ir.replication_factor}. Set it before building the graph"
            )
    return attributes


class _GraphLowering:
    def __init__(self, graph: Graph, shared: Lowering) -> None:
        self.graph, self.shared = graph, shared
        self.inputs = [Buffer(t.dtype, t.shape, "parameter", t) for t in graph.inputs]
        self.views = {t: buffer.whole() for t, buffer in zip(graph.inputs, self.inputs, strict=True)}
        self.emitter = Emitter(graph, Origin(-1, "graph", SourceLine("", 0)), Placement())

    def run(self) -> Lowered:
        emitter, serial = self.emitter, 0
        site_scopes = {
            site.name_scopes[: end + 1]
            for site in self.graph.call_sites
            for end in range(len(site.name_scopes))
        }
        if self.shared.watched:
            self._probe(sources(self.graph))
        for op in self.graph.ops:
            # Storing a tensor to look at it must not change the noise of the ops that follow.
            serial += bool(op.outputs or op.definition.sites) and not op.definition.effect
            implied = self.shared.scopes_of_weights(op.called_graphs[0]) if op.definition.sites else {}
            emitter.origin = _origin(op, serial, site_scopes, implied.get(op, ()))
            emitter.placement = op.placement
            results = self._lower(op, [self._view(t) for t in op.inputs])
            self.views.update(zip(op.outputs, results, strict=True))
            if self.shared.watched:
                self._probe(op.outputs)
        outputs = () if self.graph is self.graph.main_graph else self.graph.outputs
        returned = [Buffer(t.dtype, t.shape, "parameter", t) for t in outputs]
        for t, buffer in zip(outputs, returned, strict=True):
            emitter.origin = (
                _origin(t.producer, 0, site_scopes) if t.producer else Origin(-1, "graph_output", t.source)
            )
            emitter.placement = placement_of(t) or Placement()
            emitter.copy(buffer.whole(), emitter.read(self._view(t)))
        name = self.graph.id or "main"
        return finish_function(name, emitter.body, self.inputs, returned, self.shared.options)

    def _probe(self, tensors: Iterable[Tensor]) -> None:
        for t in filter(self.shared.watched.__contains__, tensors):
            self.emitter.emit(PROBE, [self.emitter.read(self._view(t))], READ, ("t",), {"tensor": t})

    def _view(self, t: Tensor) -> View:
        view = self.views.get(t)
        if view is None:
            view = self.views[t] = self.shared.stored(t).whole()
        return view

    def _lower(self, op: Op, views: list[View]) -> Sequence[View]:
        """Emit an op, and return the views of its results."""
        kind, emitter = op.definition, self.emitter
        if kind.view is not None:
            view = kind.view({**op.attributes, **kind.group(op.input_names, views)})
            return [emitter.snapshot(view, op.outputs[0]) if kind.copies else view]
        results = [] if kind.returns_target else [temporary(t.dtype, t.shape, t) for t in op.outputs]
        if kind.sites:
            self._lower_control_flow(op, views, results)
        elif kind.writes in op.input_names:
            target = self._lower_write(op, views, results)
            return [target] if kind.returns_target else results
        else:
            operands = [emitter.read(view) for view in views]
            if kind.elementwise:
                operands = [view.broadcast(results[0].shape) for view in operands]
            modes = READ * len(operands) + WRITE * len(results)
            emitter.emit(kind, operands + results, modes, op.input_names, _attributes(op))
        return results

    def _lower_write(self, op: Op, views: list[View], results: list[View]) -> View:
        """Emit an op that overwrites an operand, and return the view that it wrote."""
        emitter, position = self.emitter, op.input_names.index(op.definition.writes)
        target = views[position]
        if not is_writable(target):  # a constant, or a view that repeats an element, is left as it is
            target = emitter.snapshot(target, op.outputs[0])
        if op.definition is copy_var_update_.kind:
            emitter.write(target, views[1])
            return target
        staged = emitter.snapshot(target) if isinstance(target.buffer, Joined) else target
        operands = [staged if index == position else emitter.read(view) for index, view in enumerate(views)]
        for index, view in enumerate(operands):
            if index != position and may_overlap(view, staged):
                operands[index] = emitter.snapshot(view)
        modes = READ * position + UPDATE + READ * (len(views) - position - 1) + WRITE * len(results)
        emitter.emit(op.definition, operands + results, modes, op.input_names, _attributes(op))
        if staged is not target:
            emitter.write(target, staged)
        return target

    def _lower_control_flow(self, op: Op, views: list[View], results: list[View]) -> None:
        given = op.definition.group(op.input_names, views)
        callees = [
            (callee := op.attributes[attribute], self.shared.lowered[callee.graph], given[operand])
            for attribute, operand in op.definition.sites
        ]
        if op.definition is CALL:
            lower_call(self.emitter, *callees[0], results)
        elif op.family is Family.REPEAT:
            count = op.attributes["loop" if op.definition.unbounded else "count"]
            lower_repeat(self.emitter, *callees[0], results, count, self.shared.options)
        else:
            lower_conditional(self.emitter, given["cond"], callees, results)
