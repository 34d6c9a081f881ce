"""Rules of the ops that fit no row of the table."""

import functools
import itertools

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.editing import expansion_of
from popxl.errors import GradientError
from popxl.ops import var_updates
from tests.compiler.programs import optimised
from tests.ops.checks import assert_results
from tests.ops.programs import build, evaluate, gradients_of, numpy_dtype

X = np.array([-1, 2, 3], np.float32)


@pytest.fixture
def t():
    with popxl.Ir().main_graph:
        yield popxl.variable(X, name="t")


def test_slices_are_pythons():
    bounds = [None, -9, -2, 0, 1, 3, 9]
    keys = list(itertools.product(bounds, bounds, [-(10**20), -2, -1, 1, 2]))
    found = evaluate(lambda t: [ops.slice(t, *key) for key in keys], X)
    assert_results(found, [np.array(list(X)[slice(*key)], X.dtype) for key in keys], 0)


def test_a_slice_with_no_bounds_is_its_input(t):
    assert ops.slice(t) is t
    assert ops.slice_(t, axis=0) is t


def test_split_returns_a_list(t):
    assert isinstance(ops.split(t, 1), list)


def test_identity_names_its_result(t):
    assert ops.identity(t).name == "identity_t"
    assert ops.rename(t, "other").name == "other"


def test_an_overwrite_returns_a_new_tensor_object(t):
    assert ops.relu_(t) is not t


def doubled_through_a_buffer(t):
    buffer = popxl.remote_buffer(t.shape, t.dtype)
    ops.remote_store(buffer, 0, t + t)
    return ops.remote_load_(buffer, 0, t)


@pytest.mark.parametrize(
    "write",
    [
        lambda t: ops.add_(t, t),
        lambda t: ops.scaled_add_(t, t),
        lambda t: var_updates.accumulate_(t, t),
        lambda t: var_updates.accumulator_scale_(t, 2),
        lambda t: var_updates.copy_var_update_(t, t + t),
        lambda t: var_updates.sparse_accumulate_(t, t, ops.arange(len(t))),
        lambda t: var_updates.adam_var_update(t, -t, *[popxl.constant(1.0)] * 2),
        lambda t: ops.dynamic_update_(t, popxl.constant(0), t + t, [0], t.shape, False),
        doubled_through_a_buffer,
    ],
)
def test_a_write_spares_a_constant_and_a_view_that_repeats_an_element(write):
    def program(t):
        constant = popxl.constant(X)
        return write(constant), constant, write(ops.concat_([t, t])), t

    assert_results(evaluate(program, X), [2 * X, X, np.tile(2 * X, 2), X], 0)


@pytest.mark.parametrize("pure", [ops.exp, ops.relu, ops.gelu, ops.geluerf, ops.swish])
def test_an_activation_in_place_spares_them_too(pure):
    def program(t):
        constant, in_place = popxl.constant(X), getattr(ops, f"{pure.__name__}_")
        return in_place(constant) - pure(t), constant, in_place(ops.concat_([t, t]))[3:] - pure(t), t

    assert_results(evaluate(program, X), [0 * X, X, 0 * X, X], 0)


def test_an_overwrite_off_the_gradients_path_is_refused(t):
    def function(t):
        ops.relu_(ops.init((2,), popxl.float32))
        return t * t

    with pytest.raises(GradientError, match="relu_"):
        popxl.transforms.autodiff(popxl.gir().create_graph(function, t))


@pytest.mark.parametrize("predicate", [ops.equal, ops.greater, ops.logical_and, ops.logical_or])
def test_a_predicate_among_the_outputs_passes_no_gradient(predicate):
    def gradient(t):
        graph = popxl.gir().create_graph(lambda t: (t * t, predicate(t, -t)), t)
        info = popxl.transforms.autodiff(graph)
        seeds = [popxl.constant(np.ones(3), output.dtype) for output in graph.outputs]
        return ops.call(info.graph, *seeds, inputs_dict=info.inputs_dict(ops.call_with_info(graph, t)))

    assert_results(evaluate(gradient, X), [2 * X], 0)


def test_no_gradient_flows_through_an_integer():
    through_integers = gradients_of(lambda t: t + ops.cast(ops.cast(t, popxl.int32), t.dtype), 1, [0])
    assert_results(evaluate(through_integers, X, X), [X], 0)


@pytest.mark.parametrize(("extremum", "expected"), [(ops.maximum, [0, 2, 3]), (ops.minimum, [-1, 2, 0])])
def test_the_expansion_of_an_extremum_passes_its_gradient(extremum, expected):
    def gradient(t, bound):
        graph = expansion_of(extremum(t, bound).producer)
        info = popxl.transforms.autodiff(graph, grads_required=graph.inputs[:1])
        return ops.call(info.graph, t, inputs_dict=info.inputs_dict(ops.call_with_info(graph, t, bound)))

    assert_results(evaluate(gradient, X, np.float32(2)), [np.float32(expected)], 0)


def test_aliases_are_their_ops():
    assert (ops.clamp, ops.rename) == (ops.clip, ops.identity)


def test_half_partials_change_no_value():
    def product(t):
        popxl.gir().options.partialsTypeMatMuls = "half"
        return t @ t

    assert_results(evaluate(product, np.ones(5000, np.float16)), [np.array(5000, np.float16)], 0)


@pytest.mark.parametrize(
    "updater",
    [
        functools.partial(var_updates.adam_updater, beta1=0.9, beta2=0.99),
        functools.partial(var_updates.lamb_updater, beta1=0.9, beta2=0.99),
        var_updates.adamax_updater,
    ],
)
def test_an_updater_writes_only_its_time_step_even_if_its_result_is_unused(updater):
    def program(*tensors):
        updater(*tensors, weight_decay=0.1)
        return tensors

    found = evaluate(program, X, X * X, -X, np.float32(4))
    assert_results(found, [X, X * X, -X, np.array(5, np.float32)], 0)


def test_a_factor_is_held_as_float32():
    """As float16 this one would be 0."""
    found = evaluate(lambda t, x: var_updates.accumulate_(t, x, 2.0**-30), np.float16(0), np.float16(2**15))
    assert_results(found, [np.array(2.0**-15, np.float16)], 0)


def test_updates_stay_within_a_replica():
    def program(t, x):
        return var_updates.accumulate_mean_(t, x, 1), ops.lamb_square(x)

    t, x = np.stack([X, 2 * X]), np.stack([3 * X, 4 * X])
    assert_results(evaluate(program, t, x, replicas=2), [(t + x) / 2, (x * x).sum(1)], 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("norm", "parameters", "kinds"),
    [
        (ops.layer_norm, 2, ["layer_norm", "group_norm_grad"]),
        (ops.rms_norm, 1, ["rms_norm", "rms_norm_grad"]),
    ],
)
def test_a_row_norm_and_its_gradient_are_a_kernel_each(norm, parameters, kinds, dtype):
    def program(dy, *operands):
        return norm(*operands), *gradients_of(norm, len(operands), range(len(operands)))(*operands, dy)

    ir, _, _ = build(program, [np.ones((4, 8), dtype)] * 2 + [np.ones(8, dtype)] * parameters)
    body = optimised(ir)[-1].body
    assert sorted(i.kind.name for i in body if not i.kind.name.startswith("host_")) == sorted(kinds)


def test_updates_keep_the_targets_meta_shape(t):
    shard = ops.init((3,), popxl.float16, meta_shape=(2, 3))
    results = [
        ops.scaled_add(shard, t),
        var_updates.accumulate_(shard, t),
        var_updates.adam_updater(shard, t),
        var_updates.adam_updater(t, t, shard, weight_decay=0.1),
    ]
    assert [result.spec for result in results] == [shard.spec] * len(results)


def test_fusion_keeps_each_ops_rounding():
    rng = np.random.default_rng(0)
    for dtype in (np.float32, np.float16):
        a, b, c = rng.normal(size=(3, 999)).astype(dtype)
        assert_results(evaluate(lambda a, b, c: (a * b + c) / b - a, a, b, c), [(a * b + c) / b - a], 0)


def test_a_bias_is_added_to_the_finished_product():
    lhs, rhs = np.array([[2.0**24, -(2.0**24)]], np.float32), np.ones((2, 1), np.float32)
    found = evaluate(lambda lhs, rhs: lhs @ rhs + 0.25, lhs, rhs)
    assert_results(found, [np.float32([[0.25]])], 0)


def test_a_broadcast_gradient_accumulates_in_float32():
    many, one = np.ones(5000, np.float16), np.float16(1)
    found = evaluate(gradients_of(ops.add, 2, [1]), many, one, many)
    assert_results(found, [np.array(5000, np.float16)], 0)


@pytest.mark.parametrize(
    "call",
    [
        lambda t, i, **hint: ops.gather(t, i, **hint),
        lambda t, i, **hint: ops.groupedgather(t[:, None], i * 0, 1, 3, **hint),
        lambda t, i, **hint: ops.scatter(t, i, t, **hint),
        lambda t, i, **hint: ops.scatter_reduce(t, i, "sum", t, **hint),
        lambda t, i, **hint: ops.topk(t, 1, 0, True, True, **hint)[0],
        lambda t, i, **hint: ops.matmul(t, t, **hint),
    ],
)
def test_a_memory_proportion_is_any_real_scalar(call):
    def results(**hint):
        return evaluate(functools.partial(call, **hint), X, np.int32([2, 0, 1]))

    assert_results(results(available_memory_proportion=np.array(0.25)), results()["reference"], 0)
    with pytest.raises(TypeError, match=r"(?s)available_memory_proportion must be a number.*test_rules"):
        results(available_memory_proportion=[0.25])


def test_float8_can_be_masked():
    data = np.float32([[1, 2], [3, 4]]).astype(numpy_dtype("float8_143"))
    found = evaluate(lambda t: (ops.tril(t), ops.triu(t), t[[True, False]]), data)
    expected = [[[1, 0], [3, 4]], [[1, 2], [0, 4]], [[1, 0], [3, 0]]]
    assert_results(found, list(np.float32(expected).astype(data.dtype)), 0)


def test_an_empty_batch_keeps_the_features_that_do_not_rotate():
    t, angles = np.ones((0, 5), np.float32), np.ones(2, np.float32)
    assert_results(evaluate(ops.rotary_embedding, t, angles, angles), [t], 0)
