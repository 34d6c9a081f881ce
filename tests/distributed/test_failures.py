"""No mishap leaves a job hanging: `launching.finish` fails if any process of it lives on."""

import pytest

from tests.distributed.launching import HERE, mpirun, popxl_run, reports

SCRIPT = HERE / "mishaps.py"


def test_killing_one_instance_ends_the_job():
    ended = popxl_run(2, 2, SCRIPT, "kill")
    assert "summed [2, 2]" in ended.stdout
    assert ended.returncode != 0
    assert "signal 9" in ended.stdout + ended.stderr


def test_an_exception_ends_a_job_that_plain_mpirun_started():
    ended = mpirun(2, SCRIPT, "raise")
    assert ended.returncode != 0
    assert "ValueError: the batch is damaged" in ended.stderr


def test_an_exception_before_there_is_an_ir_ends_the_job_with_the_scripts_own_traceback():
    ended = popxl_run(2, 2, SCRIPT, "raise at once")
    assert ended.returncode != 0
    assert "OSError: the data set is missing" in ended.stderr
    assert "instance.py" not in ended.stderr


def test_plain_mpirun_ends_after_an_exit_before_there_is_an_ir():
    ended = mpirun(2, SCRIPT, "exit at once")
    assert ended.returncode != 0
    assert "instance 1 has ended" in ended.stderr


def test_plain_mpirun_ends_after_an_exception_in_a_script_that_has_not_joined():
    script = "import os, sys, popxl; assert 'mpi4py' not in sys.modules; 1 / int(os.environ['PMI_RANK'])"
    ended = mpirun(2, "-c", f"{script}; popxl.Ir('popdist')")
    assert ended.returncode != 0
    assert "ZeroDivisionError" in ended.stderr


def test_an_exit_status_becomes_the_jobs():
    assert popxl_run(2, 2, SCRIPT, "exit").returncode == 7


def test_an_instance_that_runs_out_of_batches_is_named():
    ended = mpirun(2, SCRIPT, "return")
    assert ended.returncode != 0
    assert "instance 0 waits at the replicated_all_reduce at mishaps.py:" in ended.stderr
    assert "instance 1 has ended" in ended.stderr


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """For each mishap that a script can catch and outlive, what each instance saw."""
    folder = tmp_path_factory.mktemp("job")
    ended = popxl_run(2, 2, SCRIPT, "survivable", folder)
    assert ended.returncode == 0, ended.stderr
    first, second = reports(folder)
    return {name: (first[name], second[name]) for name in first}


def test_different_programs_are_an_error_on_both(outcomes):
    first, second = outcomes["different_shapes"]
    assert first == second
    assert first.startswith("RunError: the instances are out of step")
    assert "int32[2]" in first and "int32[3]" in first


def test_different_branches_are_an_error_on_both_and_the_next_run_works(outcomes):
    for error, later in outcomes["different_branches"]:
        assert "was reached by replica 1, but not by replica 0" in error
        assert later == [8, 8]


def test_a_failed_run_fails_on_the_other_instance_too_and_the_next_run_works(outcomes):
    (heard, first_later), (own, second_later) = outcomes["failure_within_a_run"]
    assert "instance 1 failed with" in heard
    assert own.splitlines()[0].split(": ", 1)[1] in heard
    assert first_later == second_later == [6, 6]


@pytest.mark.parametrize("mishap", ["bad_index_after_the_last_collective", "lone_exception_in_a_block"])
def test_an_exception_on_one_instance_leaves_the_finished_runs_on_both(outcomes, mishap):
    assert outcomes[mishap] == ([2, [2, 2]], [2, [2, 2]])


def test_one_instance_cannot_read_shards_alone(outcomes):
    for error in outcomes["lone_read_of_shards"]:
        assert "instance 0 waits to read back variables that span instances (m)" in error


def test_unequal_first_values_get_one_warning(outcomes):
    for first_run, second_run, (warning,) in outcomes["unequal_starts"]:
        assert first_run == second_run == [13, 13]
        assert warning.startswith(
            "mishaps.py: the instances start from different values of unseeded, although"
        )


def test_a_child_process_gets_the_counts_without_joining(outcomes):
    assert outcomes["child_process"][1] == "1 2\n"


def test_a_forked_child_leaves_its_parents_job_alone(outcomes):
    assert outcomes["forked_child"][1] == [False, True]


def test_errors_number_replicas_across_instances(outcomes):
    for instance, error in enumerate(outcomes["bad_value"]):
        assert f"on replica {instance}." in error
