"""Results that are named after a tensor sort as that tensor does."""

import numpy as np
import pytest

import popxl
from popxl import editing, ops
from popxl.ops import collectives, var_updates

CARRIERS = [
    collectives.replica_sharded_slice,
    collectives.replicated_reduce_scatter,
    collectives.replicated_all_reduce,
    collectives.replicated_all_reduce_,
    collectives.replicated_all_gather,
    lambda t: collectives.all_reduce([t], [0])[0],
    lambda t: ops.cast(t, popxl.float16),
    lambda t: t.reshape((2, 2)),
    lambda t: t.reshape_((2, 2)),
    lambda t: t.flatten(),
    lambda t: t.T,
    lambda t: ops.split(t, 2)[1],
    ops.io_tile_copy,
    lambda t: ops.ipu_copy(t, 1, 0),
    lambda t: ops.scaled_add(t, t),
    lambda t: ops.scaled_add_(t, t),
    lambda t: var_updates.copy_var_update_(t, t),
    lambda t: var_updates.accumulate_(t, t),
    lambda t: var_updates.accumulate_mean_(t, t, 1),
    lambda t: var_updates.accumulate_moving_average_square_(t, t, 0.5),
    popxl.custom_op(lambda t: collectives.replicated_all_reduce(t).T),
]
# Some are the start of others, and the repeats get the suffixes __t0 to __t11.
NAMES = ["w1", "w10", "w1.b", "w1/b", "w1_b", "w1-b", "w2", "a", *["w"] * 13]


def by_name(tensors):
    return sorted(tensors, key=lambda t: t.name)


def variables():
    return by_name(popxl.variable(np.zeros(4, np.float32), name=name) for name in NAMES)


@pytest.mark.parametrize("carry", CARRIERS)
def test_results_sort_as_their_operands_even_among_untouched_ones(carry):
    with popxl.Ir(replication=2).main_graph:
        operands = variables()
        for step in (1, 2, 3):
            results = list(operands)
            for index in reversed(range(0, len(results), step)):
                with popxl.name_scope(f"scope{index % 3}"):
                    results[index] = carry(operands[index])
            assert by_name(results) == results


def test_chains_keep_the_order_and_their_names_stay_short(ir):
    tensors = variables()
    for _ in range(20):
        tensors = [ops.split(t.T, 1)[0] if index % 2 else t.flatten() for index, t in enumerate(tensors)]
        assert by_name(tensors) == tensors
    assert max(len(t.name) for t in tensors) < 70


def test_parts_and_repeats_keep_their_order_through_later_ops(ir):
    whole = popxl.variable(np.zeros(12, np.float32)).T.T.T.T
    repeats = [ops.cast(popxl.gmg().variables[0], popxl.float16) for _ in range(101)]
    for tensors in (by_name(ops.split(whole, 12)), repeats):
        results = [t.T.flatten() for t in reversed(tensors)][::-1]
        assert by_name(tensors) == tensors and by_name(results) == results


def test_a_calls_results_sort_as_the_callees_outputs(ir):
    x = popxl.constant(np.zeros(4, np.float32))
    graph = ir.create_graph(lambda t: [ops.identity(t, name) for name in reversed(NAMES)], x)
    sites = [ops.call_with_info(graph, x) for _ in range(11)]
    graph.add_output(graph.inputs[0])
    for site in sites:
        pairs = sorted(zip(graph.outputs, site.outputs, strict=True), key=lambda pair: pair[0].name)
        assert by_name(site.outputs) == [result for _, result in pairs]


def test_such_names_leave_those_of_variables_alone(ir):
    first = popxl.variable(1.0)
    casts = [ops.cast(first, popxl.float16) for _ in range(2)]
    assert [t.name for t in (*casts, popxl.variable(1.0))] == ["t#cast", "t#cast:2", "t__t0"]
    assert casts[0].plain_name == f"cast:{casts[0].producer.id}"
    editing.rename(casts[0], "half")
    assert casts[0].plain_name == "half"


def test_a_watch_finds_such_a_result_by_its_op_and_scope_or_by_its_name(ir):
    w = popxl.variable([1.5], name="w")
    with popxl.name_scope("layer"):
        whole = ops.cast(w, popxl.int32)
    for pattern in ("layer", "layer.cast", whole.name, whole):
        with popxl.Session(ir, watch=[pattern]) as session:
            session.run()
        assert {key: rows.tolist() for key, rows in session.watched.items()} == {whole.plain_name: [[1]]}
