"""Each limit in docs/limits.md can be reached, and one step beyond it is refused with the reason."""

import numpy as np
import pytest

import popxl
import popxl_addons as addons
from popxl import ops
from popxl.backends import CpuBackend
from popxl.compiler import compile
from popxl.errors import CoreError, ShapeError
from popxl.ops.collectives import replicated_all_reduce
from tests.building import refused, spec, store, values


def test_rank(ir):
    data = np.arange(16, dtype=np.float32).reshape((2, 1, 1, 1, 1, 1) * 4)
    t = popxl.variable(data)
    assert values(ops.sum(t.T * t, 0), t @ t) == [(data.T * data).sum(0).tolist(), (data @ data).tolist()]
    for beyond in (
        lambda: t.reshape((1, *t.shape)),
        lambda: ops.gather(t, popxl.constant([[0]])),
        lambda: popxl.variable(data[None]),
        lambda: popxl.constant(data[None].tolist()),
        lambda: popxl.h2d_stream((1,) * 25, popxl.float32),
        lambda: popxl.remote_buffer((1,) * 25, popxl.float32),
    ):
        with refused(ValueError, "at most 24 axes"):
            beyond()


def test_elements(ir):
    column = ops.init((2**22, 1), popxl.float32)
    assert (column + column.T).nelms == 2**44
    for beyond in (
        lambda: ops.concat([column, column]) + column.T,
        lambda: ops.concat([column, column]) @ column.T,
        lambda: ops.init((2**63, 2**63), popxl.float32),
        lambda: ops.init((0, 2**63), popxl.float32),
        lambda: popxl.h2d_stream((2**44 + 1,), popxl.uint8),
        lambda: popxl.variable(np.broadcast_to(np.float32(0), (2**45,))),
        lambda: popxl.constant(np.broadcast_to(np.float32(0), (2**45,))),
    ):
        with refused(ValueError, r"at most 2\*\*44 elements"):
            beyond()


@pytest.mark.parametrize(
    "positions", [ops.argmax, ops.argmin, ops.argsort, ops.sort, lambda t: ops.topk(t, 1, 0, True, True)]
)
def test_the_length_of_an_axis_whose_positions_are_results(ir, positions):
    positions(ops.init((2**31 - 1,), popxl.float16))
    with refused(ShapeError, r"at most 2\*\*31 - 1 elements"):
        positions(ops.init((2**31,), popxl.float16))


def nested(x, depth):
    return ops.call(popxl.gir().create_graph(nested, x, depth - 1), x)[0] + 1 if depth else x


def test_open_graphs(ir):
    x = popxl.variable(0.0)
    assert values(nested(x, 63)) == [63]
    with refused(CoreError, "at most 64 graphs can be open"):
        nested(x, 64)


class Bottomless(addons.Module):
    def build(self, x):
        return Bottomless().create_graph(x)


@pytest.mark.parametrize("trace", [lambda x: nested(x, -1), lambda x: Bottomless().create_graph(x)])
def test_a_function_that_traces_itself_is_refused_and_leaves_nothing(ir, trace):
    x = popxl.variable(1.0)
    with refused(CoreError, "cannot trace itself"):
        trace(x)
    assert ir.graphs == (popxl.gcg(),) and values(x + 1) == [2]


@pytest.mark.parametrize(
    "use",
    [
        lambda graph: popxl.Session(graph.ir),
        lambda graph: popxl.estimate(graph.ir),
        lambda graph: popxl.lint(graph.ir),
        lambda graph: popxl.transforms.auto_shard(graph.ir.main_graph, 2),
        popxl.transforms.autodiff,
        popxl.transforms.without_effects,
        addons.autodiff,
        lambda graph: addons.performance_utils.evaluate_FLOPs(graph),
    ],
)
def test_graphs_that_call_each_other(ir, use):
    first, second = (ir.create_graph(ops.relu, spec()) for _ in range(2))
    for caller, callee in ((first, second), (second, first)):
        with caller:
            popxl.graph_output(ops.call(callee, caller.inputs[0])[0])
    store(ops.call(first, 1.0)[1])
    with refused(CoreError, "cannot be recursive"):
        use(first)


def test_replicas_and_ipus():
    with popxl.Ir(2**16).main_graph as main, popxl.ipu(2**16 - 1):
        pass
    with refused(ValueError, "from 1 to 65536"):
        main.ir.replication_factor = 2**16 + 1
    with refused(ValueError, "from 0 to 65535"), popxl.ipu(2**16):
        pass


REDUCTIONS = {
    "add": np.sum,
    "mean": np.mean,
    "mul": np.prod,
    "min": np.min,
    "max": np.max,
    "and": np.all,
    "or": np.any,
    "square_add": lambda x, axis: np.sum(x * x, axis),
}


@pytest.mark.parametrize(("members", "stride"), [(512, 1), (17 * 19, 2), (257, 1)])
@pytest.mark.parametrize("dtype", [popxl.float16, popxl.int8], ids=str)
def test_all_reduce_over_a_large_group(members, stride, dtype):
    data = np.ones((members, stride, 4), np.int64)
    data[:, :, 0] = np.random.default_rng(0).integers(-1, 2, (members, stride))
    data[5, :, 1], data[-1, -1, 2], data[:, :, 3] = 0, -3, 101  # the last sum is exact only in wider types
    with popxl.Ir(members * stride).main_graph as main:
        source, group = popxl.h2d_stream((4,), dtype), main.ir.replica_grouping(stride)
        t = ops.host_load(source)
        results = {op: store(replicated_all_reduce(t, op, group)) for op in REDUCTIONS}
    with popxl.Session(main.ir) as session:
        outputs = session.run({source: data.reshape(-1, 4).astype(dtype.as_numpy())})
    for op, reduce in REDUCTIONS.items():
        with np.errstate(over="ignore"):
            expected = reduce(data if dtype.is_int else data.astype(float), axis=0).astype(dtype.as_numpy())
        actual = outputs[results[op]].reshape(data.shape)
        np.testing.assert_array_equal(actual, np.broadcast_to(expected, data.shape), op)


@pytest.mark.parametrize("normalise", ["softmax", "rms_norm"])
def test_a_row_too_long_for_one_thread_is_decomposed(ir, monkeypatch, normalise):
    monkeypatch.setattr("popxl.backends.cpu.kernels.LONGEST_ROW", 7)
    data = np.random.default_rng(0).normal(size=(3, 8)).astype(np.float32)
    t = popxl.variable(data)
    if normalise == "softmax":
        result, expected = ops.softmax(t, 1), np.exp(data) / np.exp(data).sum(1, keepdims=True)
    else:
        result = ops.rms_norm(t, popxl.variable(np.ones(8, np.float32)), 0.0)
        expected = data / np.sqrt((data * data).mean(1, keepdims=True))
    np.testing.assert_allclose(values(result)[0], expected, rtol=1e-5)
    program = compile(ir, popxl.CompilationOptions(backend=CpuBackend()))
    assert "sum" in {instruction.kind.name for instruction in program.main.body}


@pytest.mark.parametrize("descending", [False, True])
def test_the_first_places_of_a_row_that_is_sorted_in_stretches(ir, descending):
    data = np.random.default_rng(0).integers(0, 100_000, 3 * 2**20 + 5).astype(np.int32)
    data[[0, 2**20, -1]] = 100_000 if descending else -1
    positions = store(ops.argsort(popxl.variable(data), descending=descending, k=200))
    keys = (-data if descending else data).astype(np.int64) * data.size + np.arange(data.size)
    with popxl.Session(ir) as session:
        np.testing.assert_array_equal(
            session.run()[positions], np.sort(np.partition(keys, 200)[:200]) % data.size
        )
