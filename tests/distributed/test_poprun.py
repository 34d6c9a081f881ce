"""`poprun`, with the command lines that Graphcore's applications use."""

import json
import os
import sys

import pytest

from popxl.cli import poprun
from tests.distributed.launching import _LOCAL, finish, reports

POPRUN = [sys.executable, "-m", "popxl.cli.poprun"]
LOCAL = f"--mpi-global-args={' '.join(_LOCAL)}"

SCRIPT = """
import json, os, sys
import numpy as np, popdist, popxl
ir = popxl.Ir(replication="popdist")
with ir.main_graph:
    source, sink = popxl.h2d_stream((), popxl.float32), popxl.d2h_stream((), popxl.float32)
    popxl.ops.host_store(sink, popxl.ops.collectives.replicated_all_reduce(popxl.ops.host_load(source)))
with popxl.Session(ir) as session:
    sums = session.run({source: np.float32(10) ** np.float32(ir.instance_replicas)})[sink]
facts = [sums.tolist(), popdist.getNumIpusPerReplica(), sys.argv[2:], os.environ["COLOUR"], sys.stdout.write_through]
with open(f"{sys.argv[1]}/{popdist.getInstanceIndex()}.json", "w") as file:
    json.dump(facts, file)
"""


def test_two_instances_add_up_four_replicas(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    options = "-vv --num-instances 2 --num-replicas=4 --ipus-per-replica 8 --vipu-partition p --num-ilds=1"
    mpi = ["--mpi-global-args", "--tag-output --mca btl tcp", "--mpi-local-args=-x PATH -x COLOUR=red"]
    own = ["--num-replicas", "3", ":", "--mpi-local-args", "-x"]
    script = ["python3", "-u", tmp_path / "train.py", tmp_path, *own]
    result = finish([*POPRUN, *options.split(), LOCAL, *mpi, *script], PYTHONUNBUFFERED="")
    assert reports(tmp_path) == [[[1111, 1111], 8, own, "red", True]] * 2, result.stderr
    assert result.returncode == 0


def test_any_program_runs_and_its_failure_ends_the_job():
    program = ["sh", "-c", 'test "$PMI_RANK" = 0 && exec sleep 600; echo "$POPXL_REPLICAS replicas"; exit 3']
    result = finish([*POPRUN, "--num-instances=2", "--num-replicas=6", LOCAL, *program])
    assert result.returncode != 0 and "6 replicas" in result.stdout


def test_a_module_runs_as_main(tmp_path):
    (tmp_path / "tool.py").write_text(
        "import popdist, sys\nprint(__name__, popdist.getNumLocalReplicas(), sys.argv[1:])"
    )
    path = os.pathsep.join([str(tmp_path), *sys.path])
    result = finish([*POPRUN, "--num-replicas", 2, "python", "-m", "tool", "-c", "x"], PYTHONPATH=path)
    assert result.stdout == "__main__ 2 ['-c', 'x']\n"


@pytest.mark.parametrize(
    ("words", "options", "kind", "argv"),
    [
        (
            ["python3", "-uX", "dev", "-W", "error", __file__, "-m"],
            ["-u", "-Xdev", "-Werror"],
            "script",
            [__file__, "-m"],
        ),
        (["python", "-um", "pytest", "-k", "x"], ["-u"], "-m", ["pytest", "-k", "x"]),
        (["--", "python", "-mtool", "--vipu-own"], [], "-m", ["tool", "--vipu-own"]),
        (["--mpi-global-args", "--oversubscribe", "python", "-c", "pass"], [], "-c", ["pass"]),
        (["--vv", "--remove-partition", "no", "python", "-V"], [], "program", [sys.executable, "-V"]),
    ],
)
def test_pythons_own_options_are_told_from_the_programs(monkeypatch, words, options, kind, argv):
    commands = []
    monkeypatch.setattr(os, "execvpe", lambda file, command, environment: commands.append(command))
    poprun.main(words)
    assert commands[0][:-3] == [sys.executable, *options]
    assert json.loads(commands[0][-1])[1:] == [kind, argv]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--num-instances 2 --num-replicas 3 python3 x.py", "2 instances cannot share 3 replicas"),
        ("--offline-mode=yes python3 x.py", "unrecognized arguments: --offline-mode"),
        ("--ipus-per-replica 0 python3 x.py", "must be a positive integer"),
        ("--num-instances 2", "name a program"),
        ("absent-program", "there is no program 'absent-program'"),
    ],
)
def test_bad_command_lines_start_nothing(capsys, line, message):
    with pytest.raises(SystemExit) as stop:
        poprun.main(line.split())
    assert message in f"{stop.value.code}{capsys.readouterr().err}"
