"""Several instances compute what one process does. Each job runs all of `programs.py` once."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.distributed import programs
from tests.distributed.launching import AS_SEPARATE_HOSTS, HERE, mpirun, popxl_run, reports
from tests.distributed.programs import data
from tests.docs.pages import ROOT

AWKWARD_ARGUMENTS = ["--instances", ":", "two words", "", "$HOME", "é\"'"]


class Job:
    def __init__(self, instances, replicas, folder):
        self.instances, self.replicas, self.reports = instances, replicas, reports(folder)
        assert len(self.reports) == instances

    def rows(self, program, name):
        """A row for each replica of the whole job."""
        return np.concatenate([report[program][name] for report in self.reports])


@pytest.fixture(scope="module", params=["popxl run, 2 of 2", "mpirun over TCP, 3 of 2"])
def job(request, tmp_path_factory):
    folder, strict = tmp_path_factory.mktemp("job"), {"PYTHONWARNINGS": "error::RuntimeWarning"}
    script = HERE / "programs.py", folder
    if request.param.startswith("popxl"):
        instances, ended = 2, popxl_run(2, 4, *script, *AWKWARD_ARGUMENTS, **strict)
    else:
        instances, ended = 3, mpirun(3, *script, POPXL_REPLICAS="6", **AS_SEPARATE_HOSTS, **strict)
    assert ended.returncode == 0, ended.stderr
    return Job(instances, 2 * instances, folder)


def test_popdist_reports_each_instances_place(job):
    for instance, report in enumerate(job.reports):
        assert report["facts"] == {
            "launched": True,
            "joined": True,
            "chosen": "yes" if instance == 1 else None,
            "arguments": AWKWARD_ARGUMENTS if job.instances == 2 else [],
            "InstanceIndex": instance,
            "LocalInstanceIndex": instance,
            "NumInstances": job.instances,
            "NumLocalReplicas": 2,
            "NumTotalReplicas": job.replicas,
            "ReplicaIndexOffset": 2 * instance,
        }


def shard(array, rank, size):
    return np.pad(array.ravel(), (0, -array.size % size)).reshape(size, -1)[rank]


@pytest.mark.parametrize("backend", programs.BACKENDS)
def test_collectives(job, backend):
    inputs = data(job.replicas, 5, 3)
    for stride, size in programs.GROUPINGS[job.replicas]:
        for replica in range(job.replicas):
            rank = replica // stride % size
            members = inputs[replica - rank * stride :: stride][:size]
            expected = {name: reduce(members, axis=0) for name, reduce in programs.REDUCTIONS.items()} | {
                "in place": 2 * members.sum(0),
                "half": members.astype(np.float16).sum(0, np.float32).astype(np.float16),
                "or": (members > 1.3).any(0),
                "scatter": shard(members.sum(0), rank, size),
                "shard": shard(inputs[replica], rank, size),
                "gather": members.transpose(0, 2, 1),
            }
            for name, value in expected.items():
                key = f"{name} {stride} {size}"
                assert_allclose(
                    job.rows(f"every_collective {backend}", key)[replica], value, 1e-6, err_msg=key
                )


def test_a_large_sum(job):
    expected = data(job.replicas, programs.LARGE).sum(0)[::1000]
    assert_allclose(job.rows("large", "sample"), [expected] * job.replicas, 1e-6)


@pytest.mark.parametrize("backend", programs.BACKENDS)
def test_groups_may_take_different_branches(job, backend):
    inputs, size = data(job.replicas, 5, 3), job.replicas // 2
    expected = np.array([inputs[::2].sum(0) * size**2, inputs[1::2].max(0)] * size)
    assert_allclose(job.rows(f"branches {backend}", "own"), expected, 1e-6)
    assert_allclose(job.rows(f"branches {backend}", "all"), [expected.sum(0)] * job.replicas, 1e-6)


def test_random_numbers_depend_on_the_replica_and_not_on_the_instance(job):
    assert_array_equal(job.rows("random", "index"), range(job.replicas))
    for name, alone in programs.run_once(job.replicas, programs.random_numbers, programs.seeds).items():
        assert_array_equal(job.rows("random", name), alone)
        assert len(np.unique(alone, axis=0)) == job.replicas


def test_every_instance_reads_whole_variables(job):
    indices = np.arange(job.replicas, dtype=np.float32)
    expected = {
        "halves": data(2, 3) + indices[:: job.replicas // 2, None],
        "remote": data(2, 3) + indices[:: job.replicas // 2, None],
        "irregular": data(2, 3) + indices[:2, None],
        "sharded": indices.repeat(2)[:7] - data(7),
    }
    for instance, report in enumerate(job.reports):
        own = indices[2 * instance :][:2]
        expected |= {"each": data(3) + own[:, None], "pairs": data(7) + own.repeat(4)[:7]}
        if (instance, job.replicas) == (1, 4):  # it holds both groups, so it reads its own members
            expected["irregular"] = data(2, 3) + own[::-1, None]
        assert report["variables"].keys() == expected.keys()
        for name, value in expected.items():
            assert_allclose(report["variables"][name], value, 1e-6, err_msg=name)


def rmsprop(w, xs, ys):
    squares = np.zeros_like(w)
    for x, y in zip(xs, ys, strict=True):
        gradient = (2 * x.transpose(0, 2, 1) @ (x @ w - y)).mean(0)
        squares = programs.DECAY * squares + (1 - programs.DECAY) * gradient**2
        w = w - programs.RATE * gradient / (np.sqrt(squares) + 1e-3)
    return w, squares


@pytest.mark.parametrize("layout", programs.LAYOUTS)
def test_training_gives_the_bits_of_one_process(job, layout):
    alone = programs.train(job.replicas, layout)
    for report in job.reports:
        for name, value in alone.items():
            assert_array_equal(report[layout][name], value)
    first, xs, ys = programs.training_data(job.replicas, layout)
    if layout == "strided":
        expected = np.stack([rmsprop(first[g], xs[:, g::2], ys[:, g::2]) for g in (0, 1)], axis=1)
    else:
        expected = rmsprop(first, xs, ys)
    assert_allclose([alone["w"], alone["state"]], expected, 1e-4, 1e-5)


def test_the_trainers_step_gives_the_bits_of_one_process(job):
    alone = programs.step(job.replicas)
    assert_array_equal(job.rows("step", "noise"), alone["noise"])
    assert len(np.unique(alone["noise"])) == alone["noise"].size
    for report in job.reports:
        for name in ("own", "shared"):
            assert_array_equal(report["step"][name], alone[name])


def test_the_guides_script_prints_the_same_with_one_replica_in_each_instance(tmp_path):
    page = (ROOT / "docs/guide/several-hosts.md").read_text()
    script, printed = re.search(r"```python\n(.*?)```\n\n```text\n(.*?)```", page, re.S).groups()
    (tmp_path / "my train.py").write_text(script)
    ended = popxl_run(2, 2, tmp_path / "my train.py")
    assert (ended.returncode, ended.stdout) == (0, printed), ended.stderr
