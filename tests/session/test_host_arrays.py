"""Host data as people have it gives the same result as a clean array, wherever it is accepted."""

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.base.test_to_numpy import SOURCES, VALUES
from tests.building import spec, store, values

every_source = pytest.mark.parametrize("name", SOURCES)


@every_source
def test_building(ir, name):
    make, zeros = SOURCES[name], popxl.constant(np.zeros_like(VALUES))
    graph = ir.create_graph(ops.identity, spec(2, 3))
    by_input = {graph.inputs[0]: make()}
    made = [
        popxl.variable(make(), popxl.float32),
        popxl.constant(make()),
        zeros + make(),
        *ops.call(graph, make() if not isinstance(make(), list) else [make()]),
        *ops.repeat(graph, 2, inputs_dict=by_input),
        *ops.conditional(popxl.constant(True), graph, graph, [[make()]], else_inputs_dict=by_input),
    ]
    assert values(*made) == [VALUES.tolist()] * len(made)


@every_source
@pytest.mark.parametrize(("transfers", "replicas"), [(1, 1), (2, 1), (1, 2)])
def test_running(ordered_ir, name, transfers, replicas):
    ordered_ir.num_host_transfers, ordered_ir.replication_factor = transfers, replicas
    shape = VALUES.shape[transfers * replicas - 1 :]
    source, sink = popxl.h2d_stream(shape, popxl.float32), popxl.d2h_stream(shape, popxl.float32)
    for _ in range(transfers):
        ops.host_store(sink, ops.host_load(source))
    with popxl.Session(ordered_ir) as session:
        np.testing.assert_array_equal(session.run({source: SOURCES[name]()})[sink], VALUES, strict=True)


@every_source
def test_writing(ir, name):
    variable = popxl.variable(np.zeros((2, 3), np.float32, order="F"))
    sink = store(variable)
    with popxl.Session(ir) as session:
        session.write_variable_data(variable, SOURCES[name]())
        assert session.run()[sink].tolist() == session.get_tensor_data(variable).tolist() == VALUES.tolist()


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f8"])
def test_a_memory_mapped_data_set_feeds_streams_and_operands(ir, tmp_path, dtype):
    np.save(tmp_path / "data.npy", np.asfortranarray(VALUES.astype(dtype)))
    data, source = np.load(tmp_path / "data.npy", mmap_mode="r"), popxl.h2d_stream((2, 3), popxl.float32)
    sink = store(ops.host_load(source) + data)
    with popxl.Session(ir) as session:
        assert session.run({source: data})[sink].tolist() == (2 * VALUES).tolist()
