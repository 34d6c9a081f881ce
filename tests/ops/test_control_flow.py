"""What is particular to each of call, repeat and conditional."""

import numpy as np
import pytest

import popxl
from popxl import TensorByRef, ops
from popxl.errors import CoreError
from tests.building import floats, refused, spec, store, values

pytestmark = pytest.mark.usefixtures("ordered_ir")

S = spec()


def test_a_call_always_returns_a_tuple(ir):
    assert ops.call(ir.create_empty_graph()) == ()
    assert type(ops.call(ir.create_graph(ops.relu, S), 1)) is tuple


def test_the_window_on_a_call(ir):
    graph = ir.create_graph(lambda a, b: (b, *[-a] * 2), S, S)
    (a, b), (x, stranger) = graph.inputs, floats(1, 2)
    info = ops.call_with_info(graph, x, x)
    assert (info.called_graph, info.inputs, info.parent_input(1)) == (graph, (x, x), x)
    assert (info.graph_to_parent(b), info.graph_to_parent(graph.outputs[2])) == (x, info.parent_output(1))
    assert info.parent_to_graph(x) is a
    for direction in ("graph_to_parent", "parent_to_graph"):
        assert [getattr(info, f"{direction}_{side}_index")(9) for side in ("input", "output")] == [9, 9]
    for lookup, argument, error in [
        (info.parent_input, 2, IndexError),
        (info.parent_input, -1, IndexError),
        (info.parent_output, 3, IndexError),
        (info.graph_to_parent, x, ValueError),
        (info.parent_to_graph, stranger, ValueError),
        (info.parent_to_graph, info.outputs[0], ValueError),
    ]:
        with refused(error):
            lookup(argument)


def test_only_calls_gain_an_output_that_is_added_later(ir):
    graph, cond = ir.create_graph(lambda a, b: -a, S, S), popxl.constant(True)
    sites = [
        ops.call_with_info(graph, 1, 2),
        ops.repeat_with_info(graph, 2, 1, 2),
        ops.conditional_with_info(cond, graph, graph, [1, 2], [1, 2]),
    ]
    with graph:
        popxl.graph_output(graph.inputs[1] * 4)
    assert [values(*site.outputs) for site in sites] == [[-1, 8], [1], [-1]]


@pytest.mark.parametrize(("count", "expected"), [(0, [1, 2]), (1, [2, 11]), (np.int64(3), [12, 21])])
def test_carried_values_move_all_at_once(ir, count, expected):
    x, y, step = floats(1, 2, 10)
    results = ops.repeat(ir.create_graph(lambda a, b, step: (b, a + step), S, S, S), count, x, y, step)
    x += 100
    assert values(*results) == expected


def test_writes_inside_a_loop(ir):
    def body(carried: TensorByRef, lost, kept: TensorByRef):
        lost += 1
        kept += lost
        carried += 1
        return carried * 10

    carried, lost, kept = floats(0, 1, 0)
    (result,) = ops.repeat(ir.create_graph(body, S, S, S), 3, carried, lost, kept)
    assert values(result, carried, lost, kept) == [1110, 111, 1, 6]


def returned_after_its_write(x: TensorByRef):
    x += 1
    return x


def copied_before_its_write(x: TensorByRef):
    before = ops.identity(x)
    x += 1
    return before


def returned_reversed(x: TensorByRef):
    x += [1, 0]
    return ops.slice_(x, step=-1)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("make", [popxl.variable, popxl.constant])
@pytest.mark.parametrize(
    ("body", "result", "left"),
    [
        (returned_after_its_write, [3, 13], [3, 13]),
        (copied_before_its_write, [0, 10], [1, 11]),
        (returned_reversed, [11, 2], [2, 11]),
    ],
)
def test_a_carried_input_that_is_by_reference(ir, body, result, left, make, nested):
    def outer(x: TensorByRef):
        return ops.call(ir.create_graph(body, x), x)

    x = make([0, 10])
    found = values(*ops.repeat(ir.create_graph(outer if nested else body, x), 3, x), x)
    assert found == [result, left if make is popxl.variable else [0, 10]]


def test_a_loop_may_take_one_tensor_twice_and_carry_one_output_twice(ir):
    (x,) = floats(1)
    assert values(*ops.repeat(ir.create_graph(lambda a, b: [a + b] * 2, S, S), 3, x, x)) == [8, 8]


def test_init_is_zero_at_each_execution(ir):
    def body(total):
        scratch = ops.init((), popxl.float32)
        scratch += 1
        return total + scratch

    assert values(*ops.repeat(ir.create_graph(body, S), 3, 0)) == [3]


@pytest.mark.parametrize(
    ("body", "count", "error"),
    [
        (lambda x: x, -1, ValueError),
        (lambda x: x, 2**70, ValueError),
        (lambda x: x, 2.0, TypeError),
        (lambda x: (x, x), 2, ValueError),
        (lambda x: x.reshape((1,)), 2, CoreError),
        (lambda x: ops.cast(x, popxl.int32), 2, CoreError),
    ],
)
def test_loops_that_are_refused(ir, body, count, error):
    with refused(error):
        ops.repeat(ir.create_graph(body, S), count, 1)


def test_the_window_on_a_repeat_describes_a_wrapper(ir):
    body, (x, y) = ir.create_graph(lambda a, b: a + b, S, S), floats(1, 2)
    info = ops.repeat_with_info(body, 2, x, y)
    wrapper, (result,) = info.called_graph, info.outputs
    assert [t.dtype.name for t in wrapper.inputs] == ["int32", "bool", "float32", "float32"]
    assert [t.dtype.name for t in wrapper.outputs] == ["bool", "float32"]
    assert (info.called_graph, wrapper.called_graphs, info.body) == (wrapper, (body,), body)
    assert info.inputs == (info.parent_input(2), info.parent_input(3)) == (x, y)
    assert (info.graph_to_parent_output_index(1), info.parent_to_graph_output_index(0)) == (0, 1)
    assert (info.graph_to_parent_input_index(3), info.parent_to_graph(y)) == (3, wrapper.inputs[3])
    inner = (wrapper.inputs[3], body.inputs[1], wrapper.outputs[1], body.outputs[0])
    assert [info.graph_to_parent(t) for t in inner] == [y, y, result, result]
    for index in (0, 1, 4):
        with refused(IndexError):
            info.parent_input(index)


def test_a_loop_can_be_given_another_carried_value(ir):
    body = ir.create_graph(lambda a, step: a + step, S, S)
    info = ops.repeat_with_info(body, 3, 0, 1)
    with body:
        total = popxl.graph_input(**S)
        grown = total + body.outputs[0]
    with refused(ValueError, "bound input"):
        info.carry(total, grown)
    info.bind_input(total, 100)
    with refused(ValueError, "graph_output"):
        info.carry(total, grown)
    body.add_output(grown)
    assert values(info.carry(total, grown), info.outputs[0]) == [106, 3]


def test_each_replica_takes_its_own_branch_and_only_that_one_writes(ir):
    def add(x: TensorByRef, step):
        x += step
        return step

    ir.replication_factor = 2
    source, (x,) = popxl.h2d_stream((1,), popxl.bool), floats(1)
    then_branch, else_branch = ir.create_graph(add, S, S), ir.create_graph(lambda: popxl.constant(7.0))
    (result,) = ops.conditional(ops.host_load(source), then_branch, else_branch, [x, 5])
    sinks = store(result), store(x)
    with popxl.Session(ir) as session:
        outputs = session.run({source: [[True], [False]]})
    assert [outputs[sink].tolist() for sink in sinks] == [[5, 7], [6, 1]]


@pytest.mark.parametrize("wrap", [np.array, popxl.constant, lambda data: iter([data])])
def test_a_branch_may_be_given_a_lone_argument(ir, wrap):
    graph = ir.create_graph(ops.negate, spec(2))
    results = ops.conditional(popxl.constant(True), graph, graph, wrap(np.ones(2)), wrap(np.zeros(2)))
    assert values(*results) == [[-1, -1]]


@pytest.mark.parametrize(
    ("cond", "other", "error"),
    [
        (lambda: True, lambda x: x, TypeError),
        (lambda: popxl.constant(1), lambda x: x, CoreError),
        (lambda: popxl.constant([True, True]), lambda x: x, CoreError),
        (lambda: popxl.constant(True), lambda x: (x, x), ValueError),
        (lambda: popxl.constant(True), lambda x: x.reshape((1,)), CoreError),
    ],
)
def test_conditionals_that_are_refused(ir, cond, other, error):
    with refused(error):
        ops.conditional(cond(), ir.create_graph(ops.relu, S), ir.create_graph(other, S), [1], [1])


def test_the_window_on_a_conditional(ir):
    left, right = ir.create_graph(ops.add, S, S), ir.create_graph(ops.sub, S, S)
    cond, (x, y, z) = popxl.constant(True), floats(1, 2, 3)
    info = ops.conditional_with_info(cond, left, right, [x, y], [y, z])
    assert (info.called_graph, info.inputs) == ((left, right), (cond, x, y, y, z))
    assert [info.graph_to_parent_input_index(1, then_branch=flag) for flag in (True, False)] == [2, 4]
    assert [info.parent_to_graph_input_index(i) for i in (1, 2, 3, 4)] == [0, 1, 0, 1]
    assert [info.is_parent_index_in_then_branch(i) for i in (2, 3)] == [True, False]
    assert (info.graph_to_parent_output_index(0, False), info.parent_to_graph_output_index(0)) == (0, 0)
    assert (info.parent_to_graph(y), info.parent_to_graph(z)) == (left.inputs[1], right.inputs[1])
    assert [info.graph_to_parent(t) for t in (right.inputs[0], *right.outputs)] == [y, *info.outputs]
    for lookup, index in [
        (info.parent_to_graph_input_index, 0),
        (info.is_parent_index_in_then_branch, 5),
        (info.graph_to_parent_input_index, 2),
        (info.graph_to_parent_output_index, 1),
        (info.parent_to_graph_output_index, -1),
    ]:
        with refused(IndexError):
            lookup(index)
