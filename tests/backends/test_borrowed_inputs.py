"""The engine reads a host array in place only while nothing can change it."""

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.building import store


def test_a_hook_that_refills_a_slot_leaves_the_earlier_load_alone(ir):
    source = popxl.h2d_stream((4,), popxl.float32)
    first, second = ops.host_load(source), ops.host_load(source)
    sink, slot = store(10 * first + second), np.zeros(4, np.float32)

    def refill(stream, replica):
        if stream is source:
            slot[...] += 1

    with popxl.Session(ir, on_transfer=refill) as session, pytest.warns(RuntimeWarning, match="wrapped"):
        assert session.run({source: slot})[sink].tolist() == [12] * 4
