"""Views, by-reference arguments, stashes and loop-carried values cost no copy unless a hazard needs one."""

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.compiler.programs import DATA, built, call, kinds, load, optimised, repeat, run, store


def increment(t: popxl.TensorByRef):
    t += 1


def increment_below(t: popxl.TensorByRef):
    call(increment, t)


def increment_each(*ts: popxl.TensorByRef):
    for t in ts:
        t += 1


FREE = {
    "views": lambda x: store(ops.exp(ops.slice_(x.reshape_((2, 6)).T_, 1, 5, 2))),
    "copying forms of views": lambda x: store(ops.exp(x.reshape((2, 6)).T[1:5:2].detach())),
    "a transposed factor": lambda x: store(x @ load().T),
    "a write through a view": lambda x: ops.relu_(ops.slice_(x.T_, 1, 3)),
    "an update from a computed value": lambda x: ops.var_updates.copy_var_update_(x, x * 2),
    "by-value arguments and results": lambda x: store(*call(ops.exp, x)),
    "a by-value argument that is written last": lambda x: store(*call(lambda t: -ops.relu_(t), x + 1)),
    "a by-reference argument": lambda x: call(increment_below, x),
    "by-reference rows": lambda x: call(increment_each, *(ops.slice_(x, i, i + 1) for i in range(3))),
    "a by-reference input of a loop": lambda x: repeat(increment_below, 3, x),
    "a carried value": lambda x: store(*repeat(lambda t, w: t * w, 3, x + 1, x)),
    "a carried value written in place": lambda x: store(*repeat(ops.relu_, 3, x + 1)),
    "a carry that passes through": lambda x: store(repeat(lambda t, u: (t + u, u), 3, x + 1, x + 2)[0]),
}


@pytest.mark.parametrize("name", FREE)
def test_the_engine_copies_nothing(name):
    instructions = [instruction for function in optimised(built(FREE[name])) for instruction in function.body]
    assert instructions
    for instruction in instructions:
        assert instruction.kind.name != "copy"
        if program := instruction.attributes.get("program"):
            assert min(program.results) >= program.inputs, "a map stores one of its inputs"


def test_a_stash_passed_by_reference_is_never_copied():
    def push_and_pop(t, stash: popxl.TensorByRef, counter: popxl.TensorByRef):
        ops.dynamic_update_(stash, counter, t, [0], [1], True)
        ops.increment_mod_(counter, 1, 5)
        return ops.dynamic_slice(stash, counter, [0], [1], True).reshape(t.shape)

    def step(t, stash: popxl.TensorByRef, counter: popxl.TensorByRef):
        return call(push_and_pop, t, stash, counter)

    def body(x):
        stash, counter = popxl.variable(np.zeros((5, *DATA.shape))), popxl.variable([0], popxl.uint32)
        store(*repeat(step, 7, x, stash, counter))

    views = [view for f in optimised(built(body)) for instruction in f.body for view in instruction.operands]
    assert {view.buffer.role for view in views if view.buffer.size > DATA.size} == {"variable", "parameter"}


def test_nested_concatenations_move_each_element_once():
    def body(x):
        joined = x
        for _ in range(40):
            joined = ops.concat_([joined, x])
        store(joined)

    (main,) = optimised(built(body))
    assert sum(i.operands[-1].size for i in main.body if i.kind.name != "host_store") == 41 * DATA.size
    np.testing.assert_equal(run(built(body))[0], np.tile(DATA, (41, 1)))


def test_a_copy_stays_if_its_source_is_written_meanwhile():
    def body(x):
        before = x.T
        ops.relu_(x)
        store(before)

    assert "copy" in kinds(built(body))[-1]
    np.testing.assert_equal(run(built(body)), [DATA.T, DATA.clip(0)])


@pytest.mark.parametrize("columns", [4, 100])
def test_interleaved_by_reference_arguments_are_written_back_in_order(columns):
    def add_positions(*ts: popxl.TensorByRef):
        for position, t in enumerate(ts):
            t += position

    def body(x):
        table = ops.init((2, columns), popxl.float32)
        call(add_positions, *(ops.slice_(table, i, i + 1, axis=1) for i in [*range(columns), 1]))
        store(table)

    np.testing.assert_equal(run(built(body))[0], [[0, columns, *range(2, columns)]] * 2)


@pytest.mark.parametrize("write", [lambda t: ops.add_(t, popxl.constant(1.0)), lambda t: call(increment, t)])
@pytest.mark.parametrize("rows", [0, 3])
def test_an_empty_constant_does_not_stop_a_write_through_a_concatenation(write, rows):
    def body(x):
        write(ops.concat_([popxl.constant(np.zeros((0, 4))), ops.slice_(x, 0, rows)]))

    np.testing.assert_equal(run(built(body), verify_passes=True), [DATA + (rows > 0)])
