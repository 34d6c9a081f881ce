"""The generated code sets the chip's modes and seeds. The double records the calls, and does not act on them."""

import struct

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.compiler.rounding import run_key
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


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ({}, None),
        ({"debug.nanOverflowMode": "true"}, "false, false, false, false, true"),
        ({"debug.nanOverflowMode": "false"}, "false, false, false, false, false"),
        ({"debug.floatPointOpException": "true"}, "true, false, false, false, true"),
    ],
)
def test_an_export_sets_the_modes(ir, tmp_path, engine, flags):
    ir.options.engineOptions = engine
    code = graph_code(ir, tmp_path, popxl.variable(np.float16(3)) * 2)
    assert f"FloatingPointBehaviour({flags})" in code if flags else "FloatingPointBehaviour" not in code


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
