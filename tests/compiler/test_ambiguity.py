"""Which unordered writes a Session refuses, and what the accepted programs compute."""

import inspect
import random

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.errors import InplaceAmbiguityError
from popxl.ops import var_updates
from tests.compiler.programs import DATA, built, call, load, run, store


def double(t: popxl.TensorByRef):
    ops.add_(t, t)


# Each is refused for the two lines that are marked.


def update_then_store(x):
    var_updates.copy_var_update_(x, load())  # clash
    store(x)


def add_then_use(x):
    x += 1  # clash
    store(x * 2)  # clash


def add_twice(x):
    x += 1  # clash
    x += 2  # clash


def two_writes_that_commute(x):
    ops.relu_(x)  # clash
    ops.relu_(x)  # clash


def unused_read(x):
    ops.exp(x)  # clash
    ops.relu_(x)  # clash


def write_through_a_view(x):
    ops.relu_(ops.slice_(x.T_, 1, 2))  # clash
    ops.exp(ops.slice_(x, 2, 3))  # clash


def write_through_a_concatenation(x):
    ops.relu_(ops.concat_([load(), x]))  # clash
    ops.exp(x)  # clash


def separate_sequences(x):
    with popxl.in_sequence():
        ops.relu_(x)  # clash
    with popxl.in_sequence():
        ops.exp(x)  # clash


def inside_a_callee(x):
    def callee(t):
        ops.relu_(t)  # clash
        return ops.exp(t)  # clash

    call(callee, x)


REFUSED = [
    update_then_store,
    add_then_use,
    add_twice,
    two_writes_that_commute,
    unused_read,
    write_through_a_view,
    write_through_a_concatenation,
    separate_sequences,
    inside_a_callee,
]


@pytest.mark.parametrize("body", REFUSED)
def test_refusal_names_both_lines_and_the_fix(body):
    with pytest.raises(InplaceAmbiguityError) as caught:
        popxl.Session(built(body, in_sequence=False))
    message, (lines, first) = str(caught.value), inspect.getsourcelines(body)
    for number, line in enumerate(lines, first):
        assert (f"{__file__}:{number}\n" in message) == ("# clash" in line)
    assert "written by" in message and "used by" in message
    assert "with popxl.in_sequence():" in message


@pytest.mark.parametrize("body", REFUSED)
def test_in_sequence_or_the_option_gives_creation_order(body):
    unchecked = built(body, in_sequence=False)
    unchecked.options.enableInplaceAmbiguityChecking = False
    np.testing.assert_equal(run(unchecked), run(built(body)))


def test_a_store_after_an_update_sees_the_new_value():
    def body(x):
        var_updates.copy_var_update_(x, load() + 1)
        store(x)

    np.testing.assert_equal(run(built(body)), [DATA + 1, DATA + 1])


def returning_the_target(t):
    t += 1
    return t


def uncalled_hazard(x):
    popxl.gir().create_graph(two_writes_that_commute, x)
    store(x)


def remote_round_trip(x):
    buffer = popxl.remote_buffer(x.shape, x.dtype)
    ops.remote_store(buffer, 0, x + 1)
    store(ops.remote_load(buffer, 0))


def interleaved_columns(x):
    for first in (0, 1):
        ops.add_(ops.slice_(x, first, 4, 2, axis=1), popxl.constant(first + 1.0))


# The program, then what it stores and leaves in x.
ACCEPTED = {
    "storing the update's result": (lambda x: store(ops.add_(x, load())), [2 * DATA, 2 * DATA]),
    "returning the target": (lambda x: store(*call(returning_the_target, x)), [DATA + 1, DATA]),
    "add_ of a function of the target": (lambda x: ops.add_(x, x * 2), [3 * DATA]),
    "scaled_add_ of one": (lambda x: ops.scaled_add_(x, x * 2, b=-1.0), [-DATA]),
    "accumulate_ of one": (lambda x: var_updates.accumulate_(x, x * 2), [3 * DATA]),
    "copy_var_update_ of one": (lambda x: var_updates.copy_var_update_(x, x * 2), [2 * DATA]),
    "a by-reference call beside a reader": (lambda x: (call(double, x), store(x)), [2 * DATA, 2 * DATA]),
    "two by-reference calls": (lambda x: (call(double, x), call(double, x)), [4 * DATA]),
    "a view beside a write": (lambda x: (x.T_, ops.relu_(x)), [DATA.clip(0)]),
    "a write to an update's other operand": (
        lambda x: (var_updates.accumulate_(load(), x), ops.relu_(x)),
        [DATA.clip(0)],
    ),
    "disjoint views": (interleaved_columns, [DATA + np.array([1, 2, 1, 2])]),
    "a hazard in an uncalled graph": (uncalled_hazard, [DATA, DATA]),
    "one remote entry": (remote_round_trip, [DATA + 1, DATA]),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_accepted_programs_run_in_creation_order(name):
    body, expected = ACCEPTED[name]
    np.testing.assert_equal(run(built(body, in_sequence=False)), expected)


def _is_ambiguous_by_brute_force(accesses):
    """Each access is (elements, writes, the earlier accesses that lead to it)."""
    return any(
        (writes or later_writes) and elements & later_elements and index not in ancestors
        for index, (elements, writes, _) in enumerate(accesses)
        for later_elements, later_writes, ancestors in accesses[index + 1 :]
    )


def _random_accesses(rng, x):
    views, accesses = [(x, np.arange(DATA.size).reshape(DATA.shape), set())], []
    for _ in range(rng.randint(2, 6)):
        t, elements, ancestors = rng.choice([rng.choice(views), views[-1]])
        if rng.random() < 0.6:
            start, step = rng.randrange(elements.shape[1]), rng.choice([1, 2, 3])
            t, elements = ops.slice_(t.T_, start, None, step), elements.T[start::step]
        writes = rng.random() < 0.5
        accesses.append((set(elements.flat), writes, ancestors))
        result = ops.relu_(t) if writes else ops.exp(t)
        if writes:
            views.append((result, elements, ancestors | {len(accesses) - 1}))
    return accesses


def test_the_check_agrees_with_comparing_every_pair():
    verdicts = []
    for seed in range(300):
        ir = popxl.Ir()
        with ir.main_graph:
            accesses = _random_accesses(random.Random(seed), popxl.variable(DATA))
        try:
            popxl.compiler.compile(ir)
            verdicts.append(False)
        except InplaceAmbiguityError:
            verdicts.append(True)
        assert verdicts[-1] == _is_ambiguous_by_brute_force(accesses), f"seed {seed}\n{ir.main_graph}"
    assert 50 < sum(verdicts) < 250
