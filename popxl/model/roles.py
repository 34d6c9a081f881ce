"""What each tensor's memory is for: from `set_role`, autodiff's tags, and what the program does with it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from popxl import ops
from popxl._base.source import SourceLine
from popxl._base.traversal import reachable
from popxl._ir import Graph, Op, RemoteBuffer, Tensor
from popxl._ir.graph import callees_first
from popxl._ir.op import GRADIENT_TAG, SCALED_TAG
from popxl._ir.op_kind import Family
from popxl._ir.roles import ROLES, Label, labels
from popxl.ops import var_updates as updates

# Where values first are: a variable, a constant, a remote buffer, or the result of an op that computes.
Root = Tensor | RemoteBuffer

TEMPORARY, _GRADIENT, _STATE = Label("temporaries"), Label("gradients"), Label("optimiser state")
_LAYERS = Family.MATMUL, Family.CONVOLUTION, Family.NORM
_TRANSFERS = Family.HOST_TRANSFER, Family.REMOTE_TRANSFER


def _passed_on(op: Op, index: int) -> tuple[Tensor, ...]:
    """The operands that a result only names, copies, gathers or reduces over replicas."""
    if op.family in (Family.DEVICE_COPY, Family.COLLECTIVE) or op.is_a(ops.identity):
        return op.inputs[index : index + 1]
    return op.inputs if op.definition.view and SCALED_TAG in op.tags else op.aliased_inputs


def _is_updater(op: Op) -> bool:
    return op.is_a(updates.adam_updater, updates.lamb_updater, updates.adamax_updater)


class Roles:
    """A tensor has the role of its roots."""

    def __init__(self, main: Graph) -> None:
        graphs = callees_first(main, lambda graph: graph.called_graphs)
        self._roots: dict[Tensor, tuple[Root, ...]] = {}  # here a graph's inputs count as roots
        self._arguments: dict[Root, dict[Root, None]] = defaultdict(dict)  # the roots of each such input
        self._lasting: set[Root] = set()
        self._labels: dict[Root, Label] = {}
        self._ops: list[Op] = []  # those that compute, write or transfer
        for variable in main.variables:
            entry = variable.remote_entry
            root = entry.buffer if entry else variable
            self._roots[variable] = self._roots[
                entry.shard if entry and entry.shard is not None else variable
            ] = (root,)
            self._lasting.add(root)
        for graph in graphs:
            for op in graph.ops:
                self._follow(op)
        self._bind(graphs[::-1])
        for graph in graphs:
            for t, label in labels(graph):
                self._mark(self._of([t]), label)
        self._infer()

    def label(self, t: Tensor) -> Label:
        """An input that takes both weights and activations, at different calls, is a temporary."""
        found = [
            self._labels.get(root) or (Label("weights") if root in self._lasting else TEMPORARY)
            for root in self._of([t])
        ]
        return max(found, key=lambda label: ROLES.index(label.role), default=TEMPORARY)

    def source(self, t: Tensor) -> SourceLine:
        """For a graph's input or a call's result, the line that computes it, if there is just one."""
        if t.producer is not None and not t.producer.definition.sites:
            return t.source
        lines = {root.source if isinstance(root, Tensor) else t.source for root in self._of([t])}
        return lines.pop() if len(lines) == 1 else t.source

    def _local(self, t: Tensor) -> tuple[Root, ...]:
        return self._roots.get(t, (t,))

    def _of(self, tensors: Iterable[Tensor]) -> list[Root]:
        return [root for t in tensors for own in self._local(t) for root in self._arguments.get(own, (own,))]

    def _mark(self, roots: Iterable[Root], label: Label) -> None:
        for root in roots:
            self._labels.setdefault(root, label)

    def _follow(self, op: Op) -> None:
        if sites := op.sites:
            callee, given = sites[0][0], op.bindings.arguments[0]
            for t, inner in zip(op.outputs, callee.returned, strict=False):
                found = (self._local(given[r]) if r in given else (r,) for r in self._local(inner))
                self._roots[t] = tuple({root: None for roots in found for root in roots})
            return
        for index, t in enumerate(op.outputs):
            if op.is_a(ops.remote_load):
                self._roots[t] = (op.channel,)
            elif earlier := _passed_on(op, index):
                self._roots[t] = tuple({root: None for operand in earlier for root in self._local(operand)})
        if op.modified_inputs or not op.outputs or op.outputs[0] not in self._roots:
            self._ops.append(op)

    def _bind(self, callers_first: list[Graph]) -> None:
        for site in (op for graph in callers_first for op in graph.ops if op.definition.sites):
            for inner, outer in (pair for bound in site.bindings.arguments for pair in bound.items()):
                self._arguments[inner].update(dict.fromkeys(self._of([outer])))

    def _infer(self) -> None:
        """Label what nobody has, such as the state of an optimiser that is written by hand."""
        backward = [op for op in self._ops if SCALED_TAG in op.tags]
        others = [op for op in self._ops if SCALED_TAG not in op.tags and GRADIENT_TAG not in op.tags]
        stored = [
            (op.channel, root)
            for op in self._ops
            if op.is_a(ops.remote_store, ops.remote_load_)
            for root in self._of(op.inputs[-1:])
        ]
        if backward or any(map(_is_updater, others)):
            gradients: set[Root] = {t for op in backward for t in op.outputs}
            gradients.update([buffer for buffer, root in stored if root in gradients])
            self._find_gradients(others, gradients)
            self._find_state(backward, others, gradients)
        for buffer, root in stored:
            if buffer in self._lasting or buffer in self._labels:
                self._mark([root], self._labels.get(buffer, Label("weights")))
            elif self._labels.get(root) in (_GRADIENT, _STATE):
                self._labels[buffer] = self._labels[root]

    def _find_gradients(self, others: list[Op], gradients: set[Root]) -> None:
        """Those of weights leave the backward pass. Those of activations are at most sent away or stashed."""
        for op in others:
            if op.family not in _TRANSFERS and not op.is_a(ops.dynamic_update_):
                leaving = gradients.intersection(self._of(op.inputs))
                if leaving and op.is_a(ops.cast):
                    leaving.add(op.outputs[0])
                    gradients.add(op.outputs[0])
                self._mark(leaving, _GRADIENT)

    def _find_state(self, backward: list[Op], others: list[Op], gradients: set[Root]) -> None:
        """What the model does not read is an accumulator if gradients add up in it, or state if updates read it."""
        writers: dict[Root, list[Op]] = defaultdict(list)
        for op in others:
            for root in [op.channel] if op.is_a(ops.remote_store) else self._of(op.modified_inputs):
                writers[root].append(op)

        def read_by(readers: Iterable[Op]) -> list[Root]:
            return self._of(t for op in readers for t in op.inputs if t not in op.modified_inputs)

        def made_from(root: Root) -> list[Root]:
            if root in self._lasting or root in gradients:
                return []
            producer = root.producer if isinstance(root, Tensor) else None
            return read_by([*writers.get(root, ()), *([producer] if producer else ())])

        model = set(
            reachable(read_by([*backward, *(op for op in others if op.family in _LAYERS)]), made_from)
        )
        updated = [op for root in self._lasting for op in writers.get(root, ())]
        in_updates = set(reachable(read_by(updated), made_from))
        sums = updates.accumulate_, updates.accumulate_mean_, updates.sparse_accumulate_, ops.add_
        for root, written in writers.items():
            if root in model:
                continue
            decays = any(
                op.is_a(updates.accumulator_scale_) and op.attributes.get("f") != 0 for op in written
            )
            if not decays and not gradients.isdisjoint(read_by(op for op in written if op.is_a(*sums))):
                self._mark([root], _GRADIENT)
            elif root in self._lasting and (root in in_updates or any(map(_is_updater, written))):
                self._mark([root], _STATE)
