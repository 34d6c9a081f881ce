"""The values and gradients of popxl_addons.ops, against PyTorch and NumPy."""

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
import torch
import torch.nn.functional as F

import popxl
import popxl_addons as addons
from popxl import ops
from popxl.errors import CoreError
from popxl_addons.ops import group_quantize_decompress as quantised
from popxl_addons.ops import replicated_all_reduce_TP as tp
from popxl_addons.ops import replicated_strided_collectives as strided
from popxl_addons.ops.cross_entropy_sharded_loss import cross_entropy_sharded_loss
from popxl_addons.ops.cross_entropy_sharded_wr_loss import cross_entropy_sharded_wr_loss
from popxl_addons.ops.fp8_mse_scale import fp8_mse_scale
from popxl_addons.ops.grad_reduce_square_add import grad_reduce_square_add
from popxl_addons.ops.layer_norm_distributed import layer_norm_distributed
from popxl_addons.ops.linear_layout import linear_layout
from popxl_addons.ops.rotary_pos_embed import rotary_pos_embed, trig_table_constants, trig_tables
from popxl_addons.ops.static_sparse_ops import static_sparse_matmul
from tests.building import refused
from tests.ops.programs import build

floats = pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
reductions = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


def normal(*shape, dtype=np.float32):
    return np.asarray(np.random.default_rng(shape).normal(size=shape), dtype)


def run(function, *arrays, replicas=1):
    ir, feeds, outputs = build(function, arrays, replicas)
    with popxl.Session(ir) as session:
        results = session.run(feeds)
    return [results[stream] for stream in outputs]


def with_gradients(function, wanted=1):
    """A function of the output's gradient and then the inputs, that gives the output and the first gradients."""

    def both(dy, *inputs):
        graph = popxl.gir().create_graph(function, *inputs)
        info = popxl.transforms.autodiff(graph, grads_required=graph.inputs[:wanted])
        site = ops.call_with_info(graph, *inputs)
        return [site.outputs[0], *ops.call(info.graph, dy, inputs_dict=info.inputs_dict(site))]

    return both


def by_torch(function, dy, *arrays):
    inputs = [torch.tensor(array.astype(float), requires_grad=True) for array in arrays]
    y = function(*inputs)
    return [t.detach().numpy() for t in (y, *torch.autograd.grad(y, inputs, torch.tensor(dy.astype(float))))]


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        tolerance = {"float16": 2e-3, "bfloat16": 1.6e-2}.get(ours.dtype.name, 1e-5)
        assert ours.shape == np.shape(theirs)
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance)


def pairs():
    """Replicas 0 and 2 form one group, and 1 and 3 the other."""
    return popxl.gir().replica_grouping(stride=2, group_size=2)


def by_column(array):
    """For each of four replicas, its half of the last axis as a member of `pairs`."""
    return np.repeat(np.stack(np.split(array, 2, -1)), 2, 0)


def copies(array):
    return np.stack([array] * 4)


LABELS = np.array([0, 11, 5, 7, 6, 7, 2])


@floats
@reductions
@pytest.mark.parametrize("ignored", [None, 7])
def test_cross_entropy(dtype, reduction, ignored):
    x, dy = 8 * normal(7, 12, dtype=dtype), np.full((7,) if reduction == "none" else (), 4, dtype)
    options = {"reduction": reduction, "ignore_index": ignored or -100}
    expected = by_torch(lambda x: F.cross_entropy(x, torch.tensor(LABELS), **options), dy, x)

    def both_ways(dy, x, labels):
        differentiated = with_gradients(lambda x, labels: addons.cross_entropy(x, labels, ignored, reduction))
        return [
            *differentiated(dy, x, labels),
            *addons.cross_entropy_with_grad(x, labels, 4, ignored, reduction),
        ]

    assert_close(run(both_ways, dy, x, LABELS.astype(np.uint32)), expected * 2)


@floats
@reductions
@pytest.mark.parametrize(
    ("index_type", "ignore"), [(np.int32, None), (np.uint32, "tensor"), (np.int32, "int"), (np.uint32, "int")]
)
def test_sharded_cross_entropy(dtype, reduction, index_type, ignore):
    x, dy = 8 * normal(7, 12, dtype=dtype), normal(*(7,) * (reduction == "none"), dtype=dtype)
    options = {"reduction": reduction, "ignore_index": 7 if ignore else -100}
    loss, dx = by_torch(lambda x: F.cross_entropy(x, torch.tensor(LABELS), **options), dy, x)

    def sharded(x, labels, shifted):
        ignored = {None: None, "tensor": shifted, "int": 7}[ignore]
        return cross_entropy_sharded_loss(x, labels, ignored, pairs(), reduction)

    offsets = np.array([0, 0, 6, 6])
    indices = [(LABELS - offsets[:, None]).astype(index_type), (7 - offsets).astype(index_type)]
    actual = run(with_gradients(sharded), copies(dy), by_column(x), *indices, replicas=4)
    assert_close(actual, [copies(loss), by_column(dx)])


@floats
def test_cross_entropy_across_ipus(dtype):
    x, dy = 8 * normal(7, 12, dtype=dtype), normal(7, dtype=dtype)

    def sharded(x, labels):
        first, second = ops.split(x, [5, 7], 1)
        return cross_entropy_sharded_wr_loss(
            [first, second.copy_to_ipu(1)], [labels, ops.ipu_copy(labels, 1, 0)], ignore_index=7
        )

    expected = by_torch(
        lambda x: F.cross_entropy(x, torch.tensor(LABELS), ignore_index=7, reduction="none"), dy, x
    )
    assert_close(run(with_gradients(sharded), dy, x, LABELS.astype(np.uint32)), expected)


@floats
def test_distributed_layer_norm(dtype):
    x, dy = 30 + 3 * normal(5, 14, dtype=dtype), normal(5, 14, dtype=dtype)[::-1].copy()
    w, b = normal(2, 14, dtype=dtype)
    expected = by_torch(lambda x, w, b: F.layer_norm(x, (14,), w, b, 0.1), dy, x, w, b)
    function = with_gradients(lambda x, w, b: layer_norm_distributed(x, w, b, 0.1, pairs()), 3)
    assert_close(run(function, *map(by_column, (dy, x, w, b)), replicas=4), map(by_column, expected))


@pytest.mark.parametrize(
    ("function", "op", "forward", "backward"),
    [
        (tp.replicated_all_reduce, "add", True, True),
        (tp.replicated_all_reduce_identical_inputs, "add", False, True),
        (tp.replicated_all_reduce_identical_grad_inputs, "add", True, False),
        (strided.replicated_all_reduce_strided, "mean", True, True),
        (strided.replicated_all_reduce_strided_identical_inputs, "mean", False, True),
        (strided.replicated_all_reduce_strided_identical_grad_inputs, "add", True, False),
    ],
)
def test_all_reduces(function, op, forward, backward):
    x, dy = normal(2, 4, 3)

    def reduced(array):
        return (array + array[[2, 3, 0, 1]]) / (2 if op == "mean" else 1)

    actual = run(with_gradients(lambda x: function(x, op, pairs())), dy, x, replicas=4)
    assert_close(actual, [reduced(x) if forward else x, reduced(dy) if backward else dy])


def test_strided_scatter_gather_and_graph():
    x = normal(4, 3, 3)

    def exchange(x):
        shard = strided.replicated_reduce_scatter_strided(x, "add", pairs(), True)
        named = addons.NamedTensors(b=x, a=-x)
        graph, names = strided.replicated_all_reduce_strided_graph(named, group=pairs())
        gathered = [strided.replicated_all_gather_strided(t, pairs()) for t in (shard, x)]
        return [shard, *gathered, addons.NamedTensors.pack(names, graph.bind(named).call()).a]

    total, flat = x + x[[2, 3, 0, 1]], x.reshape(4, 9)
    padded = np.pad(total.reshape(4, 9), ((0, 0), (0, 1)))
    shards, joined = np.concatenate([padded[:2, :5], padded[2:, 5:]]), np.hstack([flat[:2], flat[2:]])
    assert_close(run(exchange, x, replicas=4), [shards, total, joined[[0, 1, 0, 1]], -total])


@floats
@pytest.mark.parametrize(
    ("interleaved", "turned", "batched"), [(True, 8, False), (True, 4, True), (False, 6, False)]
)
def test_rotary_embedding(dtype, interleaved, turned, batched):
    x, dy = normal(2, 2, 5, 3, 8, dtype=dtype)
    positions = np.arange(5) + (np.array([[0], [2]]) if batched else 0)
    angles = positions[..., None] * 100.0 ** (-np.arange(0, turned, 2) / turned)
    a, b = (slice(0, turned, 2), slice(1, turned, 2)) if interleaved else (slice(0, 3), slice(3, 6))

    def rotated(x):
        z = torch.complex(x[..., a], x[..., b]) * torch.tensor(np.exp(1j * angles)[..., None, :])
        y = x.clone()
        y[..., a], y[..., b] = z.real, z.imag
        return y

    def ours(x):
        tables = trig_table_constants(5, turned, 100)
        if batched:
            tables = [popxl.constant(table[positions], x.dtype) for table in trig_tables(7, turned, 100)]
        return rotary_pos_embed(x, *tables, None if turned == 8 else turned, interleaved=interleaved)

    assert_close(run(with_gradients(ours), dy, x), by_torch(rotated, dy, x))


def test_a_square_sum_that_overflows_float16():
    x = 300 * normal(9, 7, dtype=np.float16)
    actual = run(
        lambda x, s: [grad_reduce_square_add(x, 8), grad_reduce_square_add(x, s)], x, np.float16(512)
    )
    assert_close(actual, [np.sum(np.float64(x) ** 2) / scale**2 for scale in (8, 512)])


def test_the_first_code_is_in_the_top_bits():
    codes, scale, bias = quantised.group_quantize_compress_numpy(np.array([[1, 31, 6, 8, 2, 2, 2, 2]]), 4, -1)
    assert (codes.tolist(), scale.tolist(), bias.tolist()) == ([[[0x0F24], [0]]], [[[2], [0]]], [[[1], [2]]])


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_quantised_weights_are_within_half_a_step(dim):
    w = normal(16, 24)
    codes, scale, bias = quantised.group_quantize_compress_numpy(w, 8, dim)
    restored = quantised.group_quantize_decompress_numpy(codes, scale, bias, dim)
    assert np.abs(restored - w).max() < 0.52 * scale.max()
    actual = run(lambda *parts: quantised.group_quantize_decompress(*parts, dim), codes, scale, bias[..., 0])
    np.testing.assert_array_equal(actual[0], restored)


@pytest.mark.parametrize(
    ("dtype", "largest", "rounding"),
    [
        (popxl.float8_143, 240, ml_dtypes.float8_e4m3fnuz),
        (popxl.float8_152, 57344, ml_dtypes.float8_e5m2fnuz),
    ],
)
def test_float8_scales(dtype, largest, rounding):
    samples = np.stack([normal(500) * size for size in (1e-3, 1, 1e4, 1e-30)])
    samples[1, 0] = largest / 4
    amax, mse = run(
        lambda x: [addons.fp8_amax_scale(x, dtype), fp8_mse_scale(x, dtype)], samples, replicas=len(samples)
    )
    np.testing.assert_array_equal(amax, np.floor(np.log2(largest / np.abs(samples).max(1))).clip(-31, 31))

    def error(x, scale):
        rounded = np.float64((x * 2.0**scale).clip(-largest, largest).astype(rounding))
        return np.mean((rounded / 2.0**scale - x) ** 2)

    for x, scale in zip(np.float64(samples), mse, strict=True):
        assert error(x, scale) <= 1.01 * min(error(x, other) for other in range(-31, 32))


@floats
def test_sparse_product_and_layout_hint(dtype):
    matrix = np.where(normal(6, 4) > 0.5, normal(4, 6, dtype=dtype).T, 0).astype(np.float32)
    x, dy = normal(2, 3, 6, dtype=dtype), normal(2, 3, 4, dtype=dtype)
    function = with_gradients(
        lambda x: static_sparse_matmul(linear_layout(x), scipy.sparse.csr_array(matrix))
    )
    assert_close(run(function, dy, x), [x @ matrix, dy @ matrix.T])


def test_transfers_make_their_streams(ir):
    data, source, t = addons.host_load(np.arange(3.0), popxl.float16, "x")
    sink = addons.host_store(t + 1)
    with popxl.Session(ir) as session:
        assert session.run({source: data})[sink].tolist() == [1, 2, 3]
    assert data.dtype == np.float16


@pytest.mark.parametrize(
    ("error", "misuse"),
    [
        (CoreError, lambda x, i: tp.replicated_all_reduce(x, "mean")),
        (CoreError, lambda x, i: strided.replicated_reduce_scatter_strided(x, "max")),
        (CoreError, lambda x, i: cross_entropy_sharded_loss(x.T, i)),
        (ValueError, lambda x, i: cross_entropy_sharded_loss(x, i, reduction="max")),
        (AssertionError, lambda x, i: layer_norm_distributed(x, x, x)),
        (AssertionError, lambda x, i: rotary_pos_embed(x, x, x)),
        (CoreError, lambda x, i: rotary_pos_embed(x.reshape((1, 2, 1, 3)), x, x)),
        (NotImplementedError, lambda x, i: quantised.group_quantize_decompress(x, x, x)),
        (ValueError, lambda x, i: quantised.group_quantize_compress_numpy(np.full((1, 4), np.nan), 4, 1)),
        (ValueError, lambda x, i: quantised.group_quantize_compress_numpy(np.ones((1, 6)), 6, 1)),
    ],
)
def test_misuse(ir, error, misuse):
    with refused(error):
        misuse(ops.init((2, 3), popxl.float32), ops.init((2,), popxl.int32))
