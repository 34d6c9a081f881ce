"""assert_same names the first op at which two programs part."""

import inspect

import numpy as np
import pytest

import popxl
import popxl_addons as addons
from popxl import ops
from popxl.backends import ReferenceBackend
from popxl.testing import Variant, assert_same
from tests.building import refused, store

X = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)


def line_of(function, text):
    lines, start = inspect.getsourcelines(function)
    return f"test_assert_same.py:{start + next(k for k, line in enumerate(lines) if text in line)}"


def failure(*arguments, **keywords):
    with pytest.raises(AssertionError) as caught:
        assert_same(*arguments, **keywords)
    return str(caught.value)


def layer(x):
    y = ops.gelu(x @ x.T)
    return ops.softmax(y, 1), ops.mean(x - ops.mean(x))


def test_rounding_alone_passes():
    assert_same(layer, Variant(layer, dtype=popxl.float16), X)
    reference = popxl.CompilationOptions(backend=ReferenceBackend())
    assert_same(layer, Variant(layer, options=reference), X.astype(np.float16))


@pytest.mark.parametrize(
    "option, kind", [({"enableStochasticRounding": True}, "mul"), ({"partialsTypeMatMuls": "half"}, "matmul")]
)
def test_an_option_is_traced_to_the_first_op_that_it_changes(option, kind):
    def fn(x):
        y = ops.relu(x) * 0.3 - 0.1
        return y @ y.T

    x = np.random.default_rng(0).normal(size=(64, 512)).astype(np.float16)
    assert f"part at the {kind} at" in failure(fn, Variant(fn, **option), x)


def test_an_overflow_is_named_with_its_iteration_and_callers():
    def square(x):
        return x * x

    def body(x):
        with popxl.name_scope("inner"):
            return ops.call(popxl.gir().create_graph(square, x), x)

    def fn(x):
        return ops.tanh(ops.repeat(popxl.gir().create_graph(body, x), 5, x)[0])

    message = failure(fn, Variant(fn, dtype="float16"), [[1.0, 1.0], [1.0, 4.0]], replicas=2)
    parts = [
        line_of(square, "x * x"),
        line_of(body, "ops.call"),
        "inner",
        "iteration 2",
        "replica 1",
        "at [1]",
    ]
    assert all(part in message for part in [*parts, "65536", "inf", "The results agree"]), message


def plain(x):
    y = ops.exp(x) * 2
    return ops.tanh(y + x)


def spread(x, fault=lambda t: t):
    y = ops.cast(ops.cast(ops.exp(ops.identity(x)), popxl.float64), popxl.float32)
    (y,) = ops.call(popxl.gir().create_graph(lambda t: t + t, y), y)
    y, x = y.copy_to_ipu(1), x.copy_to_ipu(1)
    with popxl.ipu(1):
        y += fault(x)
        return ops.tanh(y)


def test_casts_copies_calls_and_other_ways_to_a_value_do_not_count():
    assert_same(plain, spread, X)
    assert_same(lambda x: x * 3 + x * 4, lambda x: x * 7, X)


@pytest.mark.parametrize("order", [1, -1])
def test_an_extra_op_is_named(order):
    message = failure(*[plain, lambda x: spread(x, ops.relu)][::order], X)
    assert f"only the {'second' if order == 1 else 'first'} has: the relu" in message


def test_a_replaced_op_and_a_lossy_cast_are_named():
    message = failure(lambda x: ops.exp(ops.relu(x * 2)), lambda x: ops.exp(ops.gelu(x + x)), X)
    assert "In the first, the relu" in message and "In the second, the gelu" in message
    assert "the cast" in failure(ops.sin, lambda x: ops.sin(ops.cast(x, popxl.float16)), [1.0, 1e6])


def two_stages(pipelined, bound):
    ir = popxl.Ir()
    ir.num_host_transfers = 4

    def micro_batch(stage):
        with stage(0), popxl.ipu(0):
            x = (ops.host_load(source) * 2).copy_to_ipu(1)
        with stage(1), popxl.ipu(1):
            ops.host_store(sink, ops.clip(x, 0, bound))

    with ir.main_graph, popxl.in_sequence():
        source, sink = popxl.h2d_stream((2,), popxl.float32, "x"), popxl.d2h_stream((2,), popxl.float32)
        if pipelined:
            with addons.pipelined_execution(4) as pipeline:
                micro_batch(pipeline.stage)
        else:
            ops.repeat(ir.create_graph(lambda: micro_batch(popxl.ipu)), 4)
    return ir


def test_a_pipeline_is_compared_with_a_loop():
    x = np.arange(8.0).reshape(4, 2)
    assert_same(two_stages(False, 9), two_stages(True, 9), {"x": x})
    message = failure(two_stages(False, 20), two_stages(True, 9), x)
    assert all(part in message for part in ["the clip", "iteration 2", "micro-batch 2", "IPU 1"]), message


def test_an_ir_keeps_its_variables_and_options():
    ir = popxl.Ir()
    with ir.main_graph:
        w = popxl.variable(np.ones(64), popxl.float16)
        ops.scaled_add_(w, popxl.constant(np.ones(64), popxl.float16), b=4e-4)
    assert "scaled_add_" in failure(ir, Variant(ir, enableStochasticRounding=True))
    assert not ir.options.enableStochasticRounding
    assert (popxl.Session(ir).get_tensor_data(w) == 1).all()


def test_nan_and_unlike_outputs_fail():
    assert "first NaN is where the log" in failure(ops.log, ops.log, [-1.0])
    assert "2 outputs" in failure(lambda x: (x, x), lambda x: x, 1.0)
    assert "results differ" in failure(lambda a, b: (a, b), lambda a, b: (b, a), 1.0, 2.0)


def test_misuse():
    ir = popxl.Ir()
    with ir.main_graph:
        store(ops.host_load(popxl.h2d_stream((), popxl.float32, "x")))
    with refused(TypeError, r"each stream that it loads \(x\)"):
        assert_same(ir, ir)
    with refused(ValueError, "no data for the streams x"):
        assert_same(ir, ir, {"y": 1.0})
    with refused(TypeError, "an Ir or a function"):
        assert_same(ir, X)
    with refused(ValueError, "dtypes are fixed"):
        Variant(ir, dtype=popxl.float16)
    with refused(TypeError, "Did you mean partialsTypeMatMuls"):
        Variant(ir, partialsTypeMatMul="half")


def test_a_pipeline_s_stashes_are_not_blamed():
    def program(pipelined, last):
        ir = popxl.Ir()
        ir.num_host_transfers = 6

        def micro_batch(stage):
            with stage(0):
                x = ops.host_load(source)
            with stage(1):
                y = ops.exp(x)
            with stage(2):
                ops.host_store(sink, last(y, x))

        with ir.main_graph, popxl.in_sequence():
            source, sink = popxl.h2d_stream((2,), popxl.float32), popxl.d2h_stream((2,), popxl.float32)
            if pipelined:
                with addons.pipelined_execution(6) as pipeline:
                    micro_batch(pipeline.stage)
            else:
                ops.repeat(ir.create_graph(lambda: micro_batch(lambda _: popxl.ipu(0))), 6)
        return ir

    message = failure(program(False, ops.add), program(True, ops.sub), X.reshape(-1, 2)[:6])
    assert "In the first, the add" in message and "In the second, the sub" in message, message


def test_variables_are_compared_however_they_are_updated():
    def step(update):
        def fn(x):
            update(popxl.variable(X), x)
            return x

        return fn

    def by_hand(w, x):
        return ops.var_updates.copy_var_update_(w, w - x * 0.5)

    assert_same(step(by_hand), step(lambda w, x: ops.scaled_add_(w, x, b=-0.5)), X)
    assert "in the variable" in failure(step(by_hand), step(lambda w, x: ops.scaled_add_(w, x, b=0.5)), X)
