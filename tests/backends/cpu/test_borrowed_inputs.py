"""The engine reads a host array in place only while nothing can change it."""

import numpy as np

import popxl
from popxl import ops
from tests.building import store


def test_a_hook_that_refills_a_slot_leaves_the_earlier_load_alone(ir):
    source = popxl.h2d_stream((4,), popxl.float32)
    first, second = ops.host_load(source), ops.host_load(source)
    sink, slots = store(10 * first + second), np.zeros((2, 4), np.float32)
    ir.num_host_transfers = 2

    def refill(stream, replica):
        if stream is source:
            slots[...] += 1

    with popxl.Session(ir, on_transfer=refill, warn_unused_slots=False) as session:
        assert session.run({source: slots})[sink][0].tolist() == [12] * 4
