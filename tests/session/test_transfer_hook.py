import numpy as np
import pytest

import popxl
from popxl import ops


def test_a_hook_can_feed_each_result_back_as_the_next_input():
    ir = popxl.Ir(replication=2)
    ir.num_host_transfers = 3
    with ir.main_graph:
        source, sink = popxl.h2d_stream((), popxl.int32), popxl.d2h_stream((), popxl.int32)
        ops.repeat(ir.create_graph(lambda: ops.host_store(sink, ops.host_load(source) * 2)), 3)
    inputs, outputs = np.zeros((3, 2), np.int32), np.zeros((3, 2), np.int32)
    latest, slots = [1, 5], [0, 0]

    def hook(stream, replica):
        if stream is source:
            inputs[slots[replica], replica] = latest[replica]
        else:
            latest[replica] = outputs[slots[replica], replica]
            slots[replica] += 1

    with popxl.Session(ir, on_transfer=hook) as session:
        session.run_with_outputs({source: inputs}, {sink: outputs})
    assert outputs.tolist() == [[2, 10], [4, 20], [8, 40]]
    with pytest.raises(TypeError, match="on_transfer must be a function"):
        popxl.Session(ir, on_transfer=1)
