"""Reading a launcher's variables, and the arguments of `popxl run`."""

import subprocess
import sys

import pytest

import popdist
import popxl
from popxl.cli import main
from popxl.distributed.launch import Launch, current_launch
from tests.building import refused
from tests.distributed.launching import finish

SRUN = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"}
OPEN_MPI = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}


@pytest.fixture
def given(monkeypatch):
    def set_all(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_all


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SRUN | {"POPXL_REPLICAS": "8"}, Launch(True, 4, 3, 2, 1)),
        (SRUN | {"PMI_SIZE": "4", "PMI_RANK": "3"}, Launch(True, 4, 3, 1, 1)),
        (SRUN | OPEN_MPI, Launch(True, 2, 1, 1, 0)),
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, Launch()),
        ({"POPXL_REPLICAS": "3"}, Launch(True, local_replicas=3)),
    ],
    ids=["srun", "srun with PMI", "mpirun within srun", "a batch script", "no launcher"],
)
def test_each_launchers_variables(given, variables, expected):
    given(variables)
    assert current_launch() == expected


@pytest.mark.parametrize(
    ("replicas", "message"), [("6", "4 instances cannot share"), ("0", "from 1 up"), ("many", "not 'many'")]
)
def test_a_bad_number_of_replicas(given, replicas, message):
    given(SRUN | {"POPXL_REPLICAS": replicas})
    with pytest.raises(ValueError, match=message):
        popxl.Ir("popdist")


def test_without_mpi4py_the_counts_work_and_joining_says_what_to_install(given, monkeypatch):
    given(SRUN)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert (popdist.getInstanceIndex(), popdist.getNumInstances()) == (3, 4)
    with pytest.raises(ImportError, match=r"pip install \"\.\[mpi\]\""):
        popxl.Ir("popdist")


def test_popdists_errors_name_the_users_line(given):
    with refused(ValueError, "numbered from 0 to 0"):
        popdist.execute_on_instances({1}, print)
    given(SRUN | {"POPXL_REPLICAS": "6"})
    with refused(ValueError, "cannot share"):
        popdist.init()


def test_a_launcher_of_another_mpi_library_is_noticed():
    ended = finish([sys.executable, "-c", "import popdist; popdist.init()"], **OPEN_MPI)
    assert ended.returncode == 1
    assert "instance 1 of 2, but MPICH" in ended.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--instances", "2", "--replicas", "3", __file__], "2 instances cannot share 3 replicas"),
        (["--instances", "2", "absent.py"], "there is no file 'absent.py'"),
    ],
)
def test_bad_arguments_start_nothing(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["run", *arguments])


def test_a_missing_script_is_a_usage_error(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["run", "--instances", "2"])
    assert stop.value.code == 2 and "required: script" in capsys.readouterr().err


def test_one_instance_needs_no_mpi(tmp_path):
    (tmp_path / "beside.py").write_text("import popxl\nir = popxl.Ir('popdist')")
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, beside\nprint(beside.ir.replication_factor, 'mpi4py' in sys.modules, *sys.argv[1:])"
    )
    command = [sys.executable, "-m", "popxl", "run", "--replicas", "3", script, "--", "-x"]
    assert subprocess.check_output(command, text=True) == "3 False -x\n"
