"""Finds updates that are made to a copy, which is then thrown away."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import NamedTuple

from popxl._ir import Buffer, Constant, Graph, Op, Tensor, Variable
from popxl._ir.graph import storage_of
from popxl._ir.op import GRADIENT_TAG, LASTING_TAG, SCRATCH_TAG
from popxl._ir.storage.overlap import is_writable
from popxl._ir.tensor.base import AUGMENTED_TAG
from popxl.compiler.hazards import Aliases
from popxl.errors import CoreError

_IN_PLACE = "Only `+=` writes in place: use that, ops.scaled_add_ or ops.var_updates.copy_var_update_"


class _Summary(NamedTuple):
    """What a graph does to its inputs."""

    unread: dict[Tensor, Op]  # by input: the write that is lost unless a caller keeps it
    read: set[Tensor]  # those that it uses for more than updating them


def check_lost_writes(graphs: Iterable[Graph]) -> None:
    """Raise for each update that nothing can read, or only warn if PopXL allows it. Callees come first."""
    summaries: dict[Graph, _Summary] = {}
    for graph in graphs:
        if any(op.definition.writes or op.definition.sites or _has(op, AUGMENTED_TAG) for op in graph.ops):
            summaries[graph] = _Scan(graph, summaries).run()


def _has(op: Op, tag: str) -> bool:
    return op.tag(tag) is not None


def _described(write: Op) -> str:
    what = write.tag(LASTING_TAG, f"the {write.kind}")
    return f"{what} at {write.source}"


def _unwritable(write: Op, target: Tensor, route: str) -> CoreError:
    if any(isinstance(t, Constant) for t in storage_of([target])):
        cause, fix = "a constant", "Make it with popxl.variable or ops.init"
    else:
        cause, fix = "a view that repeats an element", "Write to a copy made with ops.identity"
    return CoreError(
        f"{_described(write)} is lost: {route} {target.name} (made at {target.source}), which is {cause} and so "
        f"never changes, and nothing reads the result. {fix}"
    )


class _Scan:
    """Goes through one graph, keeping the writes that nothing has read yet."""

    def __init__(self, graph: Graph, summaries: dict[Graph, _Summary]) -> None:
        self._graph, self._summaries, self._aliases = graph, summaries, Aliases()
        self._inputs = {self._aliases[t].buffer: t for t in graph.inputs}
        self._copies: dict[Buffer, Tensor] = {}  # the results that took an update, with its true target
        self._parts: dict[Buffer, Tensor] = {}  # the copies that look like views, as `w[0]` does of `w`
        self._unread: dict[Buffer, Op] = {}
        self._read: set[Buffer] = set()

    def run(self) -> _Summary:
        for op in self._graph.ops:
            self._aliases.follow(op)
            if op.definition.sites:
                self._call_site(op)
            elif not op.is_view:
                self._plain_op(op)
        self._reads(self._graph.outputs)
        for buffer, write in self._unread.items():
            if buffer in self._copies:
                self._report(write, self._copies[buffer])
            elif buffer in self._parts:
                _warn_of_part(write, self._parts[buffer])
        unread = {t: self._unread[buffer] for buffer, t in self._inputs.items() if buffer in self._unread}
        return _Summary(unread, {t for buffer, t in self._inputs.items() if buffer in self._read})

    def _reads(self, tensors: Iterable[Tensor], is_lasting: bool = False) -> None:
        for view in filter(None, map(self._aliases.get, tensors)):
            for root in view.roots:
                # An optimiser step reads its own state, which is lost all the same.
                if not (is_lasting and root in self._unread and _has(self._unread[root], LASTING_TAG)):
                    self._read.add(root)
                    self._unread.pop(root, None)

    def _writes(self, target: Tensor, write: Op) -> bool:
        """Note a write, and return whether it goes through."""
        view = self._aliases[target]
        if not view.size or not is_writable(view):
            return not view.size
        for root in (root for root in view.roots if root in self._inputs or root in self._parts):
            if root not in self._unread or _has(write, LASTING_TAG):
                self._unread[root] = write
        return True

    def _copied(self, op: Op, target: Tensor) -> None:
        buffer = self._aliases[op.outputs[0]].buffer
        self._copies[buffer], self._unread[buffer] = target, op

    def _plain_op(self, op: Op) -> None:
        kind = op.definition
        updated = kind.writes if kind.returns_target else None
        operands = (t for name, t in zip(op.input_names, op.inputs, strict=True) if name != updated)
        self._reads(operands, _has(op, LASTING_TAG))
        for target in op.modified_inputs:
            if not self._writes(target, op) and updated:
                self._copied(op, target)
        for root in self._aliases[op.inputs[0]].roots if kind.copies else ():
            whole = self._parts.get(root, root.tensor)
            if isinstance(whole, Variable) or (whole is not None and self._graph.is_by_ref(whole)):
                self._parts[self._aliases[op.outputs[0]].buffer] = whole
        if _has(op, AUGMENTED_TAG):
            for root in self._aliases[op.inputs[op.tags[AUGMENTED_TAG][1]]].roots:
                intended = self._copies.get(root, root.tensor)
                if isinstance(intended, Variable) or (
                    intended is not None and self._graph.has_input(intended)
                ):
                    self._copied(op, intended)

    def _call_site(self, op: Op) -> None:
        passed, is_repeated = [], op.most_trips > 1
        self._reads(t for name, t in zip(op.input_names, op.inputs, strict=True) if name == "cond")
        for callee, arguments in op.sites:
            unread, read = self._summaries.get(callee.graph) or _Summary({}, set(callee.inputs))
            read, bound = read.union(callee.carried), list(zip(callee.inputs, arguments, strict=True))
            self._reads((outer for inner, outer in bound if inner in read), _has(op, LASTING_TAG))
            for inner, outer in bound if unread and not _has(op, GRADIENT_TAG) else ():
                if inner in unread and callee.by_ref(inner):
                    passed.append((outer, unread[inner], is_repeated and inner in read))
                elif inner in unread:
                    _report_by_value(unread[inner], op, outer, inner)
        for outer, write, is_read_again in passed:
            if is_read_again and self._parts.keys() >= set(self._aliases[outer].roots):
                continue
            if not self._writes(outer, write) and not (is_read_again or write.definition.hidden_write):
                raise _unwritable(write, outer, f"the {op.kind} at {op.source} passes by reference")

    def _report(self, write: Op, target: Tensor) -> None:
        if not _has(write, AUGMENTED_TAG):
            raise _unwritable(write, target, "it writes to")
        message = (
            f"the `{write.tags[AUGMENTED_TAG][0]}` at {write.source} is lost: it leaves {target.name} as it is and "
            f"gives the Python name to a new tensor, which nothing reads. {_IN_PLACE}"
        )
        if self._graph.is_by_ref(target) or not self._graph.has_input(target):
            raise CoreError(message)
        warnings.warn_explicit(
            f"{message}, and annotate it with popxl.TensorByRef", RuntimeWarning, *write.source
        )


def _warn_of_part(write: Op, whole: Tensor) -> None:
    message = (
        f"{_described(write)} is lost: it writes to a copy made from {whole.name}, which nothing reads. Indexing, "
        "`.T` and reshape make copies: for a view, use ops.slice_, `.T_` or reshape_"
    )
    warnings.warn_explicit(message, RuntimeWarning, *write.source)


def _report_by_value(write: Op, call: Op, outer: Tensor, inner: Tensor) -> None:
    message = (
        f"{_described(write)} is lost: the {call.kind} at {call.source} passes {outer.name} by value to "
        f"{inner.graph.title}, which updates it and does not return it. "
        f"Annotate {inner.name} with popxl.TensorByRef, or make it with by_ref=True"
    )
    if _has(write, LASTING_TAG):
        raise CoreError(message)
    if not _has(call, SCRATCH_TAG):
        warnings.warn_explicit(message, RuntimeWarning, *write.source)
