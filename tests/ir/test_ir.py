import copy
import gc
import importlib
import weakref

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.errors import CoreError
from tests.building import floats, kinds, refused, spec, store, values


@pytest.mark.parametrize(
    ("cls", "error"),
    [
        (popxl.Tensor, RuntimeError),
        (popxl.Graph, TypeError),
        (popxl.HostToDeviceStream, NotImplementedError),
        (popxl.DeviceToHostStream, NotImplementedError),
        (popxl.transforms.GradGraphInfo, TypeError),
        (popxl.transforms.ExpectedConnection, TypeError),
    ],
)
def test_classes_that_cannot_be_called(cls, error):
    with pytest.raises(error):
        cls()


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("tensor", "Variable Constant host_tensor_types HostTensor HostScalarTensor TensorLike"),
        ("errors", "UndefinedValue"),
        ("session", "h2dStreamBufferMaps d2hStreamBufferMaps"),
        ("transforms.autodiff", "autodiff GradGraphInfo ExpectedConnection ExpectedConnectionType"),
        ("ops.call", "CallSiteInfo"),
        ("ops.conditional", "ConditionalSiteInfo"),
    ],
)
def test_programs_import_from_submodules(module, names):
    assert set(names.split()) <= set(vars(importlib.import_module(f"popxl.{module}")))


def test_the_inert_enums():
    enums = (popxl.TensorStorage, popxl.ReplicatedTensorSharding, popxl.TileSet)
    assert [set(enum.__members__) for enum in enums] == [
        {"OnChip", "OffChip"},
        {"On", "Off"},
        {"Compute", "IO", "Undefined"},
    ]
    location = popxl.TensorLocation(popxl.TensorStorage.OffChip, popxl.ReplicatedTensorSharding.On)
    assert (location.storage.name, location.replicated_tensor_sharding.name) == ("OffChip", "On")


def test_identity_of_irs_and_graphs():
    a, b = popxl.Ir(), popxl.Ir()
    assert a.id != b.id and repr(a) == f"Ir[id={a.id}]"
    assert len({a, a, b, a.main_graph, a.main_graph, b.main_graph}) == 4
    assert (a == 3, a.main_graph == "") == (False, False)
    graph = a.create_empty_graph()
    assert (graph.ir, graph.main_graph, a.graphs) == (a, a.main_graph, (a.main_graph, graph))
    assert repr(graph) == "Graph[id=graph_subgraph(0) name=graph_subgraph(0)]"


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copied_handle_names_the_same_thing(ir, duplicate):
    (x,), buffer = floats(2), popxl.remote_buffer((), popxl.float32)
    handles = [x, -x, popxl.h2d_stream((), popxl.int32), buffer, ir.replica_grouping(), ir.main_graph]
    assert list(map(duplicate, handles)) == handles
    assert values(duplicate({"weight": x})["weight"] + x) == [4]
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(ir)


def test_a_stream_serves_only_its_own_ir():
    with popxl.Ir().main_graph:
        source, sink = popxl.h2d_stream((), popxl.int32), popxl.d2h_stream((), popxl.int32)
    with popxl.Ir().main_graph:
        for transfer in (lambda: ops.host_load(source), lambda: ops.host_store(sink, popxl.constant(1))):
            with refused(ValueError, "belongs to"):
                transfer()


def test_an_ir_that_has_run_can_be_collected():
    def run():
        with popxl.Ir().main_graph as main, popxl.in_sequence():
            (x,) = floats(2)
            graph = main.ir.create_graph(lambda x: ops.gelu(x), x)
            popxl.transforms.autodiff(graph)
            values(*ops.call(graph, x))
        return weakref.ref(main.ir)

    reference = run()
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("setting", ["replication_factor", "num_host_transfers"])
def test_counts(ir, setting):
    assert getattr(ir, setting) == 1
    setattr(ir, setting, np.int64(4))
    for value, error in [(0, ValueError), (2.0, TypeError), ("2", TypeError)]:
        with refused(error):
            setattr(ir, setting, value)
    assert repr(getattr(ir, setting)) == "4"


def test_replication_is_fixed_once_there_is_a_session(ir):
    ir.replication_factor = 2
    with pytest.raises(AttributeError):
        ir.instance_replication_factor = 2
    store(popxl.constant(1))
    popxl.Session(ir)
    with refused(RuntimeError, "Session"):
        ir.replication_factor = 4
    assert ir.instance_replication_factor == 2


@pytest.mark.parametrize("variable", ["POPXL_CACHE_DIR", "POPART_CACHE_DIR"])
def test_the_cache_variables_set_options(monkeypatch, variable):
    monkeypatch.delenv("POPXL_CACHE_DIR", raising=False)
    monkeypatch.delenv("POPART_CACHE_DIR", raising=False)
    assert not popxl.Ir().options.enableEngineCaching
    monkeypatch.setenv("POPART_CACHE_DIR", "other")
    monkeypatch.setenv(variable, "chosen")
    options = popxl.Ir().options
    assert (options.enableEngineCaching, options.cachePath) == (True, "chosen")


def test_graph_ids_count_across_bases_and_skip_gradient_graphs(ir):
    def double(x):
        return x + x

    first = ir.create_graph(double, spec())
    popxl.transforms.autodiff(first)
    ir.create_empty_graph()
    ir.create_empty_graph("mine")
    base = "test_graph_ids_count_across_bases_and_skip_gradient_graphs.double_subgraph(0)"
    assert [g.id for g in ir.graphs] == ["", base, f"{base}_bwd", "graph_subgraph(1)", "mine_subgraph(2)"]


def test_what_a_graph_holds(ir):
    z, a = popxl.variable(1.0, name="z"), popxl.variable(1.0, name="a")
    d, c = popxl.constant(1.0, name="d"), popxl.constant(1.0, name="c")
    with ir.create_empty_graph("g") as graph:
        x = popxl.graph_input((), popxl.float32, "x", by_ref=True)
        y = popxl.graph_input(**x.spec)
        x += y
        assert [popxl.graph_output(t) for t in (y, y, x)] == [None] * 3
    sites = [ops.call_with_info(graph, z, d).op, ops.call_with_info(graph, a, c).op]
    main = ir.main_graph
    assert (main.variables, main.constants, main.called_graphs) == ((a, z), (c, d), (graph,))
    assert (graph.inputs, graph.outputs, graph.inputs_by_name) == ((x, y), (y, y, x), {"x": x, "t": y})
    assert (graph.by_ref_inputs, graph.modified_inputs, graph.call_sites) == ((x,), (x,), tuple(sites))
    assert graph.tensors == (x, y, *graph.ops[0].outputs)
    assert (graph.get_tensor("g_subgraph(0)/x"), main.get_tensor("z")) == (x, z)
    assert (x in graph, x in main, z in main) == (True, False, True)
    for unknown in ("x", "z", "g_subgraph(0)/nothing"):
        with refused(CoreError, "no tensor"):
            graph.get_tensor(unknown)
    with refused(TypeError):
        assert "z" in main


def test_a_graph_takes_only_its_own_tensors(ir):
    (outer,) = floats(1)
    with ir.create_empty_graph():
        for use, error in [
            (lambda: ops.relu(outer), ValueError),
            (lambda: popxl.graph_output(outer), ValueError),
            (lambda: popxl.variable(1), ValueError),
            (lambda: ops.relu(1.0), TypeError),
        ]:
            with refused(error):
                use()
        assert popxl.gcg().ops == ()


def test_a_hook_sees_the_ops_of_its_own_graph_until_it_is_removed(ir):
    seen, main = [], ir.main_graph
    handle = main.register_op_created_hook(lambda op: seen.append(op.kind))
    other = main.register_op_created_hook(lambda op: op.tags.update(stage=3))
    (x,) = floats(1)
    ops.call(ir.create_graph(ops.relu, x), -x)
    main.remove_op_created_hook(handle)
    assert ops.exp(x).producer.tags == {"stage": 3}
    assert isinstance(handle, int) and handle != other
    assert (seen, kinds(main)) == (["negate", "call"], ["negate", "call", "exp"])
    with refused(ValueError, "handle"):
        main.remove_op_created_hook(handle)
    with refused(TypeError, "callable"):
        main.register_op_created_hook(3)


def test_streams_take_ids_of_the_main_graph(ir):
    popxl.variable(1, name="x")
    with ir.create_empty_graph(), popxl.name_scope("s"):
        scoped = popxl.h2d_stream(np.array([2, 3]), popxl.int32)
    made = [popxl.h2d_stream([], popxl.bool, "x"), *(popxl.d2h_stream((), popxl.bool) for _ in range(2))]
    assert [s.tensor_id for s in (scoped, *made)] == ["s/h2d_stream", "x__t0", "d2h_stream", "d2h_stream__t1"]
    assert popxl.variable(1, name="d2h_stream").id == "d2h_stream__t2"
    assert (repr(scoped.shape), scoped.dtype, scoped.spec) == (
        "(2, 3)",
        popxl.int32,
        spec(2, 3, dtype=popxl.int32),
    )
    assert len({scoped, *made, *made}) == 4


def test_the_ir_lists_the_streams_that_are_used_in_creation_order(ir):
    unused, *sources = [popxl.h2d_stream((), popxl.float32) for _ in range(9)]
    popxl.d2h_stream((), popxl.float32)
    with ir.create_empty_graph():
        sinks = [store(ops.host_load(source)) for source in reversed(sources)]
    assert (ir.get_all_h2d_streams(), ir.get_all_d2h_streams()) == (set(sources), set(sinks))
    assert (list(ir.get_all_h2d_streams()), unused in ir.get_all_h2d_streams()) == (sources, False)


def test_a_stream_needs_a_graph():
    with refused(RuntimeError, "no current graph"):
        popxl.h2d_stream((), popxl.float32)
