"""A gradient that cannot be made is an error where it is needed, and only there."""

import numpy as np
import pytest

import popxl
import popxl_addons as addons
from popxl import ops
from popxl.errors import GradientError
from popxl.transforms import autodiff
from popxl_addons.ops.layer_norm_distributed import layer_norm_distributed
from popxl_addons.ops.replicated_strided_collectives import replicated_all_gather_strided
from tests.building import floats, refused, spec, values
from tests.ops.programs import evaluate, gradients_of

S = spec()


def graph_of(function, *arguments):
    return popxl.gir().create_graph(function, *arguments)


def gradients(info, *arguments):
    site = ops.call_with_info(info.forward_graph, *arguments)
    return values(*ops.call(info.graph, 1, inputs_dict=info.inputs_dict(site)))


def no_rule(t):
    return ops.bitcast(t, popxl.float32)


def through_float8(t):
    scale = popxl.constant(0, popxl.int32)
    return ops.cast(ops.pow2scale_cast_to_fp8(t, scale, popxl.float8_143), popxl.float32)


def through_a_buffer(t):
    buffer = popxl.remote_buffer((), popxl.float32)
    with popxl.in_sequence():
        ops.remote_store(buffer, 0, t)
        return ops.remote_load(buffer, 0)


def store_and_load():
    buffer = popxl.remote_buffer((), popxl.float32, entries=2)

    def store(t, entry=0):
        ops.remote_store(buffer, entry, t)
        return popxl.constant(0.0) + 0

    return store, lambda t: ops.remote_load(buffer, 0) + t


def product_with(rule):
    product = popxl.custom_op(lambda a, b: a * b)
    product.gradient(rule)
    return product


def omitted_by_a_rule(t):
    return product_with(lambda g, y, a, b: {"a": g * b})(popxl.constant(1.0), t)


@popxl.custom_op
def writes_inside(t):
    return ops.relu_(ops.identity(t))


WRAPPERS = {
    "inline": lambda f, *ts: f(*ts),
    "call": lambda f, *ts: ops.call(graph_of(f, *ts), *ts)[0],
    "conditional": lambda f, *ts: ops.conditional(popxl.constant(True), *[graph_of(f, *ts)] * 2, ts, ts)[0],
    "repeat": lambda f, *ts: ops.repeat(graph_of(f, *ts), 1, *ts)[0],
    "custom_op": lambda f, *ts: popxl.custom_op(f)(*ts),
}
STOPS = [no_rule, through_float8, omitted_by_a_rule, writes_inside]


@pytest.mark.parametrize(
    ("stop", "wrapper"), [*((stop, name) for stop in STOPS for name in WRAPPERS), (through_a_buffer, "call")]
)
def test_another_path_hides_nothing_and_other_gradients_are_spared(ordered_ir, stop, wrapper):
    def model(x, w, stop):
        return WRAPPERS[wrapper](lambda x, w: x * 2 + stop(w) + w, x, w)

    graph = graph_of(model, S, S, stop)
    before = [str(each) for each in ordered_ir.graphs]
    for options in [{}, {"allow_unused": True}]:
        with refused(GradientError, r"at \S*test_missing_gradients\.py:\d+.*ops\.detach"):
            autodiff(graph, **options)
    assert [str(each) for each in ordered_ir.graphs] == before
    assert gradients(autodiff(graph, grads_required=graph.inputs[:1]), 3, 4) == [2]
    assert gradients(autodiff(graph_of(model, S, S, lambda t: stop(t).detach())), 3, 4) == [2, 1]


@pytest.mark.parametrize(
    "rule", [lambda g, y, a, b: (g * b, None), lambda g, y, a, b: {"a": g * b, "b": None}]
)
def test_none_from_a_rule_is_zero(ir, rule):
    assert gradients(autodiff(graph_of(lambda x: product_with(rule)(x, x), S)), 3) == [3]


def test_steps_are_zero(ir):
    def steps(x):
        whole = [ops.greater(x, x), ops.argmax(x.reshape((1,))), ops.cast(x, popxl.int32), ops.floor(x)]
        return sum((ops.cast(t, popxl.float32) for t in whole), x)

    assert gradients(autodiff(graph_of(steps, S)), 3) == [1]


def test_a_result_of_a_callee_that_gets_no_gradient_does_not_matter(ir):
    inner = graph_of(lambda x: (x * x, no_rule(x)), S)
    assert gradients(autodiff(graph_of(lambda x: ops.call(inner, x)[0], S)), 3) == [6]


def test_an_op_with_no_rule_on_a_carry_spoils_the_gradients_of_earlier_iterations(ir):
    body = graph_of(lambda h, w: no_rule(h) + w, S, S)
    graph = graph_of(lambda w: ops.repeat(body, 2, 1, w), S)
    with refused(GradientError, "bitcast"):
        autodiff(graph)


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        (lambda inner: (None, inner.inputs[:1]), "returns none for the input w"),
        (lambda inner: (inner.outputs[:1], None), "takes none for the output"),
    ],
)
def test_a_given_gradient_graph_must_cover_what_the_site_needs(ir, lists, message):
    inner = graph_of(lambda x, w: (x * w, x + w), S, S)
    given = {inner: autodiff(inner, *lists(inner))}
    with refused(GradientError, message):
        autodiff(graph_of(lambda x: ops.add(*ops.call(inner, x, x)[:2]), S), called_graphs_grad_info=given)
    covered = graph_of(lambda x: ops.call(inner, x, 5)[0], S)
    assert gradients(autodiff(covered, called_graphs_grad_info=given), 3) == [5]


def test_a_given_gradient_graph_need_not_cover_a_condition(ir):
    inner = graph_of(lambda x, mask: ops.where(mask, x * x, x), S, S)
    given = {inner: autodiff(inner, grads_required=inner.inputs[:1])}
    graph = graph_of(lambda x: ops.call(inner, x, x)[0], S)
    assert gradients(autodiff(graph, called_graphs_grad_info=given), 3) == [6]


def test_the_addons_backward_refuses_too(ordered_ir):
    (x,) = floats(3)
    with refused(GradientError, "ops.detach"):
        addons.backward(no_rule(x) + x, x, allow_unused=True)


@pytest.mark.parametrize("first", [lambda x: x * 2, lambda x: ops.init((), popxl.float32)])
@pytest.mark.parametrize("finish", [lambda loss, x: loss, lambda loss, x: loss + x])
def test_the_addons_backward_refuses_a_term_that_is_added_in_place(ordered_ir, first, finish):
    (x,) = floats(3)
    loss = first(x)
    loss += x * x
    with refused(GradientError, "x = x \\+ y"):
        addons.backward(finish(loss, x), x, allow_unused=True)


def test_the_addons_backward_takes_a_detached_term_and_a_later_write(ordered_ir):
    (x,) = floats(3)
    offset = ops.init((), popxl.float32)
    offset += x.detach()
    loss = x * 2 + offset
    offset += x
    assert values(addons.backward(loss, x)) == [2]


def test_a_cast_passes_the_gradient_of_a_complex_number(ir):
    graph = graph_of(lambda x: ops.cast(ops.cast(x, popxl.complex64) * 3, popxl.float32) + x, S)
    assert gradients(autodiff(graph), 2) == [4]


def test_the_strided_gather_sums_its_gradients():
    seeds = np.arange(8, dtype=np.float32).reshape(2, 4)
    function = gradients_of(replicated_all_gather_strided, 1, [0])
    (found,) = evaluate(function, seeds[:, :2], seeds, replicas=2)["engine"]
    np.testing.assert_array_equal(found, seeds.sum(0).reshape(2, 2))


def test_the_second_derivative_of_the_distributed_layer_norm_is_that_of_the_plain_one():
    def twice(norm):
        return gradients_of(gradients_of(norm, 3, [0]), 4, [0])

    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape).astype(np.float32) for shape in [(3, 8), 8, 8, (3, 8), (3, 8)]]
    (expected,) = evaluate(twice(ops.layer_norm), *arrays)["engine"]
    halves = [np.stack(np.split(a, 2, -1)) for a in arrays]
    (found,) = evaluate(twice(layer_norm_distributed), *halves, replicas=2)["engine"]
    np.testing.assert_allclose(np.concatenate(found, -1), expected, rtol=1e-4, atol=1e-5)


SITES = ["inline", "call", "conditional", "repeat"]


def backward_pass(model, wanted):
    variables = [popxl.variable(3.0), popxl.variable(4.0)]
    return values(addons.backward(model(*variables), variables[wanted]))


def gradient_graph(model, wanted):
    graph = graph_of(model, S, S)
    return gradients(autodiff(graph, grads_required=[graph.inputs[wanted]]), 3, 4)


@pytest.mark.parametrize("differentiate", [backward_pass, gradient_graph])
@pytest.mark.parametrize("storing", SITES)
@pytest.mark.parametrize("loading", SITES)
def test_a_remote_store_and_load_are_seen_in_any_graphs(ordered_ir, differentiate, storing, loading):
    store, load = store_and_load()

    def model(x, w):
        WRAPPERS[storing](lambda w: WRAPPERS["call"](store, w * 5), w)
        return WRAPPERS[loading](load, x * 2) + w

    assert differentiate(model, 0) == [2]
    with refused(GradientError, r"at \S*test_missing_gradients\.py:\d+.*remote_store.*ops\.detach"):
        differentiate(model, 1)


@pytest.mark.parametrize("differentiate", [backward_pass, gradient_graph])
def test_a_load_sees_what_an_earlier_iteration_stored(ordered_ir, differentiate):
    store, load = store_and_load()

    def model(count):
        return lambda x, w: ops.repeat(graph_of(lambda x, w: load(x) + store(w), S, S), count, x, w)[0] + w

    assert differentiate(model(1), 1) == [1]
    with refused(GradientError, "remote_store"):
        differentiate(model(2), 1)


@pytest.mark.parametrize("differentiate", [backward_pass, gradient_graph])
@pytest.mark.parametrize("reason", ["detached store", "detached load", "other entry", "later store"])
def test_a_buffer_that_carries_no_gradient_is_no_error(ordered_ir, differentiate, reason):
    store, load = store_and_load()
    call = WRAPPERS["call"]

    def model(x, w):
        if reason == "detached store":
            call(lambda t: store(ops.detach(t)), w)
        elif reason != "later store":
            call(lambda t: store(t, int(reason == "other entry")), w)
        y = call(load, x)
        y = call(lambda y, w: (ops.detach(y) if reason == "detached load" else y) + w * 7, y, w)
        call(store, w)
        return y

    assert differentiate(model, 1) == [7]
