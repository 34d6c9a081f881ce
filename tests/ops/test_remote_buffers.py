"""Remote buffers, and the order, cost and errors of their transfers."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import popxl
from popxl import ops
from popxl.backends import CpuBackend, ReferenceBackend
from popxl.compiler import compile
from popxl.errors import CoreError, InplaceAmbiguityError
from popxl.remote_buffer import RemoteBuffer
from tests.building import store

every_backend = pytest.mark.parametrize("backend", [CpuBackend, ReferenceBackend])


def session_of(ir, backend=CpuBackend, disabled=()):
    options = popxl.CompilationOptions(backend=backend(), disabled=disabled, verify_passes=True)
    return popxl.Session(ir, options=options)


def test_the_attributes_of_a_buffer():
    with pytest.raises(RuntimeError):
        popxl.remote_buffer((2,), popxl.int32)
    with popxl.Ir().create_empty_graph():
        first, second = popxl.remote_buffer([2, np.int64(3)], popxl.int32), RemoteBuffer((), popxl.half, 4)
        with pytest.raises(ValueError, match="entries"):
            RemoteBuffer((2,), popxl.int32, 0)
    assert (first.remote_buffer_id, second.remote_buffer_id, len({first, second, first})) == (1, 2, 2)
    assert (first.tensor_shape, first.tensor_dtype, first.entries, first.meta_shape) == (
        (2, 3),
        popxl.int32,
        1,
        (),
    )
    for name, value, error in [
        ("tensor_shape", (6,), AttributeError),
        ("tensor_dtype", popxl.half, AttributeError),
        ("entries", 0, ValueError),
    ]:
        with pytest.raises(error):
            setattr(first, name, value)
    first.set_remote_buffer_info(popxl.half, (6,), 2)
    assert (first.tensor_shape, first.tensor_dtype, first.entries) == ((6,), popxl.half, 2)
    with popxl.Ir().main_graph, pytest.raises(ValueError, match="belongs to"):
        ops.remote_load(first, 0)


def test_loaded_tensors_take_the_meta_shape():
    with popxl.Ir().main_graph:
        buffer, target = popxl.remote_buffer((3,), popxl.int32), ops.init((3,), popxl.int32)
        buffer.meta_shape = [2, 3]
        loaded = ops.remote_load(buffer, 0, "loaded")
        assert (
            loaded.meta_shape == ops.remote_load_(buffer, 0, target).meta_shape == target.meta_shape == (2, 3)
        )
        assert loaded.name == "loaded"
        buffer.validate_tensor_matches_buffer(ops.init((2, 3), popxl.int32), num_shards=2)
        with pytest.raises(ValueError, match=r"int32\[2, 3\]"):
            buffer.validate_tensor_matches_buffer(target, num_shards=2)


@every_backend
def test_entries_start_as_zeros_and_persist_on_each_replica(backend):
    ir = popxl.Ir(2)
    with ir.main_graph:
        buffer, source = popxl.remote_buffer((), popxl.int32, 3), popxl.h2d_stream((), popxl.int32)
        offset = ops.host_load(source)
        ops.remote_store(buffer, offset, ops.remote_load(buffer, offset) + 1)
        counts = [store(ops.remote_load(buffer, entry)) for entry in range(3)]
    with session_of(ir, backend) as session:
        for offsets in ([0, 2], [0, 1], [1, 2]):
            outputs = session.run({source: np.array(offsets)})
    assert [outputs[stream].tolist() for stream in counts] == [[2, 0], [1, 1], [0, 2]]


def by_call(graph, t):
    return ops.call(graph, t)


def by_nested_call(graph, t):
    return ops.call(popxl.gir().create_graph(lambda t: ops.call(graph, t), t), t)


def by_repeat(graph, t):
    return ops.repeat(graph, 2, t)


def by_conditional(graph, t):
    return ops.conditional(popxl.constant(False), graph, graph, [t], [t])


@pytest.mark.parametrize("site", [by_call, by_nested_call, by_repeat, by_conditional])
@pytest.mark.parametrize(
    ("backend", "disabled"), [(CpuBackend, ()), (CpuBackend, ["inline"]), (ReferenceBackend, ())]
)
def test_transfers_keep_creation_order_through_control_flow(site, backend, disabled):
    def overwrite(t):
        ops.remote_store(buffer, 1, popxl.constant([7, 8]))
        return t + 0

    ir = popxl.Ir()
    with ir.main_graph:
        buffer = popxl.remote_buffer((2,), popxl.int32, 2)
        ops.remote_store(buffer, 1, popxl.constant([1, 2]))
        before = ops.remote_load(buffer, 1)
        graph = ir.create_graph(overwrite, before)
        (passed,) = site(graph, ops.remote_load(buffer, 1))
        after = ops.remote_load(buffer, 1)
        ops.remote_store(buffer, 1, -before)
        site(graph, before)  # runs for its store alone
        streams = [store(t) for t in (before, passed, after, ops.remote_load(buffer, 1))]
    with session_of(ir, backend, disabled) as session:
        outputs = session.run()
    assert [outputs[stream].tolist() for stream in streams] == [[1, 2], [1, 2], [7, 8], [7, 8]]


def test_writing_a_loaded_tensor_leaves_the_entry_alone():
    ir = popxl.Ir()
    with ir.main_graph:
        buffer = popxl.remote_buffer((2,), popxl.int32)
        changed = store(ops.add_(ops.remote_load(buffer, 0), popxl.constant(1)))
    with session_of(ir) as session:
        assert [session.run()[changed].tolist() for _ in range(2)] == [[1, 1], [1, 1]]


def test_a_load_in_place_is_a_write_for_the_ambiguity_check():
    ir = popxl.Ir()
    with ir.main_graph:
        w = popxl.variable([1, 2])
        ops.remote_load_(popxl.remote_buffer((2,), popxl.int32), 0, w)
        store(w)
    with pytest.raises(InplaceAmbiguityError, match="remote_load_"):
        popxl.Session(ir)


@every_backend
@pytest.mark.parametrize("offset", [3, -1])
@pytest.mark.parametrize("kind", ["remote_load", "remote_store"])
def test_a_bad_offset_ends_the_run_and_names_the_line(backend, offset, kind):
    ir = popxl.Ir(2)
    with ir.main_graph:
        buffer, source = popxl.remote_buffer((2,), popxl.int32, 3), popxl.h2d_stream((), popxl.int32)
        store(ops.remote_load(buffer, popxl.variable(0)))
        if kind == "remote_load":
            store(ops.remote_load(buffer, ops.host_load(source)))
        else:
            ops.remote_store(buffer, ops.host_load(source), popxl.constant([1, 2]))
    line = [op.source.line for op in ir.main_graph.ops if op.kind == kind][-1]
    with session_of(ir, backend) as session:
        with pytest.raises(
            CoreError, match=f"{kind} at .*buffers.py:{line} got the offset {offset} on replica 1"
        ):
            session.run({source: np.array([0, offset])})
        session.run({source: np.array([0, 2])})


def test_the_session_checks_transfers_against_the_buffer_as_it_then_is():
    ir = popxl.Ir()
    with ir.main_graph:
        buffer = popxl.remote_buffer((2,), popxl.int32)
        loaded = store(ops.remote_load(buffer, 4))
    with pytest.raises(CoreError, match=r"remote_load at .*buffers.py:\d+ has the offset 4"):
        popxl.Session(ir)
    buffer.entries = 5
    session = popxl.Session(ir)
    buffer.set_remote_buffer_info(popxl.int32, (3,), 5)
    with pytest.raises(CoreError, match="has become"):
        popxl.Session(ir)
    with session:
        assert session.run()[loaded].tolist() == [0, 0]


def test_transfers_stay_whole_and_merge_into_one_exchange():
    ir = popxl.Ir()
    with ir.main_graph:
        a, b = (popxl.remote_buffer((2,), popxl.int32) for _ in range(2))
        w, graph = popxl.variable([1, 2]), ir.create_graph(lambda: None)
        with popxl.io_tile_exchange():
            loaded = ops.remote_load(a, 0)
            ops.remote_load_(a, 0, w)
            ops.remote_store(b, 0, popxl.constant([3, 4]))
            ops.remote_code_load(graph, "executable")
        ops.remote_store(a, 0, loaded)
        ops.remote_load(b, 0)  # unused
    *merged, last = compile(ir).main.body
    assert [i.kind.name for i in merged] == [
        "remote_load",
        "remote_load_",
        "remote_store",
        "remote_code_load",
    ]
    assert len({i.origin.exchange for i in merged}) == 1 and merged[0].origin.exchange is not None
    assert (last.origin.exchange, last.attributes["remote_buffer"], loaded.tile_set) == (None, a, "io")
    with ir.main_graph, pytest.raises(RuntimeError, match="2 steps"), popxl.io_tile_exchange():
        ops.remote_store(b, 0, ops.remote_load(a, 0))


def test_an_entry_at_a_constant_offset_is_updated_where_it_lies():
    ir = popxl.Ir()
    with ir.main_graph:
        buffer = popxl.remote_buffer((8,), popxl.float32, 4)
        ops.remote_store(buffer, 2, ops.relu_(ops.remote_load(buffer, 2)))
    (only,) = compile(ir, popxl.CompilationOptions(backend=CpuBackend())).main.body
    assert [(view.buffer.role, view.offset, view.size) for view in only.operands] == [("remote", 16, 8)] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's unreserved mappings")
def test_untouched_entries_take_no_memory():
    ir, data = popxl.Ir(), np.arange(1024, dtype=np.float32)
    with ir.main_graph:
        terabyte, last = popxl.remote_buffer(data.shape, popxl.float32, 2**28), popxl.variable(2**28 - 1)
        ops.remote_store(terabyte, last, popxl.constant(data))
        loaded = [store(ops.remote_load(terabyte, offset)) for offset in (last, 2**28 - 1, last - 1)]
    with popxl.Session(ir) as session:
        outputs = session.run()
    assert_array_equal([outputs[stream] for stream in loaded], [data, data, 0 * data])


def test_no_gradient_flows_through_a_buffer_and_a_load_is_not_repeated():
    def scale(t):
        return t * ops.remote_load(buffer, 0)

    ir = popxl.Ir()
    with ir.main_graph:
        buffer, w = popxl.remote_buffer((2,), popxl.float32), popxl.variable([1.0, 2.0])
        graph = ir.create_graph(scale, w)
        info = popxl.transforms.autodiff(graph)
        ops.remote_store(buffer, 0, popxl.constant([3.0, 4.0]))
        site = ops.call_with_info(graph, w)
        ops.remote_store(buffer, 0, w)
        gradient = store(
            *ops.call(info.graph, popxl.constant([1.0, 1.0]), inputs_dict=info.inputs_dict(site))
        )
    with session_of(ir) as session:
        assert session.run()[gradient].tolist() == [3, 4]
