import inspect

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.backends import CpuBackend, ReferenceBackend
from popxl.errors import BadValueError
from popxl.testing import evaluate
from tests.building import store
from tests.ops.programs import gradients_of


def run(function, *arrays, debug=True, replicas=1, backend=CpuBackend):
    options = popxl.CompilationOptions(backend=backend())
    return evaluate(function, *arrays, debug=debug, replicas=replicas, options=options, downcast=False)


def floats(*values, dtype=np.float32):
    return np.array(values, dtype)


def ints(*values):
    return np.array(values, np.int32)


@pytest.mark.parametrize("backend", [CpuBackend, ReferenceBackend])
def test_the_first_nan_names_its_op_line_and_position(backend):
    def model(x):
        with popxl.name_scope("head"):
            y = ops.log(x - 2)
        return ops.exp(y) * 2

    line = inspect.getsourcelines(model)[1] + 2
    with pytest.raises(BadValueError, match=rf"log at .*py:{line} \(in head\) gave nan at position \(1,\)"):
        run(model, floats(3, 1, 0), backend=backend)
    np.testing.assert_allclose(run(model, floats(3, 4), backend=backend), [2, 4], rtol=1e-6)


def test_an_overflow_that_fusion_would_hide_is_found_inside_a_loop():
    def model(x):
        return ops.repeat(popxl.gir().create_graph(lambda t: ops.tanh(t * t) * 300, x), 3, x)[0]

    assert run(model, floats(1, dtype=np.float16), debug=False) == 300
    with pytest.raises(BadValueError, match=r"mul at .* gave inf"):
        run(model, floats(1, dtype=np.float16))


def test_a_bad_input_is_blamed_on_its_load_and_replica():
    with pytest.raises(BadValueError, match=r"host_load .* on replica 1"):
        run(ops.relu, floats([0], [np.nan]), replicas=2)


def test_the_checks_can_be_chosen():
    def masked(x):
        return ops.softmax(x + floats(0, -np.inf), 0)

    assert run(masked, floats(1, 2), debug=["nan", "index"]).tolist() == [1, 0]
    with pytest.raises(BadValueError, match="-inf"):
        run(masked, floats(1, 2), debug="inf")
    with pytest.raises(ValueError, match="cannot check for"):
        run(masked, floats(1, 2), debug="zeros")


def test_a_window_that_wraps_stops_a_run_only_on_request():
    def window(t, start):
        return ops.dynamic_slice(t, start, [0], [2], False)

    assert run(window, floats(1, 2, 3), ints(2), debug=False).tolist() == [3, 1]
    with pytest.raises(BadValueError, match="needs a start on axis 0 from 0 to 1, but got 2"):
        run(window, floats(1, 2, 3), ints(2), debug="index")


@pytest.mark.parametrize(
    ("kind", "function", "good", "bad"),
    [
        ("scatter", lambda t, i: ops.scatter(t, i, t), ints(2), ints(3)),
        ("scatter_reduce", lambda t, i: ops.scatter_reduce(t, i, "max", axis_size=5), ints(4), ints(5)),
        ("grouped_scatter_reduce", lambda t, i: ops.grouped_scatter_reduce(t, i, "sum", t), ints(2), ints(3)),
        ("onehot", lambda t, i: ops.onehot(i, popxl.constant(5), t[:2], 0), ints(4), ints(5)),
        (
            "sparse_accumulate_",
            lambda t, i: ops.var_updates.sparse_accumulate_(t, t[:1], i),
            ints(2),
            ints(3),
        ),
    ],
)
def test_an_index_that_is_skipped_stops_a_run_only_on_request(kind, function, good, bad):
    table = floats(1, 2, 3)
    for indices, debug in [(good, "skipped"), (bad, True)]:
        expected = run(function, table, indices, debug=False)
        np.testing.assert_array_equal(run(function, table, indices, debug=debug), expected)
    with pytest.raises(BadValueError, match=f"the {kind} at .*test_debugging.* needs an index from 0 to"):
        run(function, table, bad, debug="skipped")


def test_a_gather_that_asks_for_zeros_may_leave_the_range():
    assert run(lambda t, i: ops.gather(t, i, zero_OOR=True), floats(1, 2), ints(1, 5)).tolist() == [2, 0]


@pytest.mark.parametrize(
    "function",
    [
        lambda t, i: ops.cross_entropy(t[None], i, ignore_index=-100),
        lambda t, i: ops.nll_loss(t[None], i, ignore_index=-100),
        lambda t, i: ops.gather(t, i, zero_OOR=True).reshape(()),
        lambda t, i: ops.sum(ops.scatter(t.detach(), i, t)),
        lambda t, i: ops.sum(ops.scatter_reduce(t, i, "max", axis_size=3)),
    ],
    ids=["cross_entropy", "nll_loss", "gather", "scatter", "scatter_reduce"],
)
def test_an_index_that_an_op_allows_is_allowed_in_its_gradient(function):
    gradient = gradients_of(function, 2, [0])
    found = run(lambda *tensors: gradient(*tensors)[0], floats(1, 2), ints(-100), np.ones((), np.float32))
    assert found.tolist() == [0, 0]


def echo(dtype):
    ir = popxl.Ir(replication=2)
    with ir.main_graph:
        source = popxl.h2d_stream((2000,), dtype)
        sink = store(ops.host_load(source))
    return ir, source, sink


def test_synthetic_data_stands_in_for_missing_inputs():
    ir, source, sink = echo(popxl.float16)
    with popxl.Session(ir, synthetic_data="zeros") as session:
        assert not session.run()[sink].any()
        assert session.run({source: np.ones((2, 2000), np.float16)})[sink].all()
    with popxl.Session(ir, synthetic_data="random") as session:
        drawn = session.run()[sink].astype(float)
    assert abs(drawn.mean()) < 0.1
    assert abs(drawn.std() - 1) < 0.1
    with pytest.raises(ValueError, match="synthetic_data must be"):
        popxl.Session(ir, synthetic_data="ones")


def test_synthetic_integers_are_valid_indices():
    ir, _, sink = echo(popxl.uint32)
    with popxl.Session(ir, synthetic_data="random") as session:
        assert set(session.run()[sink].flat) == {0, 1}


def test_an_empty_tensor_has_no_bad_value():
    assert run(ops.log, floats()).shape == (0,)
