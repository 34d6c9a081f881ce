"""A loop uses the rows of its tables in place, and packs its fixed factors once."""

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.compiler.programs import DATA, built, optimised, repeat, run, store

RNG = np.random.default_rng(0)


def kinds(body):
    return [[instruction.kind.name for instruction in function.body] for function in optimised(built(body))]


def running_totals(start, step, count, lag=0, initial=9.0):
    """Row `i - lag` of a new table gets the total so far of the rows `i` of x, which are doubled in place."""

    def trip(index, total, totals, x: popxl.TensorByRef):
        row = ops.dynamic_slice(x, index, [0], [1], True, zero_OOR=True)
        total = total + row
        ops.dynamic_update_(x, index, row * 2, [0], [1], True, skip_OOR=True)
        totals = ops.dynamic_update_(totals, index - lag, total, [0], [1], True, skip_OOR=True)
        return index + step, total, totals

    def body(x):
        first = start(x) if callable(start) else popxl.constant(start, popxl.int32)
        tables = popxl.constant(np.zeros((1, 4), np.float32)), x * 0 + initial, x
        store(repeat(trip, count, first, *tables)[2])

    return body


def expected_totals(start, step, count, lag=0, initial=9.0):
    x, totals, total = DATA.copy(), np.full_like(DATA, initial), 0
    for index in (start + step * trip for trip in range(count)):
        if 0 <= index < len(x):
            total = total + x[index]
            x[index] *= 2
        if 0 <= index - lag < len(x):
            totals[index - lag] = total
    return [totals, x]


@pytest.mark.parametrize(
    ("case", "lookups"),
    [
        ((0, 1, 3), 0),
        ((2, -1, 3), 0),
        ((0, 2, 2), 0),
        ((1, 0, 3), 0),
        ((1, 1, 2, 1), 0),
        ((0, 1, 3, 1), 1),  # the first total falls outside its table
        ((1, 1, 3), 3),
        ((1, -1, 3), 3),
    ],
)
def test_rows_are_used_in_place_if_all_lie_inside_the_table(case, lookups):
    body = running_totals(*case)
    assert sum("along_axis" in kind or "take" in kind for kind in kinds(body)[0]) == lookups
    for disabled in ([], ["loop_rows"]):
        np.testing.assert_equal(
            run(built(body), disabled=disabled, verify_passes=True), expected_totals(*case)
        )


def test_a_start_that_only_the_run_knows_is_looked_up():
    body = running_totals(lambda x: ops.cast(x[1, 1], popxl.int32), 1, 3)
    np.testing.assert_equal(run(built(body)), expected_totals(1, 1, 3))


@pytest.mark.parametrize("dtype", [popxl.float32, popxl.float16])
@pytest.mark.parametrize("is_written", [False, True])
def test_a_factor_is_packed_before_the_loop_unless_the_loop_writes_it(dtype, is_written):
    state, weights = RNG.integers(-1, 2, (2, 3, 70)), RNG.integers(-1, 2, (2, 70, 70))

    def trip(h, w: popxl.TensorByRef):
        h = ops.clip(h @ w[1].T + 1, -2, 2) @ w[0]
        if is_written:
            ops.var_updates.accumulator_scale_(w, -1.0)
        return ops.clip(h, -2, 2)

    def body(x):
        w = popxl.variable(weights, dtype)
        for _ in range(2):
            store(*repeat(trip, 4, popxl.constant(state, dtype), w))
            ops.var_updates.accumulator_scale_(w, -1.0)

    expected, w = [], weights
    for _ in range(2):
        h = state
        for _ in range(4):
            h = np.clip(np.clip(h @ w[1].T + 1, -2, 2) @ w[0], -2, 2)
            w = -w if is_written else w
        expected.append(h)
        w = -w
    assert kinds(body)[-1].count("pack_panels") == (0 if is_written else 4)
    np.testing.assert_equal(run(built(body), verify_passes=True)[:2], expected)
