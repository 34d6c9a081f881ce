"""Where ops go in a graph's list, and the constraints between them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from popxl._base.source import SourceLine
from popxl._ir import Context, Family, Op, ReplacedContext, get_current_context, mutation
from popxl._ir.context import changed_context
from popxl._ir.graph import recording, tagging
from popxl._ir.op import LASTING_TAG, MICRO_BATCH_TAG, NO_BACKPROP_TAG, PART_TAG, SCRATCH_TAG, MicroBatchTag
from popxl._ir.reordering import delay_until_after


def in_order(ops: Op | Iterable[Op]) -> list[Op]:
    """Ops of one graph in the graph's order, each once."""
    listed: list[Any] = list(dict.fromkeys(ops)) if isinstance(ops, Iterable) else [ops]
    for op in listed:
        if not isinstance(op, Op):
            raise TypeError(f"expected an op, such as `tensor.producer`, not {op!r}")
        if op.erased:
            raise ValueError(f"{op} has been erased")
        if op.graph is not listed[0].graph:
            raise ValueError(f"{listed[0]} and {op} are in different graphs")
    return sorted(listed, key=lambda op: op.position)


@contextmanager
def inserting(*, before: Op | None = None, after: Op | None = None) -> Iterator[None]:
    """Make an op's graph current, and put the block's new ops just before or just after that op.

    An open `in_sequence` orders them only among themselves. `add_constraint` ties them to other ops.
    """
    if (before is None) == (after is None):
        raise ValueError("give either `before` or `after`")
    (anchor,) = in_order(op for op in (before, after) if op is not None)
    sequences = None if get_current_context().sequences is None else dict[Any, Any]()
    with anchor.graph, changed_context(insert_before=before or anchor.next_op, sequences=sequences):
        yield


def on_behalf_of(op: Op) -> ReplacedContext:
    """A block whose new ops take an op's placement, name scopes and source line, whatever contexts are open.

    They go where they would have gone in the current graph, and their operands may be on any IPU.
    """
    in_order(op)
    current = get_current_context()
    context = Context((current.graph,), op.placement, op.name_scopes, label=op.label, source=op.source)
    return ReplacedContext(
        context._replace(
            insert_before=current.insert_before,
            checks_placement=False,
            backprop=not op.tag(NO_BACKPROP_TAG),
        )
    )


def at_line(file: str, line: int) -> AbstractContextManager[None]:
    """A block whose new ops name this source line, for ops that stand for code elsewhere, such as a model's."""
    return changed_context(source=SourceLine(file, line))


def lasting_writes(what: str) -> AbstractContextManager[object]:
    """A block, such as "the optimiser step", whose point is what it overwrites in the current graph.

    A Session refuses a program in which that is a by-value input that nothing later reads or returns.
    """
    return tagging(LASTING_TAG, what)


def scratch_arguments() -> AbstractContextManager[object]:
    """A block whose calls mean their callees' writes to by-value inputs to be dropped, so that no Session warns."""
    return tagging(SCRATCH_TAG)


@contextmanager
def as_one_op(name: str) -> Iterator[None]:
    """A block whose ops stand for one op of the user's. Floating-point traps see only what goes in and comes out.

    A block with a product is left alone, since a mask among its inputs would hide the product's overflow.
    """
    with recording(get_current_context().graph) as added:
        yield
    parts = [op for op in added if op.definition.view is None]
    if len(parts) > 1 and all(op.family not in (Family.MATMUL, Family.CONVOLUTION) for op in parts):
        for op in added:
            op.tags[PART_TAG] = name


def for_micro_batch(
    first: int, in_loop: bool = False, stage: int | None = None, is_scaffold: bool = True
) -> AbstractContextManager[object]:
    """A block whose ops, and all that they call, work on one micro-batch. A BadValueError there names it.

    Args:
        first: The micro-batch's number.
        in_loop: The ops are the body of a loop, and the number goes up by one with each iteration.
        stage: Their pipeline stage, if any.
        is_scaffold: The block's calls are the transform's own, so errors leave them out.
    """
    return tagging(MICRO_BATCH_TAG, MicroBatchTag(first, in_loop, stage, is_scaffold))


def unchecked_placement() -> AbstractContextManager[None]:
    """A block whose ops may have operands on any IPU. `transforms.insert_ipu_copies` then adds the copies."""
    return changed_context(checks_placement=False)


def add_constraint(first: Op | Iterable[Op], second: Op | Iterable[Op]) -> None:
    """Make each op of `first` run before each of `second`, as `in_sequence` would.

    An op of `second` that is ahead in the list moves back. So do the ops that depend on it, or that touch
    what it writes or write what it reads, so all other accesses keep their order.
    """
    earlier, later = in_order(first), in_order(second)
    in_order(earlier + later)
    for op in later:
        for anchor in earlier:
            delay_until_after(op, anchor)
        mutation.set_constraints(op, (*op.constraints, *earlier))


def order_accesses(accesses: Iterable[Op], writes: Callable[[Op], bool]) -> None:
    """Hold the uses of some storage to the given order, though reads stay unordered among themselves."""
    writer, readers = list[Op](), list[Op]()
    for op in accesses:
        if writes(op):
            add_constraint(writer + readers, op)
            writer, readers = [op], []
        else:
            add_constraint(writer, op)
            readers.append(op)
