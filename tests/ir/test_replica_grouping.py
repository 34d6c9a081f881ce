"""Groupings, and what an Ir says about its replicas."""

import itertools

import numpy as np
import pytest

import popxl
from popxl.distributed.launch import Launch


@pytest.mark.parametrize(
    ("arguments", "assignment", "stride"),
    [
        ({}, [0] * 8, 1),
        ({"group_size": 4}, [0, 0, 0, 0, 1, 1, 1, 1], 1),
        ({"stride": np.int64(2)}, [0, 1] * 4, 2),
        ({"stride": 2, "group_size": 2}, [0, 1, 0, 1, 2, 3, 2, 3], 2),
        ({"stride": 4, "group_size": 1}, list(range(8)), 1),
        ({"stride": 8}, list(range(8)), 1),
    ],
)
def test_a_constant_grouping(arguments, assignment, stride):
    ir = popxl.Ir(8)
    grouping = ir.replica_grouping(**arguments)
    size, count = assignment.count(0), max(assignment) + 1
    assert (grouping.assignment, grouping.stride) == (assignment, stride)
    assert (grouping.group_size, grouping.num_groups) == (size, count)
    assert grouping.groups == tuple(tuple(r for r in range(8) if assignment[r] == g) for g in range(count))
    assert grouping and grouping.is_const and grouping.const_rg is grouping
    assert grouping.to_device_map is grouping.to_host_map is None
    assert (
        repr(grouping)
        == f"ReplicaGrouping(num_replicas=8, stride={stride}, group_size={size}, num_groups={count})"
    )
    assert {grouping} == {ir.replica_grouping_from_assignments(np.array(assignment))}


def test_an_irregular_grouping():
    ir = popxl.Ir(8)
    grouping = ir.replica_grouping_from_assignments([0, 0, 1, 1, 1, 1, 0, 0])
    assert not grouping.is_const
    assert grouping.const_rg == ir.replica_grouping(group_size=2)
    assert (grouping.to_device_map, grouping.to_host_map) == ([0, 1, 1, 0], [0, 1])
    assert repr(grouping) == "ReplicaGrouping(assignment=[0, 0, 1, 1, 1, 1, 0, 0])"
    assert grouping.transpose() == ir.replica_grouping(stride=2, group_size=2)
    with pytest.raises(NotImplementedError):
        _ = grouping.stride


def test_every_split_in_two_has_a_constant_refinement_and_a_transpose():
    ir = popxl.Ir(12)
    for second in itertools.combinations(range(1, 12), 6):
        assignment = [int(replica in second) for replica in range(12)]
        grouping = ir.replica_grouping_from_assignments(assignment)
        first = [replica for replica in range(12) if replica not in second]
        assert grouping.transpose().groups == tuple(
            tuple(sorted(pair)) for pair in zip(first, second, strict=True)
        )
        constant = grouping.const_rg
        assert constant == ir.replica_grouping(constant.stride, constant.group_size)
        assert [(grouping.to_device_map or [0, 1])[group] for group in constant.assignment] == assignment


@pytest.mark.parametrize("arguments", [(0,), (-1,), (3,), (16,), (1, 0), (1, 9), (1, 3), (4, 4)])
def test_a_stride_and_size_that_do_not_fit_are_refused_at_once(arguments):
    with pytest.raises(ValueError, match=r"test_replica_grouping\.py:\d+"):
        popxl.Ir(8).replica_grouping(*arguments)


@pytest.mark.parametrize("assignment", [[], [0, 1], [0, 0, 0, 1], [1, 1, 0, 0], [0, 0, 2, 2], [0, -1, 0, -1]])
def test_a_bad_assignment_is_refused(assignment):
    with pytest.raises(ValueError, match=r"test_replica_grouping\.py:\d+"):
        popxl.Ir(4).replica_grouping_from_assignments(assignment)


def test_groupings_are_equal_only_within_an_ir():
    ir = popxl.Ir(4)
    assert ir.replica_grouping() == ir.replica_grouping()
    for other in (popxl.Ir(4).replica_grouping(), ir.replica_grouping(2), [0, 0, 0, 0], None):
        assert ir.replica_grouping() != other


def test_only_an_ir_makes_a_grouping():
    with pytest.raises(RuntimeError, match="replica_grouping"):
        popxl.ReplicaGrouping()


def test_popdist_replication_is_one_without_a_launcher():
    ir = popxl.Ir(replication="popdist")
    assert ir.replication_factor == ir.instance_replication_factor == 1


def test_popdist_replication_follows_the_launcher(monkeypatch):
    monkeypatch.setattr(
        popxl._ir.ir, "current_launch", lambda: Launch(True, instances=3, instance=1, local_replicas=2)
    )
    ir = popxl.Ir(replication="popdist")
    assert (ir.replication_factor, ir.instance_replication_factor) == (6, 2)
    assert ir.instance_replicas == range(2, 4)
    assert ir.replica_grouping().group_size == 6
