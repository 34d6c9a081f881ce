"""The engine keeps packed copies of weights from their second use on. Every write must reach them."""

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.backends import CpuBackend
from popxl.backends.cpu.read_only import packed_reads
from popxl.compiler.program import functions_under
from tests.building import store
from tests.engine.conftest import isa  # noqa: F401

RUNS = 3


def convolved(x, w):
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[2:], (2, 3))
    return np.einsum("nchwij,mcij->nmhw", windows, w, optimize=True)


# The shapes of the input and the weight, our op, and NumPy's.
PRODUCTS = {
    "few_rows": ((9, 600), (600, 203), ops.matmul, np.matmul),
    "transposed": ((70, 130), (301, 130), lambda x, w: x @ w.T, lambda x, w: x @ w.T),
    "by_depth": ((30, 2100), (2100, 70), ops.matmul, np.matmul),
    "left": ((200, 7), (333, 200), lambda x, w: (w @ x).T, lambda x, w: (w @ x).T),
    "two_slices": (
        (60, 200),
        (200, 400),
        lambda x, w: x @ w[:, :200] + x @ w[:, ::2] + x @ w[:, 200:],
        lambda x, w: x @ w[:, :200] + x @ w[:, ::2] + x @ w[:, 200:],
    ),
    "conv": ((2, 80, 8, 7), (290, 80, 2, 4), ops.conv, convolved),
    "conv_of_few_pixels": ((1, 40, 3, 3), (50, 40, 2, 2), ops.conv, convolved),
    "winograd": ((1, 40, 10, 10), (70, 40, 3, 3), ops.conv, convolved),
}


def integers(shape, seed):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float32)


@pytest.mark.parametrize(
    "dtype", [popxl.float32, popxl.float16, popxl.bfloat16], ids=lambda dtype: dtype.name
)
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_write_from_the_host_reaches_each_replica(isa, name, dtype):  # noqa: F811
    x_shape, w_shape, product, oracle = PRODUCTS[name]
    x, ir = integers(x_shape, 0), popxl.Ir(replication=2)
    with ir.main_graph:
        w = popxl.variable(np.zeros((2, *w_shape)), dtype, replica_grouping=ir.replica_grouping(group_size=1))
        sink = store(product(popxl.constant(x, dtype), w))
    with popxl.Session(ir) as session:
        for seed in (1, 2):
            weights = integers(w.shape_on_host, seed)
            session.write_variable_data(w, weights.astype(dtype.as_numpy()))
            expected = np.array([oracle(x, each) for each in weights]).astype(dtype.as_numpy())
            for _ in range(RUNS):
                np.testing.assert_array_equal(session.run()[sink], expected)


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_first_run_and_later_ones_agree_to_the_bit(name):
    x_shape, w_shape, product, _ = PRODUCTS[name]
    rng, ir = np.random.default_rng(0), popxl.Ir()
    with ir.main_graph:
        sink = store(product(*(popxl.variable(rng.normal(size=shape)) for shape in (x_shape, w_shape))))
    with popxl.Session(ir) as session:
        assert len({session.run()[sink].tobytes() for _ in range(RUNS)}) == 1


def _add_by_reference(w):
    def add(t: popxl.TensorByRef):
        ops.add_(t, popxl.constant(1.0))

    ops.repeat(popxl.gir().create_graph(add, w), 2, w)


WRITES = {
    "through_a_view": lambda w: ops.add_(w.T_, popxl.constant(2.0)),
    "by_reference": _add_by_reference,
}


@pytest.mark.parametrize("disabled", [(), "inline"])
@pytest.mark.parametrize("write", WRITES)
def test_a_graph_shared_by_read_only_and_changing_weights(write, disabled):
    x, weights, ir = integers((40, 300), 0), integers((300, 200), 1), popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        read_only, changing = popxl.variable(weights), popxl.variable(weights)
        inner = ir.create_graph(lambda w: popxl.constant(x) @ w, read_only)
        outer = ir.create_graph(lambda w: ops.call(inner, w), read_only)
        WRITES[write](changing)
        sinks = [store(*ops.call(outer, t)) for t in (read_only, changing, changing * 2)]
    with popxl.Session(ir, options=popxl.CompilationOptions(disabled=disabled)) as session:
        for run in range(1, RUNS + 1):
            results, now = session.run(), weights + 2 * run
            np.testing.assert_array_equal([results[s] for s in sinks], [x @ weights, x @ now, x @ (2 * now)])


@pytest.mark.parametrize(("dtype", "kept"), [(popxl.float32, 4), (popxl.float16, 2)])
def test_a_sixteenth_of_the_weights_is_packed_and_those_in_a_loop_come_first(ordered_ir, dtype, kept):
    weights = [popxl.variable(popxl.DeferredData((1024, 1024), dtype, pytest.fail)) for _ in range(70)]
    x = ops.host_load(popxl.h2d_stream((32, 1024), dtype))
    for w in weights[:-1]:
        x = x @ w
    store(ops.repeat(ordered_ir.create_graph(lambda x, w: x @ w, x, weights[-1]), 3, x, weights[-1])[0])
    options = popxl.CompilationOptions(backend=CpuBackend())
    functions = functions_under(CpuBackend().optimise(popxl.compiler.compile(ordered_ir, options), options))
    owners = [function for function, _ in packed_reads(functions, 1)]
    assert owners == [functions[0], *[functions[-1]] * (kept - 1)]


@pytest.mark.parametrize(("layers", "is_kept"), [(4, True), (5, False)])
def test_every_layer_that_a_loop_steps_through_counts_towards_what_is_packed(ordered_ir, layers, is_kept):
    def layer(index, x, stack):
        return index + 1, x @ ops.gather(stack, index, zero_OOR=True)

    stack = popxl.variable(popxl.DeferredData((layers, 512, 512), popxl.float32, pytest.fail))
    arguments = popxl.constant(0, popxl.int32), ops.host_load(popxl.h2d_stream((32, 512), stack.dtype)), stack
    store(ops.repeat(ordered_ir.create_graph(layer, *arguments), layers, *arguments)[1])
    options = popxl.CompilationOptions(backend=CpuBackend())
    functions = functions_under(CpuBackend().optimise(popxl.compiler.compile(ordered_ir, options), options))
    assert bool(packed_reads(functions, 1)) == is_kept
