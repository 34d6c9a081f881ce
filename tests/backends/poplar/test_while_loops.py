"""`RepeatWhileTrue` and `CrossReplicaCopy`, in one program."""

import numpy as np
import pytest

import popxl
from popxl.errors import RunError
from popxl.ops.collectives import replicated_all_to_all, replicated_permute
from tests.building import store
from tests.ops.test_while_loop import countdown, loaded
from tests.robustness.programs import ctrl_c


def test_loops_with_and_without_collectives(sdk):
    with (ir := popxl.Ir(replication=2)).main_graph:
        (counts, n), (source, x) = loaded(shape=(2,)), loaded(popxl.float32, (2,))
        (x,) = countdown(n[0], lambda x: [x * 2], x)
        (x,) = countdown(n[1], lambda x: [x + replicated_permute(x, [(0, 1)])], x)
        sink = store(replicated_all_to_all(x))

    def run(trips):
        return session.run({counts: trips, source: np.float32([[1, 2], [3, 4]])})[sink].tolist()

    with popxl.Session(ir, "ipu_hw") as session:
        assert run([[0, 300], [2, 300]]) == [[1, 312], [2, 616]]
        with pytest.raises(
            RunError, match=r"condition of the while_loop .* true on replica 1 but false on another"
        ):
            run([[0, 1], [0, 2]])
        with ctrl_c():
            run([[0, 2**31 - 1]] * 2)
        assert run([[3, 0], [1, 0]]) == [[8, 6], [16, 8]]
    assert [loop.trips for loop in session.profile().loops] == [3, 0]
