import numpy as np
import pytest

import popxl
import popxl_addons as addons


def drawing_session(replicas, seed):
    ir = popxl.Ir(replicas)
    with ir.main_graph, popxl.in_sequence():
        variable, tensor = addons.seed_variable(seed)
        tensor += 1
        sink = addons.host_store(popxl.ops.random_uniform(tensor, (4,)))
    return addons.TaskSession([], [sink], {"seed": variable}, ir=ir)


def draw(session):
    with session:
        return session.run()[session.outputs[0]].reshape(-1, 4)


@pytest.mark.parametrize("route", ["checkpoint", "weights", "session"])
@pytest.mark.parametrize(("before", "after"), [(2, 2), (1, 4), (2, 4), (4, 2), (2, 1)])
def test_a_seed_loads_under_any_number_of_replicas(before, after, route, tmp_path):
    first, resumed = drawing_session(before, 1), [drawing_session(after, seed) for seed in (2, 3)]
    past = draw(first)
    first.save_checkpoint(tmp_path)
    first.save_weights(tmp_path)
    for session in resumed:
        {
            "checkpoint": lambda s: s.load_checkpoint(tmp_path, "error"),
            "weights": lambda s: s.load_weights(tmp_path),
            "session": lambda s: s.load_from_session(first),
        }[route](session)
    found, again = map(draw, resumed)
    np.testing.assert_array_equal(found, again)
    np.testing.assert_array_equal(found[:before], draw(first)[:after])
    assert len(np.unique(np.concatenate([past, found]), axis=0)) == before + after


def test_other_variables_of_that_type_must_fit(tmp_path):
    drawing_session(2, 1).save_checkpoint(tmp_path)
    ir = popxl.Ir(4)
    with ir.main_graph:
        counts = popxl.variable(
            np.zeros((4, 2), np.uint32), replica_grouping=ir.replica_grouping(group_size=1)
        )
        addons.host_store(counts)
    with pytest.raises(addons.CheckpointError, match=r"uint32\[2, 2\] in the checkpoint"):
        addons.TaskSession([], [], {"seed": counts}, ir=ir).load_checkpoint(tmp_path)
