"""The generated code sets the chip's modes and seeds, and computes in float8 with PopLibs' calls."""

import struct

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.compiler.rounding import run_key
from popxl.ops.indexing import put_along_axis_
from tests.backends.poplar.conftest import ON_IPUS
from tests.backends.poplar.test_export import graph_code
from tests.building import store


@pytest.mark.skipif(ON_IPUS, reason="only the double keeps a log")
def test_each_run_sets_the_modes_and_seeds_all_replicas_alike(sdk, tmp_path, monkeypatch):
    monkeypatch.setenv("POPLAR_DOUBLE_LOG", str(log := tmp_path / "log"))
    ir = popxl.Ir(2)
    ir.options.enableStochasticRounding, ir.options.stochasticRoundingSeed = True, 5
    ir.options.enableFloatingPointChecks = True
    with ir.main_graph:
        sink = store(popxl.variable(np.float16(3)) * 2)
    with popxl.Session(ir, "ipu_hw") as session:
        assert [session.run()[sink].tolist() for _ in range(2)] == [[6, 6]] * 2
    expected = ["option target.deterministicWorkers=true"]
    for (key,) in (run_key(5, 0), run_key(5, 1)):
        expected += ["behaviour inv div0 oflo esr nanoo", *[f"seed [{key}, {key}, 0]"] * 2, "rounding on"]
    assert log.read_text().splitlines() == expected


def test_replicas_round_alike_after_doing_different_work(sdk):
    ir, sinks = popxl.Ir(2), {}
    ir.options.enableStochasticRounding = True

    def nested(t, seed):
        return ops.dropout(t, seed, 0.5) * 3

    def step(after):
        sinks[after] = store(weight + 2.0**-12)  # a quarter of the way to the next number

    with ir.main_graph, popxl.in_sequence():
        weight, index = popxl.variable(np.ones(256, np.float16)), ops.replication_index()
        seed = ops.broadcast_to(ops.cast(index, popxl.uint32), (2,))
        store(ops.dropout(weight, seed, 0.5))
        step("dropout")
        branches = [ir.create_graph(f, weight, seed) for f in (nested, lambda t, seed: t * 5)]
        given = [weight, seed]
        store(ops.conditional(ops.cast(index, popxl.bool), *branches, given, given)[0])
        step("branch")
        store(put_along_axis_(weight + 0, index.reshape((1,)), weight[:1], 0, "sum"))
        step("scatter")
        store(ops.collectives.replicated_all_reduce(weight))
        step("collective")
    with popxl.Session(ir, "ipu_hw") as session:
        outputs = [session.run() for _ in range(2)]
    rounded = {(after, run): outputs[run][sink] for after, sink in sinks.items() for run in (0, 1)}
    for where, (first, second) in rounded.items():
        np.testing.assert_array_equal(first, second, str(where))
        assert np.mean(first > 1) == pytest.approx(0.25, abs=0.1)
    assert len({values.tobytes() for values in rounded.values()}) == len(rounded)


@pytest.mark.parametrize(("architecture", "mode"), [("ipu2", None), ("ipu21", "false")])
def test_overflow_and_float8_agree_with_the_engine(sdk, tmp_path, monkeypatch, architecture, mode):
    monkeypatch.setenv("POPLAR_DOUBLE_ARCHITECTURE", architecture)
    monkeypatch.setenv("POPLAR_DOUBLE_LOG", str(log := tmp_path / "log"))
    ir, formats = popxl.Ir(), (popxl.float8_143, popxl.float8_152)
    ir.options.enableStochasticRounding = bool(mode)  # which must not reach float8
    if mode:
        ir.options.engineOptions["debug.nanOverflowMode"] = mode
    numbers = np.ldexp(np.arange(-32, 33, dtype=np.float32), np.arange(-22, 15)[:, None])
    small = np.random.default_rng(0).integers(-3, 4, (2, 2, 3, 3)).astype(np.float32)
    with ir.main_graph:
        scale, zero = popxl.variable(np.int32(-2)), popxl.constant(0, popxl.int32)
        overflowed = store(popxl.variable(np.float16([60000, -60000, 1])) * 2)
        wide = popxl.variable(np.append(numbers, np.float32([np.inf, np.nan])))
        results = [ops.cast(ops.pow2scale_cast_to_fp8(wide, scale, f), popxl.float32) for f in formats]
        a, b = (ops.pow2scale_cast_to_fp8(popxl.variable(small), zero, f) for f in formats)
        results += [ops.matmul_pow2scaled(a, b, scale), ops.conv_pow2scaled(b, a, scale, padding=(1,) * 4)]
        sinks = [store(t) for t in (*results, ops.conv_transpose_pow2scaled(a, b, scale))]
    outputs = []
    for device in ("ipu_hw", "cpu"):
        with popxl.Session(ir, device) as session:
            outputs.append(session.run())
    found, expected = outputs
    np.testing.assert_array_equal(found[overflowed], [65504, -65504, 2] if mode else [np.nan, np.nan, 2])
    for sink in sinks:
        np.testing.assert_array_equal(found[sink], expected[sink])
    assert ON_IPUS or log.read_text().count("float8 product") == (3 if architecture == "ipu21" else 0)


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ({}, "false, false, false, false, true"),
        ({"debug.nanOverflowMode": "true"}, "false, false, false, false, true"),
        ({"debug.nanOverflowMode": "false"}, "false, false, false, false, false"),
        ({"debug.floatPointOpException": "true"}, "true, false, false, false, true"),
    ],
)
def test_an_export_sets_the_modes(ir, tmp_path, engine, flags):
    ir.options.engineOptions = engine
    code = graph_code(ir, tmp_path, popxl.variable(np.float16(3)) * 2)
    assert f"FloatingPointBehaviour({flags})" in code


def test_an_export_has_the_seed_and_the_planners_defaults(ir, tmp_path):
    ir.options.engineOptions = {"prng.enableStochasticRounding": "true", "prng.seed": "9"}
    ir.options.matmulOptions["availableMemoryProportion"] = "0.25"
    ir.options.convolutionOptions = {"partialsType": "half", "availableMemoryProportion": "0.5"}
    x = ops.host_load(popxl.h2d_stream((1, 2, 3, 3), popxl.float16))
    code = graph_code(ir, tmp_path, x @ x, ops.conv(x, x))
    assert '{{"partialsType", "float"}, {"availableMemoryProportion", "0.25"}}' in code
    assert (
        '{{"partialsType", "half"}, {"availableMemoryProportion", "0.5"}, {"pass", "INFERENCE_FWD"}}' in code
    )
    assert "poprand" in (tmp_path / "CMakeLists.txt").read_text()
    assert (tmp_path / "data" / "weights.bin").read_bytes().endswith(struct.pack("<I", *run_key(9, 0)))
