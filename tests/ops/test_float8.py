import re

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.errors import CoreError, DeviceApplicationError, GradientError
from popxl.fp8_utils import host_pow2scale_cast_from_fp8, host_pow2scale_cast_to_fp8
from tests.ops.programs import BACKENDS, build, evaluate, gradients_of, numpy_dtype

CODES = np.arange(256, dtype=np.uint8)
HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16)
SCALES = np.arange(-32, 32, dtype=np.int32)

both_formats = pytest.mark.parametrize("dtype", [popxl.float8_143, popxl.float8_152], ids=lambda d: d.name)


def every_code(dtype):
    return CODES.view(numpy_dtype(dtype.name))


def near_every_tie(dtype):
    values = every_code(dtype)[:128].astype(np.float32)
    ties = values + np.diff(values, append=2 * values[-1] - values[-2]) / 2
    near = np.concatenate(
        [np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf), np.float32([1e-45, 3e38])]
    )
    return np.concatenate([near, -near])


def assert_cast_to(dtype, data, scale):
    with np.errstate(all="ignore"):
        expected = (data.astype(np.float32) * np.float32(2.0**scale)).astype(numpy_dtype(dtype.name))
    assert host_pow2scale_cast_to_fp8(data, dtype, scale).tobytes() == expected.tobytes()
    for (found,) in evaluate(
        lambda t, s: ops.pow2scale_cast_to_fp8(t, s, dtype), data, np.int32(scale)
    ).values():
        np.testing.assert_array_equal(found.view(np.uint8), expected.view(np.uint8))


@both_formats
@pytest.mark.parametrize("scale", [-32, -7, 0, 9, 31])
def test_casts_to_float8_match_the_host_byte_for_byte(dtype, scale):
    assert_cast_to(dtype, HALVES, scale)
    with np.errstate(over="ignore"):
        assert_cast_to(dtype, near_every_tie(dtype) * np.float32(2.0**-scale), scale)


@both_formats
@pytest.mark.parametrize("target", [popxl.float16, popxl.float32])
def test_every_code_decodes_at_every_scale(dtype, target):
    codes = np.tile(every_code(dtype), (len(SCALES), 1))
    expected = [host_pow2scale_cast_from_fp8(codes[0], target, scale) for scale in SCALES]
    results = evaluate(
        lambda t, s: ops.pow2scale_cast_from_fp8(t, s, target), codes, SCALES, replicas=len(SCALES)
    )
    for (found,) in results.values():
        np.testing.assert_array_equal(found, np.stack(expected), strict=True)


@pytest.mark.parametrize(("value", "scale", "expected"), [(2.0**15, -30, 4), (2.0**-17, 30, 0.25)])
def test_a_product_is_scaled_before_it_is_rounded(value, scale, expected):
    vector = np.full(4, value, numpy_dtype("float8_152"))
    for (found,) in evaluate(ops.matmul_pow2scaled, vector, vector, np.int32(scale)).values():
        assert found == expected


def two_casts(t, first, second):
    good = ops.pow2scale_cast_to_fp8(t, first, popxl.float8_143)
    return good, ops.pow2scale_cast_to_fp8(t, second, popxl.float8_143)


@pytest.mark.parametrize("backend", BACKENDS.values())
@pytest.mark.parametrize("scale", [32, -33, 2**31 - 1, -(2**31)])
def test_a_scale_out_of_range_names_its_op_and_spares_the_session(backend, scale):
    ir, feeds, outputs = build(two_casts, [np.float32(1), np.int32(0), np.int32(0)])
    line = two_casts.__code__.co_firstlineno + 2
    with popxl.Session(ir, options=popxl.CompilationOptions(backend=backend())) as session:
        with pytest.raises(DeviceApplicationError, match=f"log2_scale is {scale}") as raised:
            session.run({**feeds, list(feeds)[-1]: np.int32(scale)})
        assert re.search(rf"pow2scale_cast_to_fp8.*test_float8\.py:{line}\b", str(raised.value))
        assert session.run(feeds)[outputs[1]].tobytes() == b"\x40"


def test_the_option_counts_as_it_is_when_the_session_is_made():
    ir, feeds, outputs = build(
        lambda t: two_casts(t, popxl.constant(0), popxl.constant(999)), [np.float32(1)]
    )
    checked = popxl.Session(ir)
    ir.options.throwIfLog2ScaleTensorNotInRange = False
    unchecked = popxl.Session(ir)
    with checked, pytest.raises(DeviceApplicationError):
        checked.run(feeds)
    with unchecked:
        assert unchecked.run(feeds)[outputs[0]].tobytes() == b"\x40"


def test_only_the_scale_may_be_on_another_ipu():
    def product(t, scale):
        far = t.copy_to_ipu(1)
        with pytest.raises(ValueError, match="ipu_copy"):
            ops.matmul_pow2scaled(t, far, scale)
        with popxl.ipu(1):
            return ops.matmul_pow2scaled(far, far, scale), ops.pow2scale_cast_from_fp8(far, scale, popxl.half)

    for total, decoded in evaluate(product, np.ones(3, numpy_dtype("float8_143")), np.int32(1)).values():
        assert (total, decoded.tolist()) == (6, [2, 2, 2])


def test_a_gradient_is_refused_even_if_another_path_has_one():
    def quantised(t):
        scale = popxl.constant(0)
        return ops.pow2scale_cast_from_fp8(
            ops.pow2scale_cast_to_fp8(t, scale, popxl.float8_143), scale, t.dtype
        )

    x = np.float32([1.1, 2.2])
    with pytest.raises(GradientError, match=r"pow2scale_cast_from_fp8 at .*test_float8\.py"):
        build(gradients_of(lambda t: t + quantised(t), 1, [0]), [x, x])
    for (found,) in evaluate(gradients_of(lambda t: t + (quantised(t) - t).detach(), 1, [0]), x, x).values():
        np.testing.assert_array_equal(found, x)


def through_a_variable(t):
    return ops.var_updates.copy_var_update_(popxl.variable(np.zeros(t.shape), t.dtype), t)


def through_a_buffer(t):
    buffer = popxl.remote_buffer(t.shape, t.dtype)
    ops.remote_store(buffer, 0, t)
    return ops.remote_load(buffer, 0)


def through_graphs(t):
    graph = popxl.gir().create_graph(lambda t: t[::-1], t)
    (t,) = ops.repeat(graph, 3, *ops.call(graph, t))
    return ops.conditional(popxl.constant(True), graph, graph, [t], [t])


def index(*values):
    return popxl.constant(values, popxl.uint32)


MOVES = {
    "reshape": lambda t: t.reshape((4, 64)).flatten_().reshape_((1, 16, 16)).flatten(),
    "squeeze": lambda t: ops.squeeze(t.reshape((1, 256))),
    "transpose": lambda t: ops.concat([t.T, t.T_]),
    "concat": lambda t: ops.concat_(ops.split(t, 2, axis=1)[::-1]),
    "slice": lambda t: ops.slice_(ops.subsample(t[::-1], [2, 3]), 1, 5),
    "broadcast": lambda t: ops.broadcast_to(t, (2, 16, 16)),
    "gather": lambda t: [ops.gather(t, index(8, 0, 99), axis, zero_OOR=True) for axis in (0, 1)],
    "dynamic_slice": lambda t: ops.dynamic_slice(t, index(7), [0], [3], False),
    "dynamic_update": lambda t: ops.dynamic_update(t, index(1), t[7:9], [0], [2], False),
    "dynamic_update_": lambda t: ops.dynamic_update_(t, index(1), t[7:9], [0], [2], False),
    "identity": lambda t: ops.print_tensor(ops.identity(t).detach()),
    "init": lambda t: ops.init(t.shape, t.dtype),
    "copies": lambda t: ops.io_tile_copy(t).copy_to_ipu(1),
    "variable": through_a_variable,
    "remote": through_a_buffer,
    "graphs": through_graphs,
    "all_gather": lambda t: ops.collectives.replicated_all_gather(t),
    "replicated_slice": lambda t: ops.collectives.replicated_slice(t),
}


@both_formats
@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_float8_moves_as_bytes_do(dtype, move):
    codes = np.stack([CODES, CODES[::-1]]).reshape(2, 16, 16)
    expected = evaluate(move, codes, replicas=2)["reference"]
    for results in evaluate(move, codes.view(numpy_dtype(dtype.name)), replicas=2).values():
        for found, wanted in zip(results, expected, strict=True):
            assert found.dtype == numpy_dtype(dtype.name)
            np.testing.assert_array_equal(found.view(np.uint8), wanted)


@pytest.mark.parametrize("compute", [lambda t: t + t, lambda t: t @ t, ops.sum, ops.relu, ops.exp])
def test_other_arithmetic_is_refused(compute):
    with pytest.raises(CoreError, match="float8_143"):
        build(compute, [every_code(popxl.float8_143)])
