"""A function of the host in the middle of a graph."""

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.backends import CpuBackend, ReferenceBackend
from popxl.errors import DeviceApplicationError
from popxl.extending import host_function
from tests.building import store


@pytest.mark.parametrize("backend", [CpuBackend, ReferenceBackend])
def test_each_replica_gets_its_own_results_at_each_iteration(backend):
    def on_host(replica, x):
        return [np.array(x[0] > 2), (x * 2 + replica).astype(dtype)]

    def body(x):
        is_large, y = host_function(on_host, [x], [popxl.TensorSpec((), popxl.bool), x.spec])
        return y + ops.cast(is_large, popxl.float32) * 100

    ir, dtype = popxl.Ir(replication=2), np.float32
    with ir.main_graph:
        x = popxl.variable([1.0, 2.0, 3.0])
        stream = store(ops.repeat(ir.create_graph(body, x), 2, x)[0])
    with popxl.Session(ir, options=popxl.CompilationOptions(backend=backend())) as session:
        assert session.run()[stream].tolist() == [[4, 8, 12], [107, 111, 115]]
        dtype = np.int32
        with pytest.raises(DeviceApplicationError, match="must return"):
            session.run()
    assert popxl.estimate(ir).ipus[0].host_cycles > 0
