"""Half partials, against the rule worked out in NumPy."""

import math

import _popxl_engine
import numpy as np
import pytest
import torch

import popxl
from popxl import ops
from popxl.hardware.costs import Tiles
from popxl.hardware.planner import Product, plan
from popxl.ops.conv import conv_input_grad, conv_weight_grad
from tests.compiler.test_rounding import BACK_ENDS, REFERENCE, program, runs

FEW = 4  # with so few tiles for compute, small products have long shares
OVERFLOWS = {
    "infinity": {},
    "nan": {"debug.nanOverflowMode": "true"},
    "saturate": {"debug.nanOverflowMode": "false"},
}
rng = np.random.default_rng(0)


def half(function, *arrays, tiles=FEW, **settings):
    defaults = {
        "enableStochasticRounding": False,
        "partialsTypeMatMuls": "half",
        "convolutionOptions": {"partialsType": "half"},
        "numIOTiles": popxl.Chip().tiles - tiles,
    }
    return program(function, *arrays, **{**defaults, **settings})


def shares(ir):
    """The share of each product that has float16 running sums."""
    main = popxl.compiler.compile(ir, popxl.CompilationOptions(backend=popxl.backends.CpuBackend()))
    return [i.attributes["sums"].share for f in main.functions for i in f.body if "sums" in i.attributes]


def steps(*shape):
    """Multiples of 1/64, whose products add up exactly in float32 in any order, but not in float16."""
    return (rng.integers(-60, 128, shape) / 64).astype(np.float16)


def rule(a, b, share):
    a, b, total = a.astype(float), b.astype(float), 0
    for start in range(0, a.shape[-1], share):
        running, end = np.float16(0), min(start + share, a.shape[-1])
        for k in range(start, end, 16):
            block = range(k, min(k + 16, end))
            running = (running + a[..., block] @ b.take(block, max(b.ndim - 2, 0))).astype(np.float16)
        total = total + running.astype(float)
    return total.astype(np.float16)


@BACK_ENDS
@pytest.mark.parametrize(
    ("left", "right", "tiles"),
    [
        ((37, 150), (150, 43), FEW),
        ((3, 1, 9, 70), (2, 70, 17), FEW),
        ((4, 7, 90), (90, 5), FEW),
        ((300,), (300, 77), FEW),
        ((3, 330), (330, 77), FEW),
        ((23, 300), (300,), FEW),
        ((500,), (500,), FEW),
        ((2, 4200), (4200, 3), 1472),
        ((64, 200), (200, 72), 1472),
    ],
)
def test_a_matmul_follows_the_rule_in_every_layout(left, right, tiles, options):
    a, b = steps(*left), steps(*right)
    ir = half(lambda a, b, at, bt: [a @ b, at.T @ b, a @ bt.T, (at.T @ bt.T).T], a, b, a.T, b.T, tiles=tiles)
    (share,) = set(shares(ir))
    *products, transposed = runs(ir, options=options)
    for product in (*products, transposed.T):
        np.testing.assert_array_equal(product, rule(a, b, share))


def test_the_share_is_the_planners_for_the_ops_memory_proportion():
    def planned(proportion):
        product = Product(1, 2048, 4096, 2048, popxl.float16, popxl.float16)
        return plan(product, Tiles(popxl.Chip(), 1472), proportion).share

    def products():
        a, b = ops.init((2048, 4096), popxl.float16), ops.init((4096, 2048), popxl.float16)
        return [(a @ b)[0], ops.matmul(a, b, 0.02)[0]]

    assert shares(half(products, tiles=1472)) == [planned(0.6), planned(0.02)]
    assert planned(0.02) < planned(0.6)
    assert (
        shares(half(products, tiles=1472, matmulOptions={"availableMemoryProportion": "0.02"}))
        == [planned(0.02)] * 2
    )


def test_the_error_grows_with_the_inner_axis():
    errors = []
    for inner in (64, 256, 1024):
        a, b = (rng.uniform(0, 1, shape).astype(np.float16) for shape in [(48, inner), (inner, 64)])
        found = runs(half(lambda a, b: [a @ b, ops.matmul(a, b, partials_type=popxl.float32)], a, b, tiles=1))
        errors.append([np.std(product / (a.astype(float) @ b) - 1) for product in found])
    (short, middle, long), in_float32 = zip(*errors, strict=True)
    assert max(in_float32) < 3e-4
    assert long > 1.4 * middle > 1.4**2 * short


def test_which_products_have_half_partials():
    def count(function, dtype=np.float16, **settings):
        return len(shares(half(function, np.ones((40, 40), dtype), **settings)))

    assert count(lambda a: a @ a) == 1
    assert count(lambda a: a @ a, partialsTypeMatMuls="") == 0
    assert count(lambda a: ops.matmul(a, a, partials_type=popxl.float16), partialsTypeMatMuls="") == 1
    assert count(lambda a: ops.matmul(a, a, output_type=popxl.float32)) == 0
    assert count(lambda a: ops.matmul(a, a, output_type=popxl.float16), np.float32) == 0
    assert count(lambda a: ops.cast(a, popxl.bfloat16) @ ops.cast(a, popxl.bfloat16)) == 0
    assert count(lambda a: ops.einsum("ij,kj->ik", a, a)) == 1

    @popxl.custom_op
    def squared(a):
        return a @ a

    assert count(squared) == 1

    def convolve(a, partials=None):
        return ops.conv(a.reshape((1, 40, 40)), a.reshape((40, 40, 1)), partials_types=partials)

    assert count(convolve) == 1
    assert count(convolve, convolutionOptions={}) == 0
    assert count(lambda a: convolve(a, ["half"]), convolutionOptions={}) == 1
    assert count(lambda a: convolve(a, ["float"])) == 0


@pytest.mark.parametrize("op", [ops.matmul, ops.conv, ops.conv_transpose], ids=lambda op: op.__name__)
def test_gradients_inherit_the_partials_type_and_the_memory_proportion(op):
    def forward(x, w):
        if op is ops.matmul:
            return op(x, w, 0.25, partials_type=popxl.float16)
        return op(x, w, available_memory_proportions=[0.25], partials_types=["half"])

    def gradients(x):
        graph = x.ir.create_graph(forward, x, x)
        info, site = popxl.transforms.autodiff(graph), ops.call_with_info(graph, x, x)
        given = [o.attributes.get("available_memory_proportion") for o in info.graph.ops]
        assert given.count(0.25) == 2
        return ops.call(info.graph, site.outputs[0], inputs_dict=info.inputs_dict(site))

    assert len(shares(half(gradients, steps(20, 20, 20), partialsTypeMatMuls="", convolutionOptions={}))) == 3


@BACK_ENDS
@pytest.mark.parametrize("at_random", [False, True])
@pytest.mark.parametrize(
    ("overflow", "expected"), [("infinity", np.inf), ("nan", np.nan), ("saturate", 16352)]
)
def test_the_running_sum_overflows_though_the_true_sum_fits(overflow, expected, at_random, options):
    a = np.tile(np.repeat([3072, 3072, -3072], 16), (48, 1)).astype(np.float16)
    a[0, 0] = np.nan
    ir = half(
        lambda a, b: [a @ b, ops.matmul(a, b, partials_type=popxl.float32)],
        a,
        np.ones((48, 64), np.float16),
        engineOptions=OVERFLOWS[overflow],
        enableStochasticRounding=at_random,
    )
    assert shares(ir) == [48]
    in_half, in_float32 = runs(ir, options=options)
    np.testing.assert_array_equal(in_float32[1:], 49152)
    np.testing.assert_array_equal(in_half[1:], expected)
    assert np.isnan(in_half[0]).all()


CONVOLUTIONS = {  # the input, the weight, and the stride, padding, dilation and groups
    "plain": ((2, 20, 6, 7), (21, 20, 3, 3), 1, 1, 1, 1),
    "strided groups": ((2, 24, 9, 8), (36, 12, 3, 2), 2, 1, 1, 2),
    "dilated line": ((2, 70, 44), (18, 70, 9), 3, 4, 2, 1),
    "depthwise": ((2, 35, 6, 7), (35, 1, 5, 5), 1, 2, 1, 35),
    "sparse volume": ((2, 18, 5, 5, 5), (40, 18, 1, 1, 1), 2, 0, 1, 1),
}


def convolutions(name, **settings):
    """Random x, w and dy, and an Ir for the convolution and its two gradients."""
    x_shape, w_shape, stride, padding, dilation, groups = CONVOLUTIONS[name]
    rank, x, w = len(x_shape) - 2, steps(*x_shape), steps(*w_shape)
    sizes = [
        (n + 2 * padding - dilation * (k - 1) - 1) // stride + 1
        for n, k in zip(x_shape[2:], w_shape[2:], strict=True)
    ]
    dy = steps(len(x), len(w), *sizes)

    def three(x, w, dy):
        y = ops.conv(x, w, [stride] * rank, [padding] * 2 * rank, [dilation] * rank, groups)
        given = y.producer.attributes
        return [y, conv_weight_grad(x, dy, w.shape, given), conv_input_grad(dy, w, x.shape, given)]

    return x, w, dy, half(three, x, w, dy, **settings)


@BACK_ENDS
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_and_its_gradients_follow_the_rule(name, options):
    x, w, dy, ir = convolutions(name)
    stride, padding, dilation, groups = CONVOLUTIONS[name][2:]
    y, dw, dx = runs(ir, options=options)
    forward_share, weight_share, input_share, *_ = shares(ir)
    # Which position each tap reads at each place, or -1 in the padding.
    numbers = np.pad(np.arange(x[0, 0].size).reshape(x.shape[2:]), padding, constant_values=-1)
    places, taps = (np.array(list(np.ndindex(t.shape[2:]))) for t in (dy, w))
    reads = numbers[tuple((places[:, None] * stride + taps * dilation).T)].T
    for g in range(groups):
        image, y_g, dy_g, dx_g = (np.split(t.reshape(*t.shape[:2], -1), groups, 1)[g] for t in (x, y, dy, dx))
        w_g, dw_g = (np.split(t.reshape(*t.shape[:2], -1), groups)[g] for t in (w, dw))
        patches = np.where(reads < 0, 0, image[:, :, reads]).transpose(0, 2, 3, 1).reshape(-1, w_g[0].size)
        expected = rule(patches, w_g.T.reshape(-1, len(w_g)), forward_share)
        np.testing.assert_array_equal(y_g.transpose(0, 2, 1).reshape(expected.shape), expected)
        expected = rule(dy_g.transpose(1, 0, 2).reshape(len(w_g), -1), patches, weight_share)
        np.testing.assert_array_equal(dw_g.transpose(0, 2, 1).reshape(expected.shape), expected)
        for position, index in enumerate(np.ndindex(x.shape[2:])):
            in_phase = np.flatnonzero(((np.array(index) + padding - taps * dilation) % stride == 0).all(1))[
                ::-1
            ]
            terms = np.einsum("nmp,pt->ntm", dy_g, reads[:, in_phase] == position).reshape(len(x), -1)
            filters = w_g[:, :, in_phase].transpose(2, 0, 1).reshape(-1, w.shape[1])
            expected = rule(terms, filters, input_share) if len(in_phase) else 0
            np.testing.assert_array_equal(dx_g[:, :, position], expected)


def test_a_transposed_convolution_is_near_pytorchs():
    x, w = steps(2, 40, 4, 5), steps(40, 6, 3, 4)
    ir = half(lambda x, w: ops.conv_transpose(x, w, (2, 3), (1, 2, 1, 2), output_padding=(1, 2)), x, w)
    exact = torch.conv_transpose2d(
        torch.tensor(x).double(), torch.tensor(w).double(), None, (2, 3), (1, 2), (1, 2)
    )
    (found,) = runs(ir)
    np.testing.assert_allclose(found, exact, atol=2 * 2**-4)  # two steps of float16, for sums above 64
    assert (found != exact.numpy().astype(np.float16)).mean() > 0.1


@BACK_ENDS
@pytest.mark.parametrize("first", [1, -1, 2.0**-16], ids=["positive", "negative", "subnormal"])
def test_running_sums_that_round_at_random_have_no_bias(first, options):
    """Each later block adds a quarter of the spacing, which rounding to nearest loses."""
    blocks, spacing = 12, math.copysign(float(np.spacing(np.float16(abs(first)))), first)
    a, b = (
        np.zeros((96, 16 * (blocks + 1)), np.float16),
        np.full((16 * (blocks + 1), 128), 2.0**-12, np.float16),
    )
    a[:, 0], a[:, 16::16] = first * 2**12, spacing * 2**10
    ir = half(lambda a, b: a @ b, a, b, enableStochasticRounding=True)
    assert shares(ir) == [len(b)]
    once, again = ((product.astype(float) - first) / spacing for product in runs(ir, 2, options))
    assert once.mean() == pytest.approx(blocks / 4, abs=0.02)
    assert once.var() == pytest.approx(blocks * 3 / 16, rel=0.1)
    assert abs(np.corrcoef(once.ravel(), again.ravel())[0, 1]) < 0.15
    np.testing.assert_array_equal(runs(half(lambda a, b: a @ b, a, b), options=options), first)


def test_the_noise_depends_on_no_layout_pass_or_back_end():
    def products(a, b, tall, small):
        transposed = a.transpose((0, 2, 1)) @ b.transpose((0, 2, 1))
        return [
            transposed,
            (tall @ small).T * 2,
            tall.T @ tall,
            tall.reshape((4, -1, 40)) @ small,
            tall @ tall[0],
            tall[:3] @ tall.T,
        ]

    arrays = steps(2, 90, 50), steps(2, 7, 90), steps(1300, 40), steps(40, 3)
    settings = {"enableStochasticRounding": True}
    irs = [convolutions(name, **settings)[-1] for name in ("strided groups", "dilated line", "depthwise")]
    for ir in (half(products, *arrays, **settings), *irs):
        found = runs(ir)
        for options in (
            REFERENCE,
            popxl.CompilationOptions(disabled=["forward_copies", "epilogues", "channels_last"]),
        ):
            for ours, other in zip(found, runs(ir, options=options), strict=True):
                assert (ours != other).mean() < 0.002  # a tie within float32's rounding may fall either way


def test_no_thread_count_or_instruction_set_changes_a_result():
    def products(a, b, x, w):
        y = ops.conv(x, w)
        return [
            a @ b,
            a[0] @ b,
            a[0] @ a.T,
            a[:3] @ a.T,
            a[:, :9].T @ a[:, 9:59],
            y,
            conv_weight_grad(x, y, w.shape, y.producer.attributes),
        ]

    shapes = (1100, 130), (130, 109), (3, 12, 30, 30), (50, 12, 3, 3)
    arrays = [rng.normal(size=shape).astype(np.float16) for shape in shapes]
    ir = half(products, *arrays, tiles=64, enableStochasticRounding=True)
    expected, threads, best = runs(ir), _popxl_engine.thread_count(), _popxl_engine.active_isa()
    try:
        for count, isa in [(1, best), *((3, isa) for isa in _popxl_engine.supported_isas())]:
            _popxl_engine.set_thread_count(count)
            _popxl_engine.set_active_isa(isa)
            for found, wanted in zip(runs(ir), expected, strict=True):
                # Without a fused multiply-add, the noise may differ in its last bit.
                assert (found != wanted).mean() <= (0 if isa == best else 0.002)
    finally:
        _popxl_engine.set_thread_count(threads)
        _popxl_engine.set_active_isa(best)


@pytest.mark.parametrize("op", [ops.conv, ops.conv_transpose], ids=lambda op: op.__name__)
def test_the_matmul_option_does_not_reach_a_convolution_made_of_matmuls(op):
    def with_gradients(x, w):
        graph = x.ir.create_graph(lambda x, w: op(x, w), x, w)
        info, site = popxl.transforms.autodiff(graph), ops.call_with_info(graph, x, w)
        return [*site.outputs, *ops.call(info.graph, x, inputs_dict=info.inputs_dict(site))]

    arrays = steps(2, 40, 30), steps(40, 40, 1)
    found, expected = (
        runs(
            half(with_gradients, *arrays, partialsTypeMatMuls=name, convolutionOptions={}), options=REFERENCE
        )
        for name in ("half", "float")
    )
    np.testing.assert_equal(found, expected)


@pytest.mark.parametrize(
    ("left", "right"), [((20, 24), (3, 24, 20)), ((2, 3, 1, 20, 24), (3, 2, 24, 20)), ((24,), (3, 24, 20))]
)
def test_the_gradient_of_a_broadcast_operand_has_half_partials(left, right):
    a, b = (torch.tensor(steps(*shape), dtype=float, requires_grad=True) for shape in (left, right))
    seed = steps(*(a @ b).shape)
    exact = [g.numpy() for g in torch.autograd.grad(a @ b, (a, b), torch.tensor(seed, dtype=float))]

    def gradients(a, b, seed):
        graph = a.ir.create_graph(lambda a, b: a @ b, a, b)
        info, site = popxl.transforms.autodiff(graph), ops.call_with_info(graph, a, b)
        return ops.call(info.graph, seed, inputs_dict=info.inputs_dict(site))

    arrays = (*(t.detach().half().numpy() for t in (a, b)), seed)
    once, halved = (runs(half(gradients, *arrays, partialsTypeMatMuls=name)) for name in ("float", "half"))
    np.testing.assert_equal(once, [g.astype(np.float16) for g in exact])
    assert (halved[0] != once[0]).any()
    for found, expected in zip(halved, exact, strict=True):
        np.testing.assert_allclose(found, expected, 4e-3, 0.02)


class ScaledProduct(torch.nn.Module):
    def forward(self, a):
        return torch.addmm(a, a, a, beta=2, alpha=0.5)


def test_an_imported_product_that_is_scaled_has_half_partials_or_refuses_them():
    x = steps(40, 40)

    def imported(a):
        return popxl.from_torch(ScaledProduct(), torch.tensor(x))(a)

    ir = half(imported, x)
    expected = 0.5 * rule(x, x, *shares(ir)).astype(float) + 2 * x
    np.testing.assert_array_equal(runs(ir)[0], expected.astype(np.float16))
    late = half(imported, x, partialsTypeMatMuls="")
    late.options.partialsTypeMatMuls = "half"
    with pytest.raises(popxl.errors.CoreError, match="imported before"):
        popxl.Session(late)


@pytest.mark.parametrize("disabled", [(), ("jit",)])
def test_a_kernels_product_has_one_running_sum(disabled):
    def on_tiles(a, b):
        return popxl.tiles.map(ops.matmul, *(popxl.tiles.put(t, [0, 1]) for t in (a, b))).tensor

    a, b = steps(2, 3, 400), steps(2, 400, 5)
    ir = half(on_tiles, a, b, tiles=popxl.Chip().tiles)
    (found,) = runs(ir, options=popxl.CompilationOptions(disabled=disabled))
    np.testing.assert_array_equal(found, rule(a, b, share=400))
