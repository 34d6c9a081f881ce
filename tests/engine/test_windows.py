"""The kernels of convolution and pooling. Arrays here are (N, C, *spatial), and the engine gets their channels last."""

from typing import NamedTuple

import _popxl_engine
import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.engine.harness import in_native_dtype, kernel_runner, run_kernel
from tests.engine.layouts import VECTOR_FLOATS, assert_same_bits, in_random_layout, zeros


class Conv(NamedTuple):
    """`padding` is PyTorch's `pad`: the start and end of the last axis come first."""

    x: tuple
    w: tuple
    stride: int = 1
    dilation: int = 1
    padding: tuple = (0,) * 6

    @property
    def attributes(self):
        rank = len(self.x) - 2
        steps = {"stride": [self.stride] * rank, "dilation": [self.dilation] * rank}
        return {**steps, "start": self.padding[: 2 * rank : 2][::-1], "groups": self.x[1] // self.w[1]}

    def oracle(self, x, w):
        padded = functional.pad(x, self.padding[: 2 * x.dim() - 4])
        convolve = getattr(functional, f"conv{x.dim() - 2}d")
        return convolve(padded, w, None, self.stride, 0, self.dilation, self.x[1] // self.w[1])


CONVS = {
    "three_channels": Conv((3, 3, 27, 29), (19, 3, 3, 3), padding=(1, 1, 1, 1)),
    "several_steps": Conv((2, 90, 9, 8), (70, 90, 3, 3), padding=(1, 0, 2, 1)),
    "several_column_blocks": Conv((2, 5, 15, 14), (300, 5, 1, 1)),
    "few_pixels": Conv((1, 70, 9, 9), (100, 70, 3, 3), padding=(1, 1, 1, 1)),
    "few_pixels_pointwise": Conv((2, 700, 2, 3), (150, 700, 1, 1)),
    "winograd": Conv((3, 21, 13, 10), (70, 21, 3, 3), padding=(1, 1, 1, 1)),
    "winograd_cropped": Conv((1, 130, 17, 16), (150, 130, 3, 3), padding=(0, 3, -1, 2)),
    "winograd_one_tile": Conv((9, 70, 3, 3), (41, 70, 3, 3), padding=(1, 1, 1, 1)),
    "winograd_many_tiles": Conv((2, 16, 39, 52), (17, 16, 3, 3), padding=(1, 1, 1, 1)),
    "pointwise": Conv((3, 24, 5, 7), (33, 24, 1, 1)),
    "patch_embedding": Conv((2, 3, 32, 50), (9, 3, 16, 16), stride=16),
    "stem": Conv((2, 3, 9, 30), (8, 3, 7, 7), stride=2, padding=(3, 9, 8, 3)),
    "strided_pointwise": Conv((2, 17, 8, 7), (5, 17, 1, 1), stride=2),
    "strided_dilated": Conv((1, 4, 21, 20), (6, 4, 4, 3), 4, 2, (5, 0, 1, 7)),
    "cropped": Conv((2, 2, 40), (3, 2, 5), 3, 2, (-4, -1)),
    "all_padding": Conv((1, 2, 2), (3, 2, 2), 1, 4, (9, 9)),
    "volume": Conv((2, 3, 5, 6, 7), (4, 3, 2, 3, 2), 2, 1, (1, 0, 0, 2, 1, 1)),
    "groups": Conv((2, 48, 6, 5), (300, 4, 3, 2), padding=(1, 1, 1, 1)),
    "narrow_groups": Conv((2, 21, 17, 19), (14, 3, 3, 3), padding=(1, 1, 1, 1)),
    "depthwise": Conv((3, 101, 12, 11), (101, 1, 3, 3), padding=(1, 1, 1, 1)),
    "depthwise_wide": Conv((1, 32, 5, 23), (32, 1, 3, 3), stride=2, padding=(1, 1, 1, 1)),
    "depthwise_strided": Conv((2, 5, 7, 8, 9), (5, 1, 2, 3, 3), 3, 2, (2, 0, -1, 3, 4, 1)),
}
# The input's shape, and the kernel, stride, dilation and padding on every axis.
POOLS = [
    ((2, 101, 9, 8), 2, 2, 1, 0),
    ((3, 16, 19, 17), 3, 2, 1, 1),
    ((1, 3, 6, 7, 8), 3, 1, 2, 1),
    ((2, 1, 9), 2, 4, 2, 1),
]


def channels_last(array):
    return np.moveaxis(array, 1, -1)


def image(shape, dtype, seed=0):
    """Small integers, whose sums are exact in any order, with adjacent channels and gaps between pixels."""
    owner = (
        np.random.default_rng(seed).integers(-4, 5, (shape[0], *shape[2:], shape[1] + seed % 2)).astype(dtype)
    )
    return np.moveaxis(owner[..., : shape[1]], -1, 1)


def leaf(array):
    return torch.tensor(array.astype(np.float64), requires_grad=True)


def run(name, reads, shape, attributes, layout=np.copy):
    result = layout(np.full(shape, np.nan, reads[0].dtype))
    run_kernel(name, list(map(channels_last, reads)), [channels_last(result)], attributes)
    return result


def run_conv(conv, x, w, dy, layout=np.copy):
    return [
        run("conv", [x, w], dy.shape, conv.attributes, layout),
        run("conv_input_grad", [dy, w], x.shape, conv.attributes, layout),
        run("conv_weight_grad", [x, dy], w.shape, conv.attributes, layout),
    ]


@pytest.mark.parametrize("dtype", VECTOR_FLOATS)
@pytest.mark.parametrize("name", CONVS)
def test_conv_and_its_gradients(isa, name, dtype):
    conv, rng = CONVS[name], np.random.default_rng(0)
    x, w = image(conv.x, dtype), np.ascontiguousarray(image(conv.w, dtype, 2))
    y = conv.oracle(*(leaves := [leaf(x), leaf(w)]))
    dy = image(y.shape, dtype, 1)
    expected = [y.detach(), *torch.autograd.grad(y, leaves, leaf(dy))]
    found = run_conv(conv, x, w, dy)
    if "depthwise" not in name:
        x, dy = in_random_layout(rng, x), in_random_layout(rng, dy)
    found += run_conv(conv, x, in_random_layout(rng, w), dy, lambda array: in_random_layout(rng, array))
    for result, wanted in zip(found, expected * 2, strict=True):
        np.testing.assert_array_equal(result, wanted.numpy().astype(dtype))


@pytest.mark.parametrize("value", [np.inf, np.nan, 3e38])
@pytest.mark.parametrize("operand", [0, 1])
def test_extreme_values_reach_only_the_sums_that_hold_them(isa, operand, value):
    conv = CONVS["winograd"]._replace(padding=(0, 0, 0, 0))
    factors = [np.ones(shape, np.float32) for shape in (conv.x, conv.w)]
    factors[0] /= 1024
    factors[operand][-1, -1, 2, 1:3] = value, value / -2
    windows = np.lib.stride_tricks.sliding_window_view(factors[0].astype(np.float64), (3, 3), (2, 3))
    with np.errstate(invalid="ignore"):
        expected = np.einsum("nchwij,mcij->nmhw", windows, factors[1])
    np.testing.assert_allclose(run("conv", factors, expected.shape, conv.attributes), expected, rtol=1e-5)


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_extreme_gradients_reach_only_the_sums_that_hold_them(value):
    conv = CONVS["winograd"]._replace(padding=(0, 0, 0, 0))
    x, w = image(conv.x, "float32"), np.ascontiguousarray(image(conv.w, "float32"))
    dy, x[1, 2, 0, 0] = image((3, 70, 11, 8), "float32"), value
    dy[2, 5, 4, 3] = value
    _, dx, dw = run_conv(conv, x, w, dy)
    finite = run_conv(conv, np.nan_to_num(x, posinf=0), w, image(dy.shape, "float32"))
    reached = np.zeros(dx.shape, bool), np.zeros(dw.shape, bool)
    reached[0][2, :, 4:7, 3:6] = reached[1][5] = reached[1][:, 2, 0, 0] = True
    for found, plain, where in zip((dx, dw), finite[1:], reached, strict=True):
        np.testing.assert_array_equal(np.isfinite(found), ~where)
        np.testing.assert_array_equal(found[~where], plain[~where])


def test_winograd_is_accurate_and_keeps_flat_regions_flat():
    conv, rng = Conv((2, 32, 20, 20), (32, 32, 3, 3), padding=(1, 1, 1, 1)), np.random.default_rng(0)
    x, dy = np.moveaxis(rng.standard_normal((2, 2, 20, 20, 32), np.float32), -1, 2)
    w, x[0, :, 2:11, 3:12] = rng.standard_normal(conv.w, np.float32), x[0, :, :1, :1]
    y = conv.oracle(*(leaves := [leaf(x), leaf(w)]))
    found = run_conv(conv, x, w, dy)
    for result, wanted in zip(found, [y.detach(), *torch.autograd.grad(y, leaves, leaf(dy))], strict=True):
        np.testing.assert_allclose(result, wanted, rtol=0, atol=5e-6 * wanted.abs().max().item())
    assert not np.ptp(found[0][0, :, 3:10, 4:11], axis=(1, 2)).any()


@pytest.mark.parametrize(
    "name",
    ["three_channels", "several_steps", "few_pixels", "winograd_cropped", "winograd_many_tiles", "depthwise"],
)
def test_conv_does_not_depend_on_threads(set_threads, name):
    conv = CONVS[name]
    shapes = conv.x, conv.w, conv.oracle(torch.empty(conv.x), torch.empty(conv.w)).shape
    x, w, dy = (image(shape, "float32") / np.float32(7) for shape in shapes)
    set_threads(1)
    alone = run_conv(conv, x, np.ascontiguousarray(w), dy)
    set_threads(3)
    for result, wanted in zip(run_conv(conv, x, np.ascontiguousarray(w), dy), alone, strict=True):
        assert_same_bits(result, wanted)


@pytest.mark.parametrize(
    "name", ["several_steps", "few_pixels", "strided_dilated", "groups", "pointwise", "depthwise"]
)
@pytest.mark.parametrize("kernel", ["conv", "conv_input_grad"])
def test_an_epilogue_sees_each_element_once(kernel, name):
    conv = CONVS[name]
    x, w = image(conv.x, "float32"), np.ascontiguousarray(image(conv.w, "float32", 2))
    y = conv.oracle(source := leaf(x), leaf(w))
    dy = image(y.shape, "float32", 1)
    read, result = (x, y) if kernel == "conv" else (dy, *torch.autograd.grad(y, source, leaf(dy)))
    total = channels_last(image(result.shape, "float32", 3))
    expected = channels_last(result.detach().numpy()) + total + np.arange(total.size).reshape(total.shape)
    strides = [step // 4 for step in np.empty(total.shape, np.float32).strides]
    index = (_popxl_engine.INDEX_SLOT, 0, "float32", total.shape, strides)
    steps = [("add", "float32", [0, 1]), ("add", "float32", [3, 2])]
    epilogue = [index, total, index], steps, [4], [total]
    run_kernel(kernel, [channels_last(read), channels_last(w)], [], conv.attributes, epilogue)
    np.testing.assert_array_equal(total, expected)


@pytest.mark.parametrize(
    "name", ["three_channels", "winograd_one_tile", "winograd_many_tiles", "groups", "pointwise"]
)
def test_an_epilogue_updates_each_weight_once(name):
    conv = CONVS[name]
    x, w = image(conv.x, "float32"), np.ascontiguousarray(image(conv.w, "float32", 2))
    y = conv.oracle(leaf(x), weight := leaf(w))
    dy = image(y.shape, "float32", 1)
    expected = w - torch.autograd.grad(y, weight, leaf(dy))[0].numpy()
    target, reads = channels_last(w), [channels_last(x), channels_last(dy)]
    gradient = (_popxl_engine.INDEX_SLOT, 0, "float32", target.shape, [0] * target.ndim)
    epilogue = [gradient, target], [("sub", "float32", [1, 0])], [2], [target]
    run_kernel("conv_weight_grad", reads, [], conv.attributes, epilogue)
    np.testing.assert_array_equal(w, expected)
    if name != "pointwise":
        with pytest.raises(ValueError, match="a row for each filter"):
            run_kernel("conv_weight_grad", reads, [], conv.attributes, (*epilogue[:3], [target.copy()]))


def windows_of(x, kernel, stride, dilation, padding, fill):
    """The last axis runs through each window."""
    rank = x.dim() - 2
    x = functional.pad(x, [padding] * 2 * rank, value=fill)
    for axis in range(2, 2 + rank):
        x = x.unfold(axis, dilation * (kernel - 1) + 1, stride)[..., ::dilation]
    return x.flatten(-rank)


@pytest.mark.parametrize("dtype", VECTOR_FLOATS)
@pytest.mark.parametrize("pool", POOLS, ids=str)
def test_pools_and_their_gradients(isa, pool, dtype):
    shape, *window = pool
    names = ("kernel", "stride", "dilation", "start")
    attributes = {name: [value] * (len(shape) - 2) for name, value in zip(names, window, strict=True)}
    x = image(shape, dtype)
    source = leaf(x)
    windows = windows_of(source, *window, -np.inf)
    largest = windows.amax(-1).detach()
    mean = windows_of(source, *window, 0).sum(-1) / windows.isfinite().sum(-1)
    y, dy = image(largest.shape, dtype), image(largest.shape, dtype, 1)
    y[...] = run("max_pool", [x], y.shape, attributes)
    np.testing.assert_array_equal(in_native_dtype(y), largest)
    tied = (windows == largest[..., None]) * leaf(dy)[..., None]
    (routed,) = torch.autograd.grad(windows, source, tied, retain_graph=True)
    np.testing.assert_array_equal(
        in_native_dtype(run("max_pool_grad", [x, y, dy], shape, attributes)), routed
    )
    y[...] = run("max_pool_taps", [x, y], y.shape, attributes)
    np.testing.assert_array_equal(in_native_dtype(y), first := windows.argmax(-1))
    chosen = functional.one_hot(first, windows.shape[-1]) * leaf(dy)[..., None]
    np.testing.assert_array_equal(
        in_native_dtype(run("max_pool_taps_grad", [y, dy], shape, attributes)),
        *torch.autograd.grad(windows, source, chosen),
    )
    allowed = {"rtol": float(ml_dtypes.finfo(dtype).eps), "atol": 1e-6}
    np.testing.assert_allclose(
        in_native_dtype(run("average_pool", [x], y.shape, attributes)), mean.detach(), **allowed
    )
    (shared,) = torch.autograd.grad(mean, source, leaf(dy))
    np.testing.assert_allclose(
        in_native_dtype(run("average_pool_grad", [dy], shape, attributes)), shared, **allowed
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("max_pool", [0, 1, np.nan, np.nan, -3, -np.inf, 0]),
        ("average_pool", [0, 1, np.nan, np.nan, -np.inf, -np.inf, 0]),
    ],
)
def test_pools_pass_nan_on_and_give_zero_for_an_empty_window(isa, name, expected):
    x = np.float32([[[1, np.nan, -3, -np.inf]]])
    y = run(name, [x], (1, 1, 7), {"kernel": [2], "stride": [1], "dilation": [1], "start": [2]})
    np.testing.assert_array_equal(y.ravel(), expected)


@pytest.mark.parametrize("dtype", VECTOR_FLOATS)
@pytest.mark.parametrize("shape", [(3, 37, 23, 29), (5, 300, 1), (1, 9, 1, 1, 1)], ids=str)
def test_channel_moments_are_accurate_however_large_the_mean(isa, set_threads, shape, dtype):
    rng, axes = np.random.default_rng(0), tuple(range(len(shape) - 1))
    x, dy = rng.standard_normal((2, shape[0], *shape[2:], shape[1]))
    x[(0,) * len(axes)] = 50
    x, dy = (x + 0.1 / float(ml_dtypes.finfo(dtype).eps)).astype(dtype), dy.astype(dtype)

    def moments(*reads):
        results = np.full((shape[1], 1 + 2 * len(reads)), np.nan, np.float32).T
        run_kernel("channel_moments", reads, list(results))
        return results

    found, exact, g = moments(x, dy), x.astype(np.float64), dy.astype(np.float64)
    deviation = exact - exact.mean(axes)
    np.testing.assert_allclose((exact - found[0] - found[1]).mean(axes), 0, atol=1e-5)
    np.testing.assert_allclose(found[2], exact.var(axes), rtol=2e-6)
    np.testing.assert_allclose(found[3:], [g.sum(axes), (g * deviation).sum(axes)], rtol=1e-5, atol=2e-4)
    set_threads(3)
    assert_same_bits(moments(x), found[:3])
    assert_same_bits(moments(in_random_layout(rng, x), in_random_layout(rng, dy)), found)


X, W = zeros(2, 5, 4), zeros(4, 1, 4)


@pytest.mark.parametrize(
    ("name", "reads", "result", "changes", "message"),
    [
        ("conv", [X], X, {}, "two operands"),
        ("conv", [X, W.astype("float16")], X, {}, "share a dtype"),
        ("conv", [X.astype("bfloat16"), W.astype("float16")], X.astype("float16"), {}, "share a dtype"),
        ("conv", [X, W.astype("int32")], X, {}, "a float of 16 or 32 bits"),
        ("conv", [X, W[None]], X, {}, "one rank"),
        ("conv", [X[0], W[0]], X[0], {}, "spatial axes"),
        ("conv", [X[:, :0], W], X, {}, "empty"),
        ("conv", [X, W], X[:1], {}, "batch sizes"),
        ("conv", [X, W], X, {"groups": 0}, "groups"),
        ("conv", [X, W], X, {"stride": [0]}, "out of range"),
        ("conv", [X, W], X, {"start": [2**40]}, "out of range"),
        ("conv", [X, W], X, {"dilation": [1, 1]}, "entry per spatial axis"),
        ("conv_input_grad", [X, W[:3]], X, {}, "wrong shape"),
        ("conv_weight_grad", [X, X], W, {"groups": 2}, "wrong shape"),
        ("conv_weight_grad", [X, X[..., ::-1]], W[..., :1], {"groups": 4}, "adjacent"),
        ("max_pool", [X[..., ::-1]], X, {}, "adjacent"),
        ("max_pool", [X], X[..., :3], {}, "channels must be equal"),
        ("average_pool", [X], X.astype("float16"), {}, "one dtype"),
        ("average_pool_grad", [X, X], X, {}, "number of operands"),
        ("max_pool_taps", [X, X[:, :4]], X, {}, "result's shape"),
        ("max_pool_taps", [X, X], X, {"kernel": [257]}, "too many taps"),
        ("max_pool_taps_grad", [X[:, :4], X], X, {}, "tensor's shape"),
        ("channel_moments", [X], X, {}, "number of operands"),
        ("max_pool_grad", [X, X[:, :4], X], X, {}, "tensor's shape"),
    ],
)
def test_bad_operands_are_refused(name, reads, result, changes, message):
    attributes = {"kernel": [1], "stride": [1], "dilation": [1], "start": [0], "groups": 1, **changes}
    with pytest.raises(ValueError, match=message):
        kernel_runner(name, reads, [result.copy()], attributes)
