"""Runs the cell of a recurrent layer over time, and back again for its gradient.

A cell is a chain of stages, each a product and then elementwise ops. The forward loop keeps every stage's sums and
states, so the backward loop repeats no product, and a weight's gradient is one product over all the steps.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from popxl import dtypes, ops
from popxl.context import get_ir, in_sequence
from popxl.editing import at_line, custom_op
from popxl.extending import SourceLine
from popxl.ops.composite import zeros_like
from popxl.tensor import Tensor, constant
from popxl.transforms import autodiff

Tensors = list[Tensor]
# Makes the next states from a stage's sums, the states, and the extras: a step of each sequence, then the parameters.
Update = Callable[[Tensor, Tensors, Tensors], Sequence[Tensor]]


class Stage(NamedTuple):
    """At each step, its sums are `inputs[time] + states[0] @ weight.T`. It may pass on more states than it takes."""

    inputs: Tensor
    weight: Tensor
    update: Update


def gate_inputs(
    sequence: Tensor, weight: Tensor, biases: Sequence[Tensor], resets_product: bool = False
) -> tuple[Tensor, Tensors]:
    """What all the steps add to their recurrent products. `biases` is empty, or the input's and the recurrent one.

    A GRU that `resets_product` must keep the input's share of its last gate apart, so that comes as a sequence.
    """
    product = sequence @ weight.T
    if not resets_product:
        return product + (biases[0] + biases[1]) if biases else product, []
    size = weight.shape[0] // 3
    gates, last = ops.split(product + biases[0] if biases else product, [2 * size, size], -1)
    inputs = ops.concat([gates, zeros_like(last)], -1)
    return inputs + biases[1] if biases else inputs, [last]


def run_cell(
    stages: Sequence[Stage],
    states: Sequence[Tensor],
    is_reversed: bool,
    sequences: Sequence[Tensor] = (),
    parameters: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensors]:
    """The first state after every step, and all the states after the last. Time is axis 0."""
    if not stages[0].inputs.shape[0]:
        return ops.init((0, *states[0].shape), states[0].dtype), list(states)
    line = stages[0].inputs.source
    tables = recurrence(list(stages), list(states), list(sequences), list(parameters), is_reversed, line)
    tables, last = tables[-len(states) :], 0 if is_reversed else -1
    return tables[0], [table[last] for table in tables]


class _Time(NamedTuple):
    """A loop's counter, by which it reads and writes rows of tables."""

    counter: Tensor

    def read(self, table: Tensor) -> Tensor:
        return ops.gather(table, self.counter, zero_OOR=True)

    def write(self, table: Tensor, row: Tensor) -> Tensor:
        return ops.dynamic_update_(table, self.counter, ops.unsqueeze(row, 0), [0], [1], True, skip_OOR=True)


def _loop(step: Callable[..., Tensors], count: int, is_reversed: bool, *groups: Tensors) -> Tensors:
    """Repeat `step(time, *groups)`, which returns the next values of the leading groups, as one list."""

    def time_step(time: Tensor, *tensors: Tensor) -> Tensors:
        rest = iter(tensors)
        inner = [list(itertools.islice(rest, len(group))) for group in groups]
        return [time + (-1 if is_reversed else 1), *step(_Time(time), *inner)]

    arguments = constant(count - 1 if is_reversed else 0, dtypes.int32), *itertools.chain(*groups)
    return list(ops.repeat(get_ir().create_graph(time_step, *arguments), count, *arguments)[1:])


def _table(count: int, row: Tensor) -> Tensor:
    return ops.init((count, *row.shape), row.dtype, init_type="undef")


@custom_op
def recurrence(
    stages: list[Stage],
    states: Tensors,
    sequences: Tensors,
    parameters: Tensors,
    is_reversed: bool,
    line: SourceLine,
) -> Tensors:
    """Tables over time: the sums of each stage, and then the states that each stage leaves."""
    count, rows = stages[0].inputs.shape[0], _rows_of(stages, states, sequences, parameters)

    def step(
        time: _Time,
        states: Tensors,
        sums: Tensors,
        tables: Tensors,
        weights: Tensors,
        sequences: Tensors,
        parameters: Tensors,
    ) -> Tensors:
        extras, totals, left = [*map(time.read, sequences), *parameters], [], []
        for stage, inputs, weight in zip(stages, sums, weights, strict=True):
            totals.append(time.read(inputs) + states[0] @ weight.T)
            states = list(stage.update(totals[-1], states, extras))
            left += states
        return [*states, *map(time.write, sums + tables, totals + left)]

    inputs, weights = [stage.inputs for stage in stages], [stage.weight for stage in stages]
    tables = [_table(count, row) for row in itertools.chain(*rows)]
    with at_line(*line):  # so that a profile names the model's line, and not the importer's caller
        results = _loop(step, count, is_reversed, states, inputs, tables, weights, sequences, parameters)
    return results[len(states) :]


def _rows_of(stages: list[Stage], states: Tensors, sequences: Tensors, parameters: Tensors) -> list[Tensors]:
    """Tensors that are shaped like the states that each stage leaves. Nothing reads them."""
    extras, rows = [*(t[0] for t in sequences), *parameters], [states]
    for stage in stages[:-1]:
        rows.append(list(stage.update(stage.inputs[0], rows[-1], extras)))
    return [*rows[1:], states]


def _through_update(
    update: Update, sums: Tensor, states: Tensors, extras: Tensors, seeds: Tensors
) -> list[Tensor | None]:
    """The gradients of an update's sums, states and extras."""

    def cell_update(sums: Tensor, states: Tensors, extras: Tensors) -> Sequence[Tensor]:
        return update(sums, states, extras)

    graph = get_ir().create_graph(cell_update, sums, states, extras)
    info = autodiff(graph, grads_required=filter(_is_smooth, graph.inputs), allow_unused=True)
    site = ops.call_with_info(graph, sums, states, extras)
    found = ops.call(info.graph, seeds, inputs_dict=info.inputs_dict(site))
    return list(map(dict(zip(info.outputs, found, strict=True)).get, graph.inputs))


def _is_smooth(t: Tensor) -> bool:
    return t.dtype is not dtypes.bool


def _is_zero(t: Tensor) -> bool:
    return t.producer is not None and t.producer.is_a(ops.init)


def _plus(t: Tensor, other: Tensor | None) -> Tensor:
    return t if other is None else t + other


@recurrence.gradient
def _(
    g: Sequence[Tensor],
    y: Sequence[Tensor],
    stages: list[Stage],
    states: Tensors,
    sequences: Tensors,
    parameters: Tensors,
    is_reversed: bool,
    line: SourceLine,
) -> dict[str, Sequence[object]]:
    count, depth = y[0].shape[0], len(stages)
    sizes = [len(row) for row in _rows_of(stages, states, sequences, parameters)]
    ends = list(itertools.accumulate(sizes, initial=depth))
    places = [
        range(*pair) for pair in itertools.pairwise(ends)
    ]  # in `y`, of the states that each stage leaves
    seeded = [place for place, seed in enumerate(g) if not _is_zero(seed)]
    # The first stage takes what the last one left a step earlier.
    earlier = [
        ops.concat([y[place][1:], first] if is_reversed else [first, y[place][:-1]])
        for place, first in zip(places[-1], (ops.unsqueeze(t, 0) for t in states), strict=True)
    ]
    taken = [earlier, *([y[place] for place in each] for each in places[:-1])]
    extra_rows = [*(t[0] for t in sequences), *parameters]
    smooth = [index for index, row in enumerate(extra_rows) if _is_smooth(row)]

    @in_sequence()  # a linear stage's gradient does not depend on the sums that it overwrites
    def step(
        time: _Time,
        by_states: Tensors,
        tables: Tensors,
        seeds: Tensors,
        weights: Tensors,
        sequences: Tensors,
        parameters: Tensors,
        *taken: Tensors,
    ) -> Tensors:
        extras, given = (
            [*map(time.read, sequences), *parameters],
            dict(zip(seeded, map(time.read, seeds), strict=True)),
        )
        by_sums: Tensors = []
        by_extras: dict[int, Tensor] = {}
        for at in reversed(range(depth)):
            before, total = list(map(time.read, taken[at])), time.read(tables[at])
            by_left = [_plus(t, given.get(place)) for t, place in zip(by_states, places[at], strict=True)]
            by_total, *found = _through_update(stages[at].update, total, before, extras, by_left)
            by_sums.insert(0, _plus(zeros_like(total) if by_total is None else by_total, given.get(at)))
            by_states = [zeros_like(t) if by is None else by for t, by in zip(before, found, strict=False)]
            by_states[0] = _plus(by_sums[0] @ weights[at], found[0])
            for index, by in enumerate(found[len(before) :]):
                if by is not None:
                    by_extras[index] = _plus(by, by_extras.get(index))
        rows = [by_extras[index] if index in by_extras else zeros_like(extras[index]) for index in smooth]
        return [*by_states, *map(time.write, tables, by_sums + rows)]

    # A step's gradients replace its sums, which are then in cache.
    tables = [*y[:depth], *(_table(count, extra_rows[index]) for index in smooth)]
    fixed = [g[place] for place in seeded], [stage.weight for stage in stages]
    carried = list(map(zeros_like, states)), tables
    results = _loop(step, count, not is_reversed, *carried, *fixed, sequences, parameters, *taken)
    by_states, tables = results[: len(states)], results[len(states) :]
    by_stages = [
        (by_sums, _as_rows(by_sums).T @ _as_rows(before[0]), None)
        for by_sums, before in zip(tables, taken, strict=False)
    ]
    by_extras = list(map(dict(zip(smooth, tables[depth:], strict=True)).get, range(len(extra_rows))))
    return {
        "stages": by_stages,
        "states": by_states,
        "sequences": by_extras[: len(sequences)],
        "parameters": by_extras[len(sequences) :],
    }


def _as_rows(table: Tensor) -> Tensor:
    return table.reshape((table.shape[0] * table.shape[1], table.shape[2]))
