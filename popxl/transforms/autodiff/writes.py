"""Writes in place, in graphs that are differentiated."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from popxl._base.traversal import reachable
from popxl._ir import Constant, Graph, Op, OpKind, Tensor
from popxl._ir.graph import storage_of, tagging
from popxl.editing.cloning import clone_with, counterpart, same_definition
from popxl.errors import GradientError

_BOOKKEEPING_TAG = "bookkeeping"

Inliner = Callable[[Graph, Sequence[Tensor]], Sequence[Tensor]]


@contextmanager
def bookkeeping() -> Iterator[None]:
    """Let the block's ops write in place, though their graph is differentiated.

    It is for counters and running averages in by-reference inputs. The block may read anything, but only such
    blocks may use what it writes or computes. Callers can pass those inputs by reference and be differentiated too.
    """
    with tagging(_BOOKKEEPING_TAG):
        yield


def _is_bookkeeping_only(written: Tensor) -> bool:
    """Whether only bookkeeping uses this tensor's storage, here and in the graphs that it is passed to."""
    reached = list(storage_of([written]))
    seen = set(reached)
    for t in reached:
        if t in t.graph.outputs:
            return False
        for op in t.consumers:
            if op.tag(_BOOKKEEPING_TAG):
                onward: Sequence[Tensor] = op.outputs
            elif op.definition.sites and t in op.bindings.inputs:
                onward = op.bindings.inputs[t]
            else:
                return False
            reached.extend(later for later in onward if later not in seen)
            seen.update(onward)
    return True


def _write_error(op: Op, written: Tensor, owner: str) -> GradientError:
    how = "passes by reference" if op.definition.sites else "overwrites"
    return GradientError(
        f"{owner} cannot be differentiated: its {op.kind} at {op.source} {how} "
        f"{written.name}. Use the form that is not in place (`x = x + y` for `x += y`), "
        "or move the write out of the graph"
    )


def check_no_writes(forward_ops: Iterable[Op], owner: str) -> None:
    """An overwritten value is gone by the time its gradient would need it."""
    for op in forward_ops:
        if seen := [t for t in op.modified_inputs if not _is_bookkeeping_only(t)]:
            raise _write_error(op, seen[0], owner)


def clone_out_of_place(
    graph: Graph, arguments: Sequence[Tensor], inliner_for: Callable[[Op], Inliner | None] = lambda op: None
) -> list[Tensor]:
    """Copy a graph's ops into the current graph, and return its outputs there.

    A write of a whole tensor, such as `i += 1`, makes a new tensor instead, which the later readers get. A call
    that has an inliner is replaced by what that adds.
    """
    mapping = dict(zip(graph.inputs, arguments, strict=True))
    first_name: dict[Tensor, Tensor] = {}  # for the result of a write, the tensor that it overwrote
    views: dict[Tensor, list[Tensor]] = {}  # by first name, those made since the last write
    stale: dict[Tensor, Op] = {}  # views that a write has changed

    def current(t: Tensor) -> Tensor:
        if t in stale:
            raise _write_error(stale[t], t, graph.title)
        mapping[t] = counterpart(first_name.get(t, t), mapping)
        return mapping[t]

    for op in graph.ops:
        for t in op.inputs:
            current(t)
        if inline := inliner_for(op):
            ((callee, given),) = op.sites
            outputs = inline(callee.graph, [mapping[t] for t in given])
            mapping.update(zip(op.outputs, (outputs[index] for index in callee.outputs), strict=True))
            continue
        shared = [first_name.get(t, t) for t in op.aliased_inputs]
        is_replaced = op.definition.out_of_place is not None and not _is_view(shared[0])
        clone_with([op], mapping, _out_of_place if is_replaced else same_definition)
        for base in shared:
            if not is_replaced:
                views.setdefault(base, []).append(op.outputs[0])
            elif not isinstance(base, Constant):
                first_name[op.outputs[0]], mapping[base] = base, mapping[op.outputs[0]]
                stale.update(dict.fromkeys(reachable(views.pop(base, ()), lambda t: views.get(t, ())), op))
    return [current(t) for t in graph.outputs]


def _is_view(t: Tensor) -> bool:
    return t.producer is not None and bool(t.producer.aliased_inputs)


def _out_of_place(op: Op) -> tuple[OpKind, dict[str, Any]]:
    return op.definition.out_of_place or op.definition, dict(op.attributes)
