"""Runs the cell of a recurrent layer over time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from popxl import dtypes, ops
from popxl.context import get_ir
from popxl.tensor import Tensor, constant

Tensors = list[Tensor]
# Takes one time step of each sequence, the states and the weights. Of the next states, the first is the output.
Cell = Callable[[Tensors, Tensors, Tensors], Sequence[Tensor]]


def run_cell(
    cell: Cell,
    sequences: Tensors,
    states: Tensors,
    weights: Tensors,
    is_reversed: bool,
    is_unrolled: bool = False,
) -> tuple[Tensor, Tensors]:
    """The output of every step, and the last states. Time is axis 0.

    It is one loop whatever the length. Unrolled, it is a call for each step, whose gradient recomputes nothing.
    """
    count = sequences[0].shape[0]
    if is_unrolled:
        return _unrolled(cell, sequences, states, weights, range(count)[:: -1 if is_reversed else 1])

    def time_step(
        time: Tensor, outputs: Tensor, states: Tensors, sequences: Tensors, weights: Tensors
    ) -> Tensors:
        states = list(cell([ops.gather(t, time, zero_OOR=True) for t in sequences], states, weights))
        row = ops.unsqueeze(states[0], 0)
        outputs = ops.dynamic_update_(outputs, time, row, [0], [1], True, skip_OOR=True)
        return [time + (-1 if is_reversed else 1), outputs, *states]

    first = constant(count - 1 if is_reversed else 0, dtypes.int32)
    arguments = first, ops.init((count, *states[0].shape), states[0].dtype), states, sequences, weights
    _, outputs, *last = ops.repeat(get_ir().create_graph(time_step, *arguments), count, *arguments)
    return outputs, last


def _unrolled(
    cell: Cell, sequences: Tensors, states: Tensors, weights: Tensors, times: range
) -> tuple[Tensor, Tensors]:
    def time_step(rows: Tensors, states: Tensors, weights: Tensors) -> Sequence[Tensor]:
        return cell([t.reshape(t.shape[1:]) for t in rows], states, weights)

    rows = [list(each) for each in zip(*(ops.split(t, len(times)) for t in sequences), strict=True)]
    graph, outputs = get_ir().create_graph(time_step, rows[0], states, weights), {}
    for time in times:
        states = list(ops.call(graph, rows[time], states, weights))
        outputs[time] = states[0]
    return ops.stack([outputs[time] for time in sorted(times)]), states
