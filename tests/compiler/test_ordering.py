"""Programs run in creation order, and those whose order is ambiguous are refused."""

import inspect

import pytest

import popxl
from popxl import ops
from popxl.errors import CoreError, InplaceAmbiguityError
from popxl.ops.var_updates import accumulate_, copy_var_update_
from tests.building import floats, spec, store, values


def increment(x: popxl.TensorByRef):
    x += 1


def call_increment(x):
    ops.call(popxl.gir().create_graph(increment, x), x)


# Each starts from x = [1, -2] and c = [3, 4], and gives what x holds at the end.
AMBIGUOUS = {
    "write, read": (lambda x, c: (copy_var_update_(x, c), store(x)), [3, 4]),
    "two additions": (lambda x, c: (increment(x), increment(x)), [3, 0]),
    "two equal writes": (lambda x, c: (ops.relu_(x), ops.relu_(x)), [1, 0]),
    "an unused read": (lambda x, c: (-x, ops.relu_(x)), [1, 0]),
    "through a view": (lambda x, c: (increment(ops.slice_(x, 1, 2)), store(x)), [1, -1]),
}
CLEAR = {
    "the write's result": (lambda x, c: store(copy_var_update_(x, c)), [3, 4]),
    "linked by data": (lambda x, c: ops.scaled_add_(x, x * c), [4, -10]),
    "linked by an update's operand": (lambda x, c: accumulate_(x, x * c), [4, -10]),
    "disjoint views": (lambda x, c: (increment(ops.slice_(x, 0, 1)), store(ops.slice_(x, 1, 2))), [2, -2]),
    "a view is no read": (lambda x, c: (x.T_, ops.relu_(x)), [1, 0]),
    "hidden writes": (lambda x, c: (call_increment(x), store(x), call_increment(x)), [3, 0]),
}


def final_value(ir, x):
    with popxl.Session(ir) as session:
        session.run()
        return session.get_tensor_data(x).tolist()


@pytest.mark.parametrize("way_out", ["in_sequence", "option"])
@pytest.mark.parametrize(("program", "expected"), AMBIGUOUS.values(), ids=AMBIGUOUS)
def test_ambiguous_programs_are_refused_and_otherwise_run_in_order(ir, program, expected, way_out):
    x, c = floats([1, -2], [3, 4])
    with popxl.in_sequence(way_out == "in_sequence"):
        program(x, c)
    if way_out == "option":
        with pytest.raises(InplaceAmbiguityError):
            popxl.Session(ir)
        ir.options.enableInplaceAmbiguityChecking = False
    assert final_value(ir, x) == expected


@pytest.mark.parametrize(("program", "expected"), CLEAR.values(), ids=CLEAR)
def test_clear_programs_need_no_sequence(ir, program, expected):
    x, c = floats([1, -2], [3, 4])
    program(x, c)
    assert final_value(ir, x) == expected


def test_the_error_names_the_tensor_both_lines_and_the_fix(ir):
    x, line = popxl.variable(1.0, name="weight"), inspect.currentframe().f_lineno
    with popxl.in_sequence():
        x += 1
    with popxl.in_sequence():
        ops.relu(x)
    with pytest.raises(CoreError, match=rf"(?s)weight.*py:{line + 2}\n.*py:{line + 4}\n.*in_sequence"):
        popxl.Session(ir)


def test_only_reachable_graphs_are_checked(ir):
    graph = ir.create_graph(lambda x: (ops.relu_(x), -x), spec())
    assert values(popxl.constant(1)) == [1]
    ops.call(graph, 1)
    with pytest.raises(InplaceAmbiguityError):
        popxl.Session(ir)


def test_returning_a_written_input_gives_its_new_value(ir):
    assert values(*ops.call(ir.create_graph(lambda x: increment(x) or x, spec()), 1)) == [2]


@pytest.mark.parametrize("write", [ops.add_, accumulate_])
def test_a_write_to_a_constant_or_a_repeating_view_runs_out_of_place(ordered_ir, write):
    c, (x, step) = popxl.constant([1.0, 2.0]), floats([1], [10, 20])
    assert values(write(c, step), c, write(ops.concat_([x, x]), step), x) == [[11, 22], [1, 2], [11, 21], [1]]
