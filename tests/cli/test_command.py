"""The `popxl` command, and `popxl profile` in a process of its own as a user runs it."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import popxl
from popxl import cli

HELPER = """
import numpy as np, popxl

def session(rows, device="cpu", dtype=popxl.float32):
    ir = popxl.Ir()
    with ir.main_graph:
        w = popxl.variable(popxl.DeferredData((rows, 1024), dtype, lambda: np.ones((rows, 1024))), name="wé")
        popxl.ops.host_store(popxl.d2h_stream(w.shape, w.dtype), w)
    return popxl.Session(ir, device)
"""


@pytest.fixture
def profile(tmp_path):
    def run(script, *command, **environment):
        (tmp_path / "app").mkdir()
        (tmp_path / "app/helper.py").write_text(HELPER, encoding="utf-8")
        (tmp_path / "app/train.py").write_text(script, encoding="utf-8-sig", newline="\r\n")
        return subprocess.run(
            [sys.executable, "-m", "popxl", "profile", *command],
            cwd=tmp_path,
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )

    return run


def test_ranges_are_measured_in_a_script_that_does_not_ask(profile, tmp_path):
    script = """
import numpy as np, popxl
ir = popxl.Ir()
with ir.main_graph:
    y = popxl.variable(np.float16([1e-4, 1])) * 1e-4
    popxl.ops.host_store(popxl.d2h_stream(y.shape, y.dtype), y)
with popxl.Session(ir) as session:
    session.run()
"""
    result = profile(script, "--ranges", "--json", "figures.json", "app/train.py")
    assert ["train.py:5", "mul", "2", "50%"] in [line.split()[:4] for line in result.stdout.splitlines()]
    assert json.loads((tmp_path / "figures.json").read_text())["ranges"]["lines"][0]["underflows"] == 1
    assert 'id="ranges"' in (tmp_path / "popxl_report.html").read_text(encoding="utf-8")


def test_a_while_loop_is_reported_again_with_the_trips_of_the_last_run(profile, tmp_path):
    script = """
import popxl
with (ir := popxl.Ir()).main_graph:
    x = popxl.variable(5)
    graphs = [ir.create_graph(f, x) for f in (lambda x: popxl.ops.cast(x, popxl.bool), lambda x: x - 1)]
    popxl.ops.while_loop(*graphs, x)
    popxl.ops.while_loop(*graphs, x)
with popxl.Session(ir) as session:
    session.run()
"""
    result = profile(script, "--trips", "train.py:7=30", "--json", "figures.json", "app/train.py")
    assert "after its last run" in result.stdout
    loops = json.loads((tmp_path / "figures.json").read_text())["loops"]
    assert [(loop["trips"], loop["basis"]) for loop in loops] == [(5, "run"), (30, "argument")]


def test_a_script_runs_as_main_and_each_session_is_reported(profile, tmp_path):
    script = """
import contextlib, io, os, pickle, sys
from helper import session

class Own: pass

if __name__ == "__main__":
    print(sys.argv, __file__, type(pickle.loads(pickle.dumps(Own()))) is Own)
    os.chdir("app")
    with session(2) as first:
        print("sum", *(y.sum() for y in first.run().values()), first.profile().chip.name)
    with contextlib.redirect_stdout(io.StringIO()):
        session(64, "ipu_model")
    sys.exit(7)
"""
    command = ["app/train.py", "--", "-o", "x y", "--help"]
    result = profile(script, "--chip", "bow", "--json", "p.json", "--trace", "t.json", *command)
    assert (result.returncode, result.stderr) == (7, "")
    assert f"{command} {tmp_path / 'app/train.py'} True" in result.stdout
    assert "sum 2048.0 gc200" in result.stdout and result.stdout.count("1 IPU (bow)") == 2
    assert "Session 2, made at helper.py:9" in result.stdout
    written = {"popxl_report.html", "popxl_report_2.html", "p.json", "p_2.json", "t.json", "t_2.json"}
    assert {path.name for path in tmp_path.iterdir()} == {"app", *written}
    for name, rows in ("p.json", 2), ("p_2.json", 64):
        live = json.loads((tmp_path / name).read_text())["ipus"][0]["live_at_peak"]
        assert [t["nbytes"] for t in live if t["name"] == "wé"] == [rows * 4096]


def test_a_program_that_does_not_fit_is_reported_and_still_fails(profile, tmp_path):
    script = "import helper\nhelper.session(250_000, 'ipu_model')"
    result = profile(script, "-o", "big.html", "app/train.py", PYTHONIOENCODING="ascii")
    assert result.returncode == 1 and "OutOfMemoryError" in result.stderr
    assert result.stderr.splitlines()[1].startswith(f'  File "{tmp_path / "app/train.py"}", line 2')
    assert "out of memory" in result.stdout and r"w\xe9" in result.stdout
    assert "Does not fit" in (tmp_path / "big.html").read_text(encoding="utf-8")


def test_a_failed_estimate_leaves_the_script_alone_and_a_crash_loses_no_report(profile, tmp_path):
    script = (
        "import helper, os, popxl\nhelper.session(2, dtype=popxl.float8_143)\nhelper.session(2)\nos._exit(3)"
    )
    result = profile(script, "--chip", "gc200", "app/train.py")
    assert result.returncode == 3 and "no report for Session 1" in result.stderr and "float8" in result.stderr
    assert "Session 2" in result.stdout and (tmp_path / "popxl_report_2.html").exists()


def test_a_script_that_makes_no_session_is_told_so(profile):
    result = profile("def broken(:", "app/train.py")
    assert result.returncode == 1 and "SyntaxError" in result.stderr and "made no Session" in result.stderr


def test_the_example_shows_its_bottleneck(profile):
    result = profile("", str(Path(__file__).parents[2] / "examples/pipeline_profile.py"))
    assert result.returncode == 0 and "IPU 2 is the bottleneck" in result.stdout
    assert "warning" not in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["missing.py"], "cannot read 'missing.py'"),
        (["."], "cannot read '.'"),
        (["-o", "no/report.html", "a.py"], "there is no folder"),
        (["-o", ".", "a.py"], "is a folder"),
        (["-o", "long" * 100, "a.py"], "cannot write 'long"),
        (["--trace", "train.py", "data"], "will not overwrite the script"),
        (["--trace", "out", "--json", "./out", __file__], "a file of their own"),
        (["--chip", "gc9", "a.py"], "invalid choice"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stop:
        cli.main(["profile", *arguments])
    assert stop.value.code and message in f"{stop.value.code}{capsys.readouterr().err}"
    assert not list(tmp_path.iterdir())


def test_the_version_is_that_of_the_package(capsys):
    with pytest.raises(SystemExit) as stop:
        cli.main(["--version"])
    assert (stop.value.code, capsys.readouterr().out) == (0, f"popxl {popxl.__version__}\n")
    assert popxl.__version__ == metadata.version("popxl")


def test_without_a_command_all_are_listed(capsys):
    with pytest.raises(SystemExit):
        cli.main([])
    assert "demo,diff,info,profile,run" in capsys.readouterr().err
