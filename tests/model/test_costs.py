"""The prices of ops, and the planner."""

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.compiler.target import OpQuery, Unsupported
from popxl.errors import UnsupportedOpError
from popxl.model import IpuCosts, cost_model
from tests.building import refused, spec, store
from tests.model.programs import estimate, keep, load, program, weight


def matmul(m, k, n, dtype=popxl.float16, chip=None, settings=None, **planning):
    def build():
        keep(ops.matmul(weight(m, k, dtype=dtype), weight(k, n, dtype=dtype), **planning))

    return estimate(build, chip, **settings or {})


@pytest.mark.parametrize(
    ("chip", "dtype", "partials", "peak_tflops"),
    [
        ("gc200", popxl.float16, popxl.float16, 250),
        ("gc200", popxl.float16, popxl.float32, 125),
        ("gc200", popxl.float32, popxl.float16, 62.5),
        ("bow", popxl.float16, popxl.float16, 349),
        ("c600", popxl.float16, popxl.float16, 280),
    ],
)
def test_a_large_matmul_comes_near_the_data_sheet_and_never_beats_it(chip, dtype, partials, peak_tflops):
    profile = matmul(4096, 4096, 4096, dtype, chip, partials_type=partials)
    assert profile.ipus[0].flops == 2 * 4096**3
    assert 0.55 * peak_tflops < 2 * 4096**3 / profile.seconds / 1e12 < peak_tflops


def test_the_session_option_sets_the_default_partials():
    half = matmul(1024, 1024, 1024, settings={"partialsTypeMatMuls": "half"})
    assert half.cycles == matmul(1024, 1024, 1024, partials_type=popxl.float16).cycles
    assert half.cycles < matmul(1024, 1024, 1024).cycles


def test_a_lower_proportion_trades_cycles_for_memory():
    proportions = (0.6, 0.2, 0.05)
    profiles = [matmul(2048, 4096, 4096, available_memory_proportion=p) for p in proportions]
    assert profiles[0].cycles < profiles[1].cycles < profiles[2].cycles
    for proportion, profile in zip(proportions, profiles, strict=True):
        (ipu,) = profile.ipus
        assert ipu.peak_bytes - ipu.always_live_bytes <= proportion * ipu.capacity_bytes
    least = matmul(2048, 4096, 4096, available_memory_proportion=0)
    assert (
        least.ipus[0].max_tile_bytes < profiles[2].ipus[0].max_tile_bytes < profiles[0].ipus[0].max_tile_bytes
    )


def test_a_shared_weight_is_one_long_product():
    assert (
        estimate(lambda: keep(weight(8, 128, 512) @ weight(512, 256))).cycles == matmul(1024, 512, 256).cycles
    )


def test_a_softmax_and_its_gradient_cost_what_they_do_on_the_flattened_rows():
    def build(*shape):
        x = weight(*shape)
        graph = popxl.gir().create_graph(ops.softmax, x, 1)
        grad = popxl.transforms.autodiff(graph)
        site = ops.call_with_info(graph, x)
        keep(*ops.call(grad.graph, x, inputs_dict=grad.inputs_dict(site)))

    assert estimate(lambda: build(8, 16, 4096)).by_op == estimate(lambda: build(8, 16 * 4096)).by_op


def test_a_convolution_and_its_gradients_each_do_the_same_arithmetic():
    def build(**planning):
        x, w = weight(4, 32, 28, 28), weight(64, 16, 3, 3)
        graph = popxl.gir().create_graph(
            lambda a, b: ops.conv(a, b, padding=(1,) * 4, groups=2, **planning), x, w
        )
        grad = popxl.transforms.autodiff(graph)
        site = ops.call_with_info(graph, x, w)
        for t in ops.call(grad.graph, site.outputs[0], inputs_dict=grad.inputs_dict(site)):
            keep(t)

    profile = estimate(build)
    flops = dict.fromkeys(["conv", "conv_input_grad", "conv_weight_grad"], 2 * 4 * 28 * 28 * 64 * 16 * 9)
    assert {share.name: share.flops for share in profile.by_op} == flops
    assert estimate(lambda: build(partials_types=["half"])).cycles < profile.cycles
    frugal = estimate(lambda: build(available_memory_proportions=[0.005]))
    assert frugal.ipus[0].peak_bytes < profile.ipus[0].peak_bytes


def test_a_custom_op_costs_what_its_body_does():
    def body(x, w):
        return ops.tanh(x @ w)

    custom, plain = (
        estimate(lambda f=f: keep(f(weight(64, 64), weight(64, 64)))) for f in (popxl.custom_op(body), body)
    )
    assert custom.cycles == plain.cycles
    assert [(share.name[-5:], share.executions) for share in custom.by_op] == [(".body", 1)]


def float8_product():
    lhs, rhs = (load(512, 512, dtype=popxl.float8_143) for _ in range(2))
    store(ops.matmul_pow2scaled(lhs, rhs, popxl.constant(0, popxl.int32)))


def test_float8_needs_a_c600():
    ir = program(float8_product)
    assert popxl.estimate(ir).chip.name == cost_model(ir).chip.name == "c600"
    assert popxl.Session(ir, "ipu_model").profile().chip.name == "c600"
    with refused(UnsupportedOpError, "the gc200 has no float8"):
        popxl.estimate(ir, "gc200")
    with refused(UnsupportedOpError, "the bow has no float8"):
        popxl.Session(ir, "Bow-POD16")


def unary(kind, t):
    return OpQuery(kind, {}, {"t": t}, (t,))


def test_the_cost_model_answers_as_a_back_end():
    costs, t = IpuCosts(), spec(1024, 1024)
    product = OpQuery("matmul", {}, {"lhs": t, "rhs": t}, (t,))
    assert costs.cost(product) == pytest.approx(matmul(1024, 1024, 1024, popxl.float32).cycles, abs=2)
    assert IpuCosts(tiles=100).cost(product) > 5 * costs.cost(product)
    assert "float8" in costs.cost(unary("copy", spec(4, dtype=popxl.float8_143))).reason
    assert isinstance(costs.cost(unary("custom.mine", t)), Unsupported)
    assert isinstance(costs.group_cost([product, unary("custom.mine", t)]), Unsupported)

    chain = [unary(kind, t) for kind in ("exp", "negate", "relu")]
    assert max(map(costs.cost, chain)) < costs.group_cost(chain) < sum(map(costs.cost, chain))
    assert costs.group_cost([chain[0], product, chain[1]]) == sum(map(costs.cost, [*chain[:2], product]))


def test_empty_tensors_cost_no_arithmetic():
    def build():
        empty = popxl.variable(np.zeros((0, 4), np.float16))
        for t in (empty @ weight(4, 4), ops.softmax(empty, 1), ops.sum(empty, 0), ops.argsort(empty)):
            store(t)

    assert estimate(build).ipus[0].flops == 0
