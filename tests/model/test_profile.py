"""The Profile, the chips, and the benchmark's command."""

import json

import numpy as np
import pytest

import popxl
from benchmarks import ipu_model
from benchmarks.ipu import bert
from popxl import ops
from popxl.compiler.options import OPTIMISATIONS
from popxl.model import cost_model
from tests.building import refused, store
from tests.model.programs import estimate, keep, load, program, weight


def network():
    x = load(32, 64)
    with popxl.name_scope("outer"), popxl.name_scope("inner"):
        graph = popxl.gir().create_graph(lambda t, w: ops.gelu(t @ w.T), x, weight(64, 64))
    store(*ops.repeat(graph, 7, x, weight(64, 64)))


def test_breakdowns_name_ops_lines_and_scopes():
    profile = estimate(network)
    executions = {share.name: share.executions for share in profile.by_op}
    assert executions.items() >= {"matmul": 7, "gelu": 7, "host_load": 1}.items()
    line = f"{__file__}:{network.__code__.co_firstlineno + 3}"
    assert [s.name for s in profile.by_line if s.flops] == [line]
    assert [(s.name, s.flops) for s in profile.by_scope if s.flops] == [("outer/inner", 7 * 2 * 32 * 64 * 64)]


def test_to_dict_is_json():
    profile = estimate(network)
    data = profile.to_dict()
    assert json.loads(json.dumps(data, allow_nan=False)) == data
    assert (data["format_version"], data["cycles"], data["chip"]["name"]) == (1, profile.cycles, "gc200")


@pytest.mark.parametrize("disabled", [(), OPTIMISATIONS])
def test_a_session_gives_the_estimate_of_its_snapshot_whatever_its_switches(disabled):
    ir = program(network)
    expected = popxl.estimate(ir, "bow")
    session = popxl.Session(ir, "ipu_model", chip="bow", options=popxl.CompilationOptions(disabled=disabled))
    with ir.main_graph:
        store(load(4))
    assert session.profile() == expected


def test_chips_are_data():
    gc200, bow = (estimate(lambda: keep(weight(99, 99) @ weight(99, 99)), name) for name in ("gc200", "BOW"))
    assert bow.cycles == gc200.cycles
    assert gc200.seconds / bow.seconds == pytest.approx(1.85 / 1.33)
    slower = popxl.Chip.named("gc200").replace(host_bytes_per_second=np.float32(4e9))
    fast, slow = (estimate(lambda: load(2**20), chip).ipus[0].host_cycles for chip in (None, slower))
    assert slow == pytest.approx(2 * fast, abs=1)


@pytest.mark.parametrize(
    ("error", "match", "call"),
    [
        (TypeError, "needs an Ir", lambda: popxl.estimate("model.py")),
        (TypeError, "needs an Ir", lambda: cost_model(popxl.Ir().main_graph)),
        (ValueError, "gc200, bow, c600", lambda: popxl.estimate(popxl.Ir(), "mk3")),
        (ValueError, "gc200, bow, c600", lambda: popxl.Session(program(network), chip="mk3")),
        (TypeError, "a name or a popxl.Chip", lambda: popxl.estimate(popxl.Ir(), 2)),
        (TypeError, "has no speed", lambda: popxl.Chip().replace(speed=2)),
        (ValueError, "tiles must be finite and positive", lambda: popxl.Chip(tiles=0)),
        (ValueError, "numIOTiles", lambda: popxl.estimate(program(network, numIOTiles=1472))),
    ],
)
def test_bad_arguments_are_named(error, match, call):
    with refused(error, match):
        call()


def test_a_program_with_nothing_to_do_takes_no_time():
    assert estimate(lambda: weight(4) + 1).cycles == 0


def test_deep_nesting_and_long_graphs_keep_the_timeline_bounded():
    def build():
        x = weight(4)
        graph = popxl.gir().create_graph(ops.exp, x)
        for _ in range(1100):
            graph = popxl.gir().create_graph(lambda t, inner=graph: ops.call(inner, t), x)
        (x,) = ops.call(graph, x)
        for _ in range(4100):
            x = ops.exp(x)
        keep(x)

    profile = estimate(build)
    assert profile.by_op[0].executions == 4101
    assert len(profile.timeline) <= 4000 and len(profile.ipus[0].memory) <= 2000


def test_the_benchmarks_training_step_does_the_arithmetic_of_a_transformer():
    size = bert.Size(layers=4, width=128, batch=2, sequence=16)
    profile = popxl.estimate(bert.training(size, ipus=4, micro_batches=3))
    forward = 2 * size.tokens * size.width * (12 * size.width + 2 * size.sequence)
    passes = 4  # forward, again, and two for backward
    assert [ipu.flops for ipu in profile.ipus] == [3 * passes * forward] * 4


def test_the_benchmark_reports_errors_and_fails_on_a_miss(tmp_path, capsys):
    lhs, rhs = (1, 64, 32), (1, 32, 16)
    ours = estimate(lambda: ops.scaled_add_(weight(1, 64, 16), weight(*lhs) @ weight(*rhs))).cycles
    path = tmp_path / "made up.csv"
    for factor, status, verdict in ((1.1, 0, "15% met"), (2, 1, "15% MISSED")):
        row = f"sim_matmul,,,groups=1 m=64 k=32 n=16,f16,f32,{ours / factor},"
        path.write_text("\n".join([",".join(ipu_model.COLUMNS), row, "other" + "," * 7]))
        assert ipu_model.main([str(path), "--no-timing"]) == status
        printed = capsys.readouterr().out
        assert f"{factor - 1:.1%}" in printed and verdict in printed and "1 of other" in printed
    with pytest.raises(SystemExit, match="cannot read"):
        ipu_model.main([str(tmp_path / "absent.csv")])
