"""Branches and loops. Short loops are unrolled, which lets autodiff and folding see through them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

import popxl
from popxl import Tensor, ops
from popxl.importers.axes import moved
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.operators.sequences import stacked
from popxl.importers.onnx.problems import Blocked
from popxl.importers.onnx.registry import operator
from popxl.importers.onnx.scope import Scope
from popxl.importers.onnx.values import Operand, Value, numpy_dtype, picked, sliced
from popxl.utils import Array

LONGEST_UNROLLED = 256  # a longer loop becomes a `repeat` if it can
MOST_TRIPS = 10_000  # of a loop that cannot


class Trip(NamedTuple):
    """What one iteration of a loop gives."""

    goes_on: Operand
    carried: list[Value]
    scanned: list[Value]


Body = Callable[[Scope, Operand, list[Value]], Trip]  # takes the iteration's number and the carried values


def _traced(
    node: Node, name: str, fill: Callable[[Scope], list[Tensor]]
) -> tuple[popxl.Graph, dict[Tensor, Tensor]]:
    """A new graph, and the argument for each input that stands for a tensor from outside."""
    scope = node.scope.child()

    def build() -> list[Tensor]:
        scope.graph = popxl.gcg()
        return fill(scope)

    build.__qualname__ = name
    graph = popxl.gir().create_graph(build)
    return graph, {inner: node.conversion.on_ipu(outer, node.ipu) for outer, inner in scope.captured.items()}


@operator("If")
def _if(node: Node, condition: Operand, *, then_branch: Any, else_branch: Any) -> tuple[Value, ...]:
    if not isinstance(condition, Tensor):
        return tuple(node.scope.run(then_branch if condition.item() else else_branch, []))

    layouts = []  # for each branch and output, a sequence's length, or None for a tensor

    def traced(name: str, branch: onnx.GraphProto) -> Any:
        def fill(scope: Scope) -> list[Tensor]:
            outputs = scope.run(branch, [])
            layouts.append([len(x) if isinstance(x, list) else None for x in outputs])
            return [node.tensor(item) for x in outputs for item in (x if isinstance(x, list) else [x])]

        with contextlib.suppress(Blocked):  # the other branch may have more to report
            return _traced(node, name, fill)

    then, otherwise = traced("then_branch", then_branch), traced("else_branch", else_branch)
    if then is None or otherwise is None:
        raise Blocked
    if layouts[0] != layouts[1]:
        raise ValueError("its condition is known only at run time, so its branches must give like sequences")
    results = iter(ops.conditional(condition, then[0], otherwise[0], None, None, then[1], otherwise[1]))
    return tuple(
        next(results) if size is None else list(itertools.islice(results, size)) for size in layouts[0]
    )


def _unrolled(
    node: Node, body: Body, count: int, carried: list[Value]
) -> tuple[list[Value], list[list[Value]]]:
    """The last carried values, and what each trip scanned."""
    scans = []
    # Once the condition depends on data, later trips keep or drop their results.
    is_running: Tensor | None = None
    for number in range(count):
        trip = body(node.scope, np.array(number, np.int64), carried)
        scans.append(trip.scanned)
        if is_running is None:
            carried = trip.carried
        else:
            carried = [_chosen(node, is_running, *pair) for pair in zip(trip.carried, carried, strict=True)]
        if isinstance(trip.goes_on, Tensor):
            if trip.scanned or count > MOST_TRIPS:
                raise ValueError(
                    f"its condition is known only at run time, which needs a trip count of at most {MOST_TRIPS} "
                    "and no scan outputs"
                )
            goes_on = trip.goes_on.reshape(())
            is_running = goes_on if is_running is None else is_running & goes_on
        elif not trip.goes_on.item():
            break
        if number == MOST_TRIPS:
            raise ValueError(f"it must be unrolled, but has more than {MOST_TRIPS} trips")
    return carried, scans


def _chosen(node: Node, condition: Tensor, new: Value, old: Value) -> Tensor:
    a, b = node.tensor(new), node.tensor(old)
    if a.spec != b.spec:
        raise ValueError(f"a carried value changes from {b.spec} to {a.spec} under a run-time condition")
    return ops.where(condition, a, b)


def _repeated(node: Node, body: Body, count: int, carried: list[Value]) -> list[Tensor] | None:
    """The loop's results from a `repeat`, or None if the trips differ in more than their values."""
    conversion = node.conversion
    problems, draws = dict(conversion.problems), conversion.draws
    updates: list[tuple[Tensor, Tensor]] = []  # each input that is carried, and its next value

    def fill(scope: Scope) -> list[Tensor]:
        inputs = [popxl.graph_input(**t.spec) for t in initial]
        trip = body(scope, inputs[0], list(inputs[1:]))
        updates.extend(zip(inputs, [inputs[0] + 1, *map(node.tensor, trip.carried)], strict=True))
        for t in map(node.tensor, trip.scanned):
            table = popxl.graph_input((count, *t.shape), t.dtype)
            at = ops.cast(inputs[0], popxl.uint32).reshape((1,))
            updates.append((table, ops.dynamic_update(table, at, ops.unsqueeze(t, 0), [0], [1], True)))
        is_endless = not isinstance(trip.goes_on, Tensor) and trip.goes_on.item()
        if not is_endless or conversion.draws != draws or any(a.spec != b.spec for a, b in updates):
            raise Blocked
        return []

    try:
        initial = [popxl.constant(0, node.index_dtype), *map(node.tensor, carried)]
        graph, captured = _traced(node, "loop_body", fill)
    except (Blocked, TypeError):  # the latter for a sequence
        conversion.problems.clear()
        conversion.problems.update(problems)
        return None
    initial += [ops.init(table.shape, table.dtype) for table, _ in updates[len(initial) :]]
    arguments = {inner: outer for (inner, _), outer in zip(updates, initial, strict=True)}
    site = ops.repeat_with_info(graph, count, inputs_dict=arguments | captured)
    for _, update in updates:
        graph.add_output(update)
    return [site.carry(inner, update) for inner, update in updates][1:]


def _iterate(node: Node, body: Body, count: int, carried: list[Value]) -> list[Value]:
    """The last carried values, and then each scan output with its trips along axis 0."""
    is_long = LONGEST_UNROLLED < count < 2**31 - 1
    if is_long and (results := _repeated(node, body, count, carried)) is not None:
        return list(results)
    if count > 0:
        carried, scans = _unrolled(node, body, count, carried)
        return [*carried, *(stacked(node, items, 0) for items in zip(*scans, strict=True))]
    # With no trips, the body still gives the scan outputs their types.
    scanned = (
        body(node.scope, np.array(0, np.int64), carried).scanned if node.output_count > len(carried) else []
    )
    return [*carried, *(np.zeros((0, *x.shape), numpy_dtype(x)) for x in scanned)]


@operator("Loop")
def _loop(
    node: Node, trips: Array | None = None, condition: Array | None = None, *initial: Value, body: Any
) -> tuple[Value, ...]:
    if trips is None and condition is None:
        raise ValueError("it has neither a trip count nor a condition, so it never ends")

    def trip(scope: Scope, number: Operand, carried: list[Value]) -> Trip:
        goes_on, *outputs = scope.run(body, [number, np.array(True), *carried])
        return Trip(
            np.array(True) if condition is None else goes_on, outputs[: len(initial)], outputs[len(initial) :]
        )

    count = 0 if condition is not None and not condition.item() else 2**63 if trips is None else trips.item()
    return tuple(_iterate(node, trip, count, list(initial)))


def _flipped(x: Value, is_reversed: int) -> Value:
    return sliced(x, 0, None, None, -1) if is_reversed else x


@operator("Scan")
def _scan(
    node: Node,
    *inputs: Operand,
    body: Any,
    num_scan_inputs: int,
    directions: list[int] | None = None,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
) -> tuple[Value, ...]:
    def scan(values: Sequence[Operand]) -> list[Value]:
        states, zeros = len(values) - num_scan_inputs, itertools.repeat(0)
        oriented = zip(
            values[states:],
            scan_input_axes or zeros,
            scan_input_directions or directions or zeros,
            strict=False,
        )
        sources = [_flipped(moved(x, axis, 0), direction) for x, axis, direction in oriented]
        lengths = [x.shape[0] for x in sources]
        if len(set(lengths)) != 1:
            raise ValueError(f"its scan inputs must have one length, but have {lengths}")
        count = lengths[0]

        def trip(scope: Scope, number: Operand, carried: list[Value]) -> Trip:
            items: list[Value]
            if isinstance(number, Tensor):
                items = [ops.gather(node.tensor(scope.from_outside(x)), number) for x in sources]
            else:
                items = [
                    picked(x, 0, int(number)) if count else np.zeros(x.shape[1:], numpy_dtype(x))
                    for x in sources
                ]
            outputs = scope.run(body, [*carried, *items])
            return Trip(np.array(True), outputs[:states], outputs[states:])

        results = _iterate(node, trip, count, list(values[:states]))
        placed = zip(
            results[states:], scan_output_axes or zeros, scan_output_directions or zeros, strict=False
        )
        scanned = [moved(_flipped(x, direction), 0, axis) for x, axis, direction in placed]
        return [*results[:states], *scanned]

    if node.opset > 8:
        return tuple(scan(inputs))
    lengths, *batches = inputs  # opset 8 has a batch axis in front of everything
    if lengths is not None:
        raise ValueError("`sequence_lens` is not supported")
    results = [scan([picked(x, 0, index) for x in batches]) for index in range(batches[0].shape[0])]
    return tuple(stacked(node, items, 0) for items in zip(*results, strict=True))
