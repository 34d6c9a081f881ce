"""Updates that can never be seen."""

import operator

import numpy as np
import pytest

import popxl
import popxl_addons as addons
from popxl import TensorByRef, ops
from popxl.errors import CoreError
from popxl_addons.layers import BatchNorm
from tests.building import floats, spec, values

pytestmark = pytest.mark.filterwarnings("error:.* is lost:RuntimeWarning")

HERE = r"at \S*test_lost_writes\.py:\d+ is lost"


def graph_of(function, *arguments):
    return popxl.gir().create_graph(function, *arguments)


def bump(t: TensorByRef):
    t += 1


def bump_a_copy(t):
    t += 1


def pass_on(t: TensorByRef):
    ops.call(graph_of(bump, t), t)


def pass_a_copy_on(t):
    pass_on(t)


SITES = {
    "call": lambda f, t: ops.call(graph_of(f, t), t),
    "repeat": lambda f, t: ops.repeat(graph_of(f, t), 3, t),
    "conditional": lambda f, t: ops.conditional(
        popxl.constant(True), graph_of(f, t), graph_of(lambda: None), [t]
    ),
}
WRITES = {
    "directly": bump,
    "twice": lambda t: ops.relu_(ops.exp_(t)),
    "view": lambda t: bump(ops.slice_(t, 0, 1)),
    "update": lambda t: ops.var_updates.copy_var_update_(t, t * 2),
    "nested": lambda t: SITES["call"](pass_on, t),
    **{name: lambda t, site=site: site(bump, t) for name, site in SITES.items()},
}
TARGETS = {
    "a constant": lambda: popxl.constant([1.0, 2.0]),
    "a view that repeats an element": lambda: ops.concat_([popxl.variable([1.0])] * 2),
}


@pytest.mark.parametrize(
    ("write", "target"),
    [(write, target) for write in WRITES for target in TARGETS if write != "view" or target == "a constant"],
)
def test_a_write_that_cannot_go_through_and_is_not_read(ordered_ir, write, target):
    t = TARGETS[target]()
    WRITES[write](t)
    with pytest.raises(CoreError, match=f"{HERE}.*{target}"):
        values(t)


def test_a_write_to_a_constant_gives_a_result_to_read(ordered_ir):
    def count(total, i: TensorByRef):
        total = total + i
        i += 1
        return total

    def doubled(t: TensorByRef):
        t += 1
        return t * 2

    one = popxl.constant(1.0)
    results = [
        ops.add_(one, one),
        *SITES["call"](doubled, one),
        *ops.repeat(graph_of(count, one, one), 3, 0, one),
    ]
    assert values(*results, one) == [2, 4, 6, 1]


@pytest.mark.parametrize("name", ["isub", "imul", "itruediv", "imod", "ipow", "imatmul", "iand", "ior"])
def test_an_operator_that_rebinds_a_variable(ordered_ir, name):
    w = popxl.variable(np.ones((1, 1), bool if name in ("iand", "ior") else np.float32))
    new = getattr(operator, name)(w, w)
    with pytest.raises(CoreError, match=f"=` {HERE}.*`\\+=`"):
        values(w)
    assert values(new) == values(getattr(operator, f"__{name[1:]}__")(w, w))


def momentum(v, g):
    v *= 0.9
    v += g


def two_steps(w, g):
    w -= g
    w -= g


def of_a_view(w, g):
    row = w.reshape_((1,))
    row -= g


def by_reference(w, g):
    def descend(w: TensorByRef, g):
        w -= g

    ops.call(graph_of(descend, w, g), w, g)


@pytest.mark.parametrize("update", [momentum, two_steps, of_a_view, by_reference])
def test_other_ways_to_rebind_a_variable(ordered_ir, update):
    w, g = floats(1, 2)
    update(w, g)
    with pytest.raises(CoreError, match=HERE):
        values(w)


def test_a_rebound_value_may_be_read_by_an_optimiser_step_and_a_temporary_by_nothing(ordered_ir):
    w, rate = floats(1, 4)
    two_steps(w * 2, rate)
    rate *= 0.5
    with popxl.editing.lasting_writes("the step"):
        w += rate
    assert values(w) == [3]


def rebind_a_copy(t):
    t -= 1


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("function", [bump_a_copy, pass_a_copy_on, rebind_a_copy])
def test_a_write_to_a_by_value_input_that_is_not_read_warns(ordered_ir, site, function):
    (w,) = floats(1)
    SITES[site](function, w)
    with pytest.warns(RuntimeWarning, match=f"{HERE}.*TensorByRef"):
        assert values(w) == [1]


def test_writes_to_inputs_that_are_read_returned_or_marked_modified_are_quiet(ordered_ir):
    (w,) = floats(1)
    ops.call_with_info(graph_of(bump_a_copy, w), w).set_parent_input_modified(w)
    results = [SITES["call"](f, w)[0] for f in (lambda t: (bump(t), t)[1], lambda t: (pass_on(t), -t)[1])]
    assert values(w, *results) == [2, 3, -3]


@pytest.mark.parametrize("write", ["directly", "update", "call", "repeat"])
@pytest.mark.parametrize("part", [lambda w: w[0], lambda w: w[:, :1], lambda w: w.T.flatten()])
def test_a_write_to_a_copy_that_looks_like_a_view_warns(ordered_ir, part, write):
    w = popxl.variable([[1.0, 2.0]])
    WRITES[write](part(w))
    with pytest.warns(RuntimeWarning, match=f"{HERE}.*slice_"):
        assert values(w) == [[[1, 2]]]


def test_such_a_copy_may_be_written_and_then_read(ordered_ir):
    def count(total, i: TensorByRef):
        total = total + i
        i += 1
        return total

    w = popxl.variable([1.0, 2.0])
    (total,) = ops.repeat(graph_of(count, w[0], w[0]), 3, 0, w[1])
    assert values(ops.add_(w[0], total), w) == [10, [1, 2]]


def test_recomputing_a_running_average_is_quiet(ordered_ir):
    x = popxl.constant(np.float32([[1], [3]]))
    factories, graph = BatchNorm(momentum=0.5).create_graph(spec(2, 1))
    gradient = addons.recompute_graph(addons.autodiff(graph, grads_required=graph.graph.inputs[:1]))
    variables = factories.init()
    site = graph.bind(variables).call_with_info(x)
    (dx,) = gradient.call(x, args=gradient.grad_graph_info.inputs_dict(site))
    assert values(dx, variables.running_mean)[1] == [1]
