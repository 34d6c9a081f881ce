"""Branches and loops. Short loops are unrolled, which lets folding see through them."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

import popxl
from popxl import Tensor, ops
from popxl.importers.axes import moved, reshaped
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.operators.sequences import stacked
from popxl.importers.onnx.operators.shapes import parts_of
from popxl.importers.onnx.problems import Blocked
from popxl.importers.onnx.registry import operator
from popxl.importers.onnx.scope import Scope
from popxl.importers.onnx.values import Operand, Value, items_of, numpy_dtype, picked, sliced
from popxl.utils import Array

_LONGEST_UNROLLED = 256  # a longer loop becomes a `repeat` if it can
MOST_UNROLLED = 10_000  # trips of a loop that cannot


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
    return graph, {inner: outer for outer, inner in scope.captured.items()}


@operator("If")
def _if(node: Node, condition: Operand, *, then_branch: Any, else_branch: Any) -> tuple[Value, ...]:
    if not isinstance(condition, Tensor):
        return tuple(node.scope.run(then_branch if condition.item() else else_branch, []))

    layouts = []  # for each branch and output, a sequence's length, or None for a tensor

    def traced(name: str, branch: onnx.GraphProto) -> Any:
        def fill(scope: Scope) -> list[Tensor]:
            outputs = scope.run(branch, [])
            layouts.append([len(x) if isinstance(x, list) else None for x in outputs])
            return [node.tensor(item) for x in outputs for item in items_of(x)]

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


def _guarded(node: Node, body: Body, number: Array, state: Sequence[Value]) -> list[Tensor]:
    """The next state, which is whether the loop still runs and then its carried values.

    A trip after the exit is skipped, not masked: it might index out of range, or send NaN to a gradient.
    """
    kept = [node.tensor(x) for x in state]

    def fill(inner: Scope) -> list[Tensor]:
        trip = body(inner, number, inner.from_outside(list(state[1:])))
        results = [node.tensor(trip.goes_on).reshape(()), *map(node.tensor, trip.carried)]
        for old, new in zip(kept, results, strict=True):
            if old.spec != new.spec:
                raise ValueError(
                    f"a carried value changes from {old.spec} to {new.spec} under a run-time condition"
                )
        return results

    def skipped(*values: Tensor) -> tuple[Tensor, ...]:
        return values

    graph, captured = _traced(node, "trip", fill)
    skip = popxl.gir().create_graph(skipped, *kept)
    return list(ops.conditional(kept[0], graph, skip, None, kept, captured))


def _are_operands(values: Sequence[Value]) -> bool:
    return all(isinstance(x, Tensor | np.ndarray | np.generic) for x in values)


# Takes the trip's number and a state, and gives the next state and the scanned values.
Step = Callable[[Scope, Tensor, list[Tensor]], tuple[list[Value], list[Value]]]


def _traced_alike(
    node: Node, fill: Callable[[Scope], list[Tensor]]
) -> tuple[popxl.Graph, dict[Tensor, Tensor]] | None:
    """As `_traced` for a loop's body, or None if its trips differ in more than values."""
    problems = dict(node.conversion.problems)
    try:
        return _traced(node, "loop_body", fill)
    except (Blocked, TypeError):  # the latter for a sequence
        node.conversion.problems.clear()
        node.conversion.problems.update(problems)
        return None


def _repeated(node: Node, step: Step, count: int, state: Sequence[Value]) -> list[Tensor] | None:
    """The last state and the scan outputs from a `repeat`, or None if the trips differ in more than values."""
    updates: list[tuple[Tensor, Tensor]] = []  # each input that is carried, and its next value

    def fill(scope: Scope) -> list[Tensor]:
        number, *old = (popxl.graph_input(**t.spec) for t in initial)
        scope.trip = number
        new, scanned = step(scope, number, old)
        updates.extend(zip([number, *old], [number + 1, *map(node.tensor, new)], strict=True))
        for t in map(node.tensor, scanned):
            table = popxl.graph_input((count, *t.shape), t.dtype)
            at = ops.cast(number, popxl.uint32).reshape((1,))
            updates.append((table, ops.dynamic_update_(table, at, ops.unsqueeze(t, 0), [0], [1], True)))
        if any(a.spec != b.spec for a, b in updates):
            raise Blocked
        return []

    if not _are_operands(state):
        return None
    initial = [popxl.constant(0, popxl.int32), *map(node.tensor, state)]
    if (traced := _traced_alike(node, fill)) is None:
        return None
    graph, captured = traced
    initial += [ops.init(table.shape, table.dtype) for table, _ in updates[len(initial) :]]
    arguments = {inner: outer for (inner, _), outer in zip(updates, initial, strict=True)}
    site = ops.repeat_with_info(graph, count, inputs_dict=arguments | captured)
    for _, update in updates:
        graph.add_output(update)
    return [site.carry(inner, update) for inner, update in updates][1:]


def _until_exit(node: Node, body: Body, numbers: range, carried: list[Value]) -> list[Tensor] | None:
    """The last carried values of a loop that ends by its data, or None if its trips are not alike."""

    def fill(scope: Scope) -> list[Tensor]:
        _, number, *given = (popxl.graph_input(**t.spec) for t in initial)
        scope.trip = number
        trip = body(scope, number, list(given))
        goes_on, results = node.tensor(trip.goes_on).reshape(()), list(map(node.tensor, trip.carried))
        if [t.spec for t in results] != [t.spec for t in given]:
            raise Blocked
        if numbers.stop < 2**31:
            goes_on = ops.logical_and(
                goes_on, ops.greater(popxl.constant(numbers.stop - 1, popxl.int32), number)
            )
        return [goes_on, number + 1, *results]

    def goes_on(flag: Tensor) -> Tensor:
        return flag

    if not _are_operands(carried):
        return None
    initial = [popxl.constant(True), popxl.constant(numbers.start, popxl.int32), *map(node.tensor, carried)]
    if (traced := _traced_alike(node, fill)) is None:
        return None
    condition = popxl.gir().create_graph(goes_on, initial[0])
    return list(ops.while_loop(condition, traced[0], *initial, inputs_dict=traced[1])[2:])


def _check_unrollable(count: int) -> None:
    if count > MOST_UNROLLED:
        raise ValueError(f"it must be unrolled, but has more than {MOST_UNROLLED} trips")


def _unrolled(node: Node, body: Body, count: int, carried: list[Value]) -> list[Value]:
    """As `_iterate`, with a copy of the body for each trip for as long as the condition is known."""
    scans = []
    for number in range(count):
        _check_unrollable(number + 1)
        given = carried
        goes_on, carried, scanned = body(node.scope, np.array(number, np.int64), given)
        scans.append(scanned)
        if isinstance(goes_on, Tensor):
            if scanned:
                raise ValueError("its condition is known only at run time, so it can have no scan outputs")
            if (results := _until_exit(node, body, range(number, count), given)) is not None:
                return list(results)
            _check_unrollable(count)
            state = [goes_on.reshape(()), *carried]
            for later in range(number + 1, count):
                state = _guarded(node, body, np.array(later, np.int64), state)
            return state[1:]
        if not goes_on.item():
            break
    return [*carried, *(stacked(node, items, 0) for items in zip(*scans, strict=True))]


def _iterate(node: Node, body: Body, count: int, carried: list[Value]) -> list[Value]:
    """The last carried values, and then each scan output with its trips along axis 0."""

    def step(scope: Scope, number: Tensor, old: list[Tensor]) -> tuple[list[Value], list[Value]]:
        trip = body(scope, number, list(old))
        if isinstance(trip.goes_on, Tensor) or not trip.goes_on.item():
            raise Blocked
        return trip.carried, trip.scanned

    is_long = _LONGEST_UNROLLED < count < 2**31 - 1
    if is_long and (results := _repeated(node, step, count, carried)) is not None:
        return list(results)
    if count > 0:
        return _unrolled(node, body, count, carried)
    if node.output_count <= len(carried):
        return carried
    # With no trips, the body still gives the scan outputs their types.
    statistics = dict(node.conversion.statistics)
    scanned = body(node.scope, np.array(0, np.int64), carried).scanned
    node.conversion.statistics = statistics
    return [*carried, *(np.zeros((0, *x.shape), numpy_dtype(x)) for x in scanned)]


@operator("Loop")
def _loop(
    node: Node, trips: Array | None = None, condition: Array | None = None, *initial: Value, body: Any
) -> tuple[Value, ...]:
    if trips is None and condition is None:
        raise ValueError("it has neither a trip count nor a condition, so it never ends")

    def trip(scope: Scope, number: Operand, carried: list[Value]) -> Trip:
        number = ops.cast(number, popxl.int64) if isinstance(number, Tensor) else number
        goes_on, *outputs = scope.run(body, [number, np.array(True), *carried])
        goes_on = np.array(True) if condition is None else goes_on
        return Trip(goes_on, outputs[: len(initial)], outputs[len(initial) :])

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
    zeros = itertools.repeat(0)
    input_axes, input_directions = scan_input_axes or zeros, scan_input_directions or directions or zeros
    output_axes, output_directions = scan_output_axes or zeros, scan_output_directions or zeros

    def scan(values: Sequence[Operand]) -> list[Value]:
        states = len(values) - num_scan_inputs
        oriented = zip(values[states:], input_axes, input_directions, strict=False)
        sources = [_flipped(moved(x, axis, 0), direction) for x, axis, direction in oriented]
        lengths = [x.shape[0] for x in sources]
        if len(set(lengths)) != 1:
            raise ValueError(f"its scan inputs must have one length, but have {lengths}")
        count = lengths[0]
        # The gradient of one split is one concat, where that of each slice would be as large as the source.
        rows = functools.cache(lambda: [parts_of(x, [1] * count, 0) for x in sources])

        def trip(scope: Scope, number: Operand, carried: list[Value]) -> Trip:
            items: list[Value]
            if isinstance(number, Tensor):
                items = [
                    ops.gather(node.tensor(scope.from_outside(x)), number, zero_OOR=True) for x in sources
                ]
            elif count:
                items = [reshaped(each[int(number)], each[0].shape[1:]) for each in rows()]
            else:
                items = [np.zeros(x.shape[1:], numpy_dtype(x)) for x in sources]
            outputs = scope.run(body, [*carried, *items])
            return Trip(np.array(True), outputs[:states], outputs[states:])

        results = _iterate(node, trip, count, list(values[:states]))
        placed = zip(results[states:], output_axes, output_directions, strict=False)
        scanned = [moved(_flipped(x, direction), 0, axis) for x, axis, direction in placed]
        return [*results[:states], *scanned]

    if node.opset > 8:
        return tuple(scan(inputs))
    lengths, *batches = inputs  # opset 8 has a batch axis in front of everything
    if lengths is not None:
        raise ValueError("`sequence_lens` is not supported")
    results = [scan([picked(x, 0, index) for x in batches]) for index in range(batches[0].shape[0])]
    return tuple(stacked(node, items, 0) for items in zip(*results, strict=True))
