"""Rules of the collectives that fit no row of the table."""

import functools
import typing

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.backends import CpuBackend
from popxl.compiler import compile
from popxl.errors import CoreError, GradientError, UnsupportedOpError
from popxl.ops import collectives
from popxl.ops.collectives import (
    replica_sharded_slice,
    replicated_all_gather,
    replicated_all_reduce,
    replicated_all_reduce_,
    replicated_reduce_scatter,
    replicated_slice,
)
from tests.building import numbered, store
from tests.ops.checks import assert_results
from tests.ops.programs import build, evaluate, gradients_of
from tests.ops.table import as_list

ACROSS_REPLICAS = [
    replicated_all_reduce,
    replicated_all_reduce_,
    replicated_reduce_scatter,
    replica_sharded_slice,
    replicated_slice,
    replicated_all_gather,
]


def grouping(*arguments):
    return popxl.gcg().ir.replica_grouping(*arguments)


@pytest.mark.parametrize(
    ("stride", "size", "members"),
    [
        (1, 8, lambda r: range(8)),
        (1, 2, lambda r: (r & 6, r | 1)),
        (2, 2, lambda r: (r & 5, r | 2)),
        (4, 2, lambda r: (r & 3, r | 4)),
        (1, 1, lambda r: (r,)),
    ],
)
def test_groups_work_independently(stride, size, members):
    x = numbered(8, 16)
    groups = [list(members(r)) for r in range(8)]
    total = np.stack([x[group].sum(0) for group in groups])

    def own_part(rows):
        return np.stack([np.split(rows[r], size)[groups[r].index(r)] for r in range(8)])

    found = evaluate(
        lambda t: [function(ops.identity(t), group=grouping(stride, size)) for function in ACROSS_REPLICAS],
        x,
        replicas=8,
    )
    gathered = np.stack([x[group].ravel() for group in groups])
    assert_results(found, [total, total, own_part(total), own_part(x), own_part(x), gathered], 0)


def test_one_replica_is_a_group():
    x = numbered(5)
    found = evaluate(
        lambda t: [*[function(t) for function in ACROSS_REPLICAS], replicated_all_reduce(t, "square_add")], x
    )
    assert_results(found, [x] * len(ACROSS_REPLICAS) + [x * x], 0)


@pytest.mark.parametrize("length", [1, 3, 1000])
def test_64_replicas_add_in_rank_order(length):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(64, length)) * 10 ** rng.uniform(-3, 3, (64, length))).astype(np.float32)
    in_order = functools.reduce(np.add, x)
    assert not np.array_equal(in_order, functools.reduce(np.add, x[::-1]))
    assert_results(evaluate(replicated_all_reduce, x, replicas=64), [np.tile(in_order, (64, 1))], 0)


def test_float16_is_rounded_only_once():
    x = np.float16([[60000, 2048], [60000, 1], [-60000, 1], [-60000, 0]])
    found = evaluate(lambda t: [replicated_all_reduce(t), replicated_all_reduce(t, "mean")], x, replicas=4)
    assert_results(found, [np.float16([[0, 2050]] * 4), np.float16([[0, 512.5]] * 4)], 0)


def test_empty_tensors_pass_through():
    x = numbered(2, 0)
    found = evaluate(lambda t: [function(t) for function in ACROSS_REPLICAS], x, replicas=2)
    assert_results(found, [x] * len(ACROSS_REPLICAS), 0)


@pytest.mark.parametrize("shape", [(2, 3), (5,), (1,)])
def test_shards_carry_their_shape_through_elementwise_work_to_a_gather(shape):
    def program(t):
        total = replicated_reduce_scatter(t, configure_output_for_replicated_tensor_sharding=True)
        own = replica_sharded_slice(t)
        whole = replicated_all_gather(total - own)
        assert total.meta_shape == own.meta_shape == replicated_all_reduce(own).meta_shape == shape
        assert whole.meta_shape == replicated_reduce_scatter(t).meta_shape == ()
        assert replicated_all_gather(own, output_shape="concat").spec == popxl.TensorSpec(
            (4 * own.nelms,), t.dtype
        )
        return whole

    x = np.stack([numbered(*shape) + 1] * 4)
    assert_results(evaluate(program, x, replicas=4), [3 * x], 0)


def test_a_gather_undoes_a_slice_in_the_gradient_too():
    x, seed = np.stack([numbered(2, 5)] * 4), np.stack([numbered(2, 5) + 7] * 4)

    def squared_in_shards(t):
        return replicated_all_gather((shard := replica_sharded_slice(t)) * shard)

    assert_results(evaluate(gradients_of(squared_in_shards, 1, [0]), x, seed, replicas=4), [2 * x * seed], 0)


def test_the_gradient_of_an_all_reduce_adds_to_that_of_another_path():
    x = numbered(2, 3)
    function = gradients_of(lambda t: t * 2 + replicated_all_reduce(t), 1, [0])
    assert_results(evaluate(function, x, x, replicas=2), [2 * x + x.sum(0)], 0)


def test_identical_inputs_have_a_gradient_only_for_a_sum():
    def function(t):
        return t + collectives.all_reduce_identical_inputs([t], [0], "max")[0]

    with pytest.raises(GradientError, match=r"test_collectives\.py:\d+, which has none"):
        build(gradients_of(function, 1, [0]), [numbered(3)] * 2)


def test_an_all_reduce_leaves_copies_on_its_inputs_ipus():
    def program(t):
        results = collectives.all_reduce([t.copy_to_ipu(2), t.copy_to_ipu(1)])
        assert isinstance(results, list) and [result.ipu for result in results] == [2, 1]
        (alone,) = collectives.all_reduce([t])
        (same,) = collectives.all_reduce_identical_inputs([t])
        for overwritten in (results[0], alone, same):
            ops.scaled_add_(overwritten, overwritten)
        return [*results, alone, same, t]

    x = numbered(3)
    assert_results(evaluate(program, x), [4 * x, 2 * x, 2 * x, 2 * x, x], 0)


def test_a_loop_carries_a_value_through_a_collective():
    def program(t):
        return ops.repeat(popxl.gcg().ir.create_graph(lambda t: replicated_all_reduce_(t), t), 3, t)

    x = numbered(3, 2000)
    assert_results(evaluate(program, x, replicas=3), [np.tile(9 * x.sum(0), (3, 1))], 0)


def test_a_default_all_reduce_follows_the_final_replication_factor():
    ir, feeds, (output,) = build(replicated_all_reduce, [numbered(2)])
    ir.replication_factor = 3
    with popxl.Session(ir) as session:
        assert session.run(dict.fromkeys(feeds, numbered(3, 2)))[output].tolist() == [[6, 9]] * 3


@pytest.mark.parametrize(
    "function", [replicated_all_gather, lambda t: replicated_all_reduce(t, group=grouping())]
)
def test_groups_from_another_replication_factor_are_refused(function):
    ir, _, _ = build(function, [numbered(2, 3)], replicas=2)
    ir.replication_factor = 4
    with pytest.raises(CoreError, match="replication factor of 2, but it is now 4"):
        popxl.Session(ir)


def instance_of_eight(function):
    """An Ir for replicas 4 to 7 of eight."""
    ir = popxl.Ir(4)
    ir.options.enableDistributedReplicatedGraphs = True
    ir.options.globalReplicationFactor, ir.options.globalReplicaOffset = 8, 4
    with ir.main_graph:
        result = function(ops.replication_index())
        output = store(result)
    return ir, output


def test_groups_count_replicas_globally_and_host_arrays_locally():
    ir, output = instance_of_eight(lambda index: replicated_all_gather(index, group=grouping(2, 2)))
    with popxl.Session(ir) as session:
        assert session.run()[output].tolist() == [[4, 6], [5, 7]] * 2


def test_a_group_that_reaches_into_another_process_is_refused():
    ir, _ = instance_of_eight(replicated_all_reduce)
    with pytest.raises(
        UnsupportedOpError, match="joins replicas 0-7, but this process runs only replicas 4-7"
    ):
        popxl.Session(ir)


@pytest.mark.parametrize("function", ACROSS_REPLICAS)
def test_a_collective_is_one_instruction_whose_expansion_does_not_grow_with_the_group(function):
    def kinds(replicas, backend):
        ir, _, _ = build(function, [np.zeros((replicas, 2048), np.float32)], replicas)
        return [i.kind.name for i in compile(ir, popxl.CompilationOptions(backend=backend)).main.body]

    assert kinds(4, None) == ["host_load", function.__name__, "host_store"]
    assert kinds(4, CpuBackend()) == kinds(64, CpuBackend())


def test_the_names_that_programs_import():
    from popxl.ops.collectives.collectives import CollectiveOps

    assert set(typing.get_args(CollectiveOps)) == {
        "add",
        "mean",
        "mul",
        "min",
        "max",
        "and",
        "or",
        "square_add",
    }
    group = collectives.CommGroup(collectives.CommGroupType.Consecutive, 2)
    assert (group.type.name, group.replicaGroupSize) == ("Consecutive", 2)


@pytest.mark.parametrize(
    ("function", "lack"),
    [
        (lambda t: replicated_all_gather(t, 1, output_shape="new_axis"), "a new inner axis"),
        (lambda t: replicated_all_gather(ops.sum(t)), "a scalar"),
        (lambda t: replicated_slice(t, 1), "as long as the group"),
        (lambda t: collectives.all_reduce([t], op="max"), "always adds"),
        (lambda t: replicated_all_reduce(t, "mul"), "computes the mean"),
        (lambda t: ops.replication_index(), "has no ops.replication_index"),
    ],
)
def test_lint_names_what_graphcores_collectives_do_differently(function, lack):
    def program(t):
        return [collective(ops.identity(t)) for collective in ACROSS_REPLICAS] + as_list(function(t))

    (finding,) = popxl.lint(build(program, [numbered(2, 4, 2, 3)], replicas=2)[0])
    assert lack in str(finding)
