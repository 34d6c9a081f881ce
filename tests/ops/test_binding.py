"""What calls, repeats and conditionals share: how arguments reach a graph, and how writes come back."""

import numpy as np
import pytest

import popxl
from popxl import TensorByRef, ops
from popxl.errors import CoreError
from tests.building import floats, refused, spec, values

pytestmark = pytest.mark.usefixtures("ordered_ir")


def call(graph, *inputs, inputs_dict=None, **options):
    return ops.call_with_info(graph, *inputs, inputs_dict=inputs_dict, **options)


def repeat(graph, *inputs, inputs_dict=None, **options):
    return ops.repeat_with_info(graph, 1, *inputs, inputs_dict=inputs_dict, **options)


def branch(graph, *inputs, inputs_dict=None, **options):
    cond = popxl.constant(False)
    return ops.conditional_with_info(cond, graph, graph, inputs, inputs, inputs_dict, inputs_dict, **options)


@pytest.fixture(params=[call, repeat, branch])
def site(request):
    return request.param


@pytest.fixture
def subtract(ir):
    return ir.create_graph(lambda a, b: a - b, spec(2), spec(2))


@pytest.mark.parametrize(
    "arguments",
    [
        lambda x, y, a, b: ([x, y], None),
        lambda x, y, a, b: ([[x, y]], None),
        lambda x, y, a, b: ([(x,), [], [y]], None),
        lambda x, y, a, b: ([x], {b: y}),
        lambda x, y, a, b: ([], {b: [1, 2], a: x}),
        lambda x, y, a, b: ([np.array([5, 7]), y], None),
        lambda x, y, a, b: ([np.array([[5, 7], [1, 2]])], None),
        lambda x, y, a, b: ([[[5, 7], y]], None),
    ],
)
def test_ways_to_give_arguments(site, subtract, arguments):
    positional, by_input = arguments(*floats([5, 7], [1, 2]), *subtract.inputs)
    assert values(*site(subtract, *positional, inputs_dict=by_input).outputs) == [[4, 5]]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (lambda x, a, b: ([x, x, x], None), ValueError),
        (lambda x, a, b: ([x], None), ValueError),
        (lambda x, a, b: ([x, x], {a: x}), ValueError),
        (lambda x, a, b: ([x, x], {x: x}), ValueError),
        (lambda x, a, b: ([x], {"b": x}), ValueError),
        (lambda x, a, b: ([x, b], None), ValueError),
        (lambda x, a, b: ([x, None], None), TypeError),
        (lambda x, a, b: ([x, "12"], None), TypeError),
        (lambda x, a, b: ([x], [x]), TypeError),
        (lambda x, a, b: ([x, 1.0], None), CoreError),
        (lambda x, a, b: ([x, popxl.constant([1, 2])], None), CoreError),
        (lambda x, a, b: ([x, ops.init((2,), popxl.float32, meta_shape=(4,))], None), CoreError),
    ],
)
def test_arguments_that_are_refused(site, subtract, arguments, error):
    positional, by_input = arguments(*floats([5, 7]), *subtract.inputs)
    with refused(error):
        site(subtract, *positional, inputs_dict=by_input)
    assert subtract.call_sites == ()


def test_graphs_that_cannot_be_run(ir, site):
    for graph, error in [
        (print, TypeError),
        (popxl.Ir().create_empty_graph(), ValueError),
        (popxl.gcg(), CoreError),
    ]:
        with refused(error):
            site(graph)
    first, second = ir.create_empty_graph(), ir.create_empty_graph()
    for caller, callee in [(first, second), (second, first), (ir.main_graph, first)]:
        with caller:
            site(callee)
    with refused(CoreError, "recursive"):
        popxl.Session(ir)


def test_an_incomplete_site_cannot_run_until_it_is_bound(ir, site, subtract):
    (x,) = floats([5, 7])
    info = site(subtract, inputs_dict={subtract.inputs[1]: x}, check_inputs=False)
    with refused(CoreError, "no argument for its inputs a"):
        popxl.Session(ir)
    with popxl.in_sequence("pass"):
        info.bind_input(subtract.inputs[0], x * 3)
    with refused(ValueError, "twice"):
        info.bind_input(subtract.inputs[0], x)
    assert values(*info.outputs) == [[10, 14]]


def test_a_site_runs_the_graphs_final_contents(site, subtract):
    (x,) = floats([5, 7])
    info = site(subtract, x, x)
    with subtract:
        ops.add_(subtract.outputs[0], popxl.constant(1.0))
        counter = popxl.graph_input((), popxl.float32)
        counter += 2
    (count,) = floats(1)
    info.bind_input(counter, count, modified=True)
    assert values(*info.outputs, count) == [[1, 1], 3]


def by_value(x):
    x += 1
    return x


def by_reference(x: TensorByRef):
    return by_value(x)


@pytest.mark.parametrize(
    ("fn", "marked", "after"), [(by_value, False, 1), (by_value, True, 2), (by_reference, False, 2)]
)
def test_writes_come_back_only_by_reference(ir, site, fn, marked, after):
    x, other = floats(1, 1)
    graph = ir.create_graph(fn, x)
    info = site(graph, x)
    site(graph, other)
    if marked:
        info.set_parent_input_modified(x, infer_modified_regions=True)
    assert values(x, other, *info.outputs) == [after, 2 if fn is by_reference else 1, 2]
    with refused(CoreError, "not an argument"):
        info.set_parent_input_modified(other)


@pytest.mark.parametrize(("annotation", "after"), [(popxl.Tensor, 1), (TensorByRef, 2)])
def test_write_back_goes_one_level_up(ir, site, annotation, after):
    def outer(x: annotation):
        site(ir.create_graph(by_reference, x), x)

    (x,) = floats(1)
    site(ir.create_graph(outer, x), x)
    assert values(x) == [after]


def test_a_view_passed_by_reference_writes_through(ir, site):
    (x,) = floats([[0, 1], [2, 3]])
    view = ops.slice_(x.T_.flatten_(), 0, 3)
    site(ir.create_graph(by_reference, view), view)
    assert values(x) == [[[1, 2], [3, 3]]]


def test_an_output_is_a_copy_even_of_an_input_or_of_another_output(ir, site):
    def fn(a: TensorByRef, b, c):
        return a, a, b.reshape_((1,))

    x, y = floats([1], [5])
    first, second, third = site(ir.create_graph(fn, x, y, y), x, y, y).outputs
    first += 10
    x += 100
    y += 100
    assert values(first, second, third, x) == [[11], [1], [5], [101]]


def test_a_tensor_passed_twice_is_copied_twice_and_written_back_in_input_order(ir, site):
    def fn(a: TensorByRef, b: TensorByRef, c):
        b += 10
        a += 1
        return a + c

    (x,) = floats(1)
    assert values(*site(ir.create_graph(fn, x, x, x), x, x, x).outputs, x) == [3, 11]


def test_a_site_with_an_effect_at_any_depth_runs_although_its_results_are_unused(ir, site):
    sink = popxl.d2h_stream((), popxl.float32)
    inner = ir.create_graph(lambda x: ops.host_store(sink, x), spec())
    site(ir.create_graph(lambda x: site(inner, x).outputs, spec()), 4)
    with popxl.Session(ir) as session:
        assert session.run() == {sink: 4}
