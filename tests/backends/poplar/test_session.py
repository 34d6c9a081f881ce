"""The Session API on "ipu_hw", and what happens when the SDK, the compiler or the device fails."""

import gc
import sys
from types import SimpleNamespace

import _popxl_engine
import numpy as np
import pytest

import popart
import popxl
from popxl import ops
from popxl.backends import PoplarBackend
from popxl.backends.poplar import project
from popxl.cli import main
from popxl.errors import BadValueError, CoreError, DeviceError, RunError, UnsupportedOpError
from tests.backends.poplar.programs import accumulator

pytestmark = pytest.mark.usefixtures("sdk")


def test_variables_follow_the_session():
    p = accumulator()
    session = popxl.Session(p.ir, "ipu_hw")
    assert session._device.type is popart.DeviceType.Ipu
    with session:
        assert session.run({p.source: [1, 1, 1]})[p.sink].tolist() == [2, 4, 6]
        session.run({p.source: [1, 0, 0]})
        assert session.get_tensor_data(p.total).tolist() == [3, 4, 6]
        session.write_variable_data(p.total, np.zeros(3, np.float32))
        outputs = session.create_host_outputs()
        session.run_with_outputs({p.source: [0, 0, 2]}, outputs)
        assert outputs[p.sink].tolist() == [0, 0, 6]
    assert session.get_tensor_data(p.total).tolist() == [0, 0, 6]
    session.write_variable_data(p.total, np.ones(3, np.float32))
    with session:
        assert session.run({p.source: [1, 1, 1]})[p.sink].tolist() == [2, 3, 4]


def test_ipus_are_held_only_while_attached(monkeypatch):
    monkeypatch.setenv("POPLAR_DOUBLE_IPUS", "1")
    p = accumulator()
    first, second = popxl.Session(p.ir, "ipu_hw"), popxl.Session(p.ir, "ipu_hw")
    with first, pytest.raises(DeviceError, match="every device of 1 IPUs is in use"), second:
        pass
    assert not second.is_attached
    with popart.DeviceManager().acquireAvailableDevice(1) as device:
        by_hand = popxl.Session(p.ir, device)
        assert by_hand.run({p.source: [1, 1, 1]})[p.sink].tolist() == [2, 4, 6]
    first.__enter__()
    del first
    gc.collect()
    with second:
        assert second.run({p.source: [0, 0, 0]})[p.sink].tolist() == [1, 2, 3]


def test_an_evicted_program_is_loaded_again():
    p, manager = accumulator(), popxl.backends.DeviceManager(PoplarBackend(), capacity=1)
    sessions = [popxl.Session(p.ir, "ipu_hw", manager=manager) for _ in range(2)]
    for session in sessions:
        with session:
            session.run({p.source: [1, 1, 1]})
    manager.stop()
    assert session.get_tensor_data(p.total).tolist() == [3, 6, 9]


def test_remote_entries_with_no_variable_outlast_a_block(ordered_ir):
    buffer, sink = popxl.remote_buffer((2,), popxl.float32, 3), popxl.d2h_stream((2,), popxl.float32)
    popxl.remote_variable(np.float32([1, 2]), buffer, 1)
    ops.remote_store(buffer, 2, total := ops.remote_load(buffer, 2) + ops.remote_load(buffer, 1))
    ops.host_store(sink, total)
    session = popxl.Session(ordered_ir, "ipu_hw")
    for runs in (1, 2, 3):
        with session:
            assert session.run()[sink].tolist() == [runs, 2 * runs]


def test_too_few_ipus_and_bad_engine_options_give_poplars_words(monkeypatch):
    p = accumulator()
    p.ir.options.engineOptions = {"turbo": "on"}
    with pytest.raises(DeviceError, match="unrecognised option turbo"):
        popxl.Session(p.ir, "ipu_hw")
    monkeypatch.setenv("POPLAR_DOUBLE_IPUS", "0")
    with pytest.raises(DeviceError, match="no device of 1 IPUs"):
        popxl.Session(accumulator().ir, "ipu_hw")


@pytest.fixture(scope="module")
def checked(sdk):
    """Two replicas that print, debug and use remote memory, with streams so small that tensors go in pieces."""
    ir = popxl.Ir(replication=2)
    with ir.main_graph, popxl.in_sequence():
        source, rows = popxl.h2d_stream((5,), popxl.float32), popxl.h2d_stream((), popxl.int32)
        sink, buffer = popxl.d2h_stream((5,), popxl.float32), popxl.remote_buffer((5,), popxl.float32, 3)
        stored = popxl.remote_variable(np.full(5, 7, np.float32), buffer, 1)
        scale = popxl.variable(np.arange(5, dtype=np.float32))
        roots = ops.sqrt(ops.host_load(source))
        ops.print_tensor(roots, 'the "roots"')
        row = ops.host_load(rows)
        result = ops.remote_load(buffer, row) + roots * scale + popxl.constant([0.0, 0, 0, 0, 100])
        ops.remote_store(buffer, row, result)
        for _ in range(2):
            ops.host_store(sink, result)
    ir.num_host_transfers, ir.options.enableStochasticRounding = 2, True
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(project, "STREAM_LIMIT", 8)
        patch.setenv("POPLAR_DOUBLE_STREAM_LIMIT", "8")
        session = popxl.Session(ir, "ipu_hw", False, debug="nan", warn_unused_slots=False)

    def run(value, offsets):
        transfers = ir.num_host_transfers
        feeds = {source: np.full((transfers, 2, 5), value, np.float32), rows: np.array([offsets] * transfers)}
        return session.run(feeds if transfers > 1 else {s: a[0] for s, a in feeds.items()})[sink]

    return SimpleNamespace(session=session, run=run, stored=stored, ir=ir)


def test_prints_remote_memory_and_streams_in_pieces(checked, capfd):
    with checked.session:
        assert checked.run(4, [1, 2]).tolist() == [[[7, 9, 11, 13, 115], [0, 2, 4, 6, 108]]] * 2
        assert checked.session.get_tensor_data(checked.stored).tolist() == [7, 9, 11, 13, 115]
    printed = capfd.readouterr().err
    assert printed.count('the "roots"') == 2
    assert printed.count("2.0000000") == 10


def test_a_failed_check_names_the_line_and_leaves_the_session_usable(checked):
    with checked.session:
        with pytest.raises(BadValueError, match=r"sqrt at .*test_session.py:\d+ gave nan"):
            checked.run(-1, [2, 2])
        with pytest.raises(
            RunError, match=r"remote_load at .*test_session.py:\d+ got the offset -1 on replica 1"
        ):
            checked.run(0, [0, -1])
        assert checked.run(0, [0, 0])[0].tolist() == [[0, 0, 0, 0, 200], [0, 0, 0, 0, 100]]


def test_a_stream_that_runs_out_overwrites_nothing_and_leaves_half_an_update(ordered_ir):
    w, twice = popxl.variable(0.0), popxl.h2d_stream((), popxl.bool)
    sink, target = popxl.d2h_stream((), popxl.float32), np.zeros((), np.float32)
    w += 1
    ops.host_store(sink, w)
    again = ordered_ir.create_graph(lambda: ops.host_store(sink, popxl.constant(-1.0)))
    ops.conditional(ops.host_load(twice), again, ordered_ir.create_graph(lambda: None))
    session = popxl.Session(ordered_ir, "ipu_hw")
    with pytest.raises(RunError, match="num_host_transfers = 2"), session:
        session.run({twice: False})
        session.run_with_outputs({twice: True}, {sink: target})
    with session:
        with pytest.raises(popxl.errors.PartialRunError):
            session.get_tensor_data(w)
        session.weights_to_host(accept_partial=True)
        assert (target, session.run({twice: False})[sink]) == (2, 3)


@pytest.mark.parametrize(
    ("dtype", "function", "words"),
    [
        (popxl.float64, lambda t: t, "no float64"),
        (popxl.complex64, lambda t: t, "no complex"),
        (popxl.int32, lambda t: ops.l2(t), "l2 at .*no root of a 64-bit integer"),
        (popxl.int64, lambda t: ops.sort(t), "sort at .*64-bit keys"),
        (popxl.uint64, lambda t: ops.scatter_reduce(t, t, "max", t), "scatter_reduce at .*64-bit table"),
    ],
)
def test_a_refusal_names_the_users_line(ir, dtype, function, words):
    result = function(ops.host_load(popxl.h2d_stream((3,), dtype)))
    ops.host_store(popxl.d2h_stream(result.shape, result.dtype), result)
    with pytest.raises(UnsupportedOpError, match=words) as raised:
        popxl.Session(ir, "ipu_hw")
    assert "test_session.py" in str(raised.value).splitlines()[0]


def test_io_tiles_that_poplar_cannot_set_aside_are_refused():
    p = accumulator()
    p.ir.options.numIOTiles = 33
    with pytest.raises(CoreError, match="even and at least 32, not 33"):
        popxl.Session(p.ir, "ipu_hw")


def test_replicas_in_other_processes_are_refused(tmp_path):
    ir = accumulator().ir
    ir.options.enableDistributedReplicatedGraphs, ir.options.globalReplicationFactor = True, 2
    for attempt in (lambda: popxl.Session(ir, "ipu_hw"), lambda: popxl.export_poplar(ir, tmp_path)):
        with pytest.raises(UnsupportedOpError, match="in one process, but this one has 1 of 2"):
            attempt()


def test_a_loop_that_poplar_cannot_count_is_refused(ir):
    x = popxl.variable(0.0)
    (y,) = ops.repeat(ir.create_graph(lambda t: t + 1, x), 2**32, x)
    ops.host_store(popxl.d2h_stream((), y.dtype), y)
    with pytest.raises(
        UnsupportedOpError, match=r"repeat at .*test_session.py:\d+: Poplar counts in 32 bits"
    ):
        popxl.Session(ir, "ipu_hw")


def test_a_failed_build_shows_the_compilers_words(monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "-include no_such_header.h")
    with pytest.raises(DeviceError, match=r"did not build(.|\n)*error.*no_such_header\.h"):
        popxl.Session(accumulator().ir, "ipu_hw")


@pytest.mark.parametrize(
    ("variable", "words"),
    [("CXX", "needs a C\\+\\+ compiler"), ("POPLAR_SDK_ENABLED", "has no include/poplar")],
)
def test_a_missing_compiler_or_sdk_is_named(monkeypatch, tmp_path, variable, words):
    monkeypatch.setenv(variable, str(tmp_path / "nothing"))
    with pytest.raises(DeviceError, match=words):
        popxl.Session(accumulator().ir, "ipu_hw")


def test_the_back_end_alone_needs_an_sdk(monkeypatch):
    monkeypatch.delenv("POPLAR_SDK_ENABLED")
    with pytest.raises(DeviceError, match="no Poplar SDK is enabled"):
        popxl.Session(accumulator().ir, options=popxl.CompilationOptions(backend=PoplarBackend()))


@pytest.mark.parametrize(("device", "override"), [("cpu", ""), ("ipu_model", ""), ("ipu_hw", "c600")])
def test_other_devices_leave_the_sdk_alone(monkeypatch, device, override):
    monkeypatch.setenv("POPXL_OFFLINE_DEVICE", override)
    assert popxl.Session(accumulator().ir, device)._connection._manager.backend.name == "cpu"


def test_info_reports_what_was_found(monkeypatch, capsys, double, tmp_path):
    def info():
        main(["info"])
        return {
            name: value.strip()
            for name, _, value in (s.partition(":") for s in capsys.readouterr().out.splitlines())
        }

    monkeypatch.setitem(sys.modules, "mpi4py", SimpleNamespace(rc=SimpleNamespace(), MPI=SimpleNamespace()))
    sys.modules["mpi4py"].MPI.get_vendor = lambda: ("Some MPI", (9, 1))
    found = info()
    assert found["Instruction set"].startswith(_popxl_engine.active_isa())
    assert found["Threads"] == str(_popxl_engine.thread_count())
    assert found["Poplar SDK"] == str(double)
    assert found["MPI"].startswith("Some MPI 9.1, ")
    monkeypatch.setenv("POPLAR_SDK_ENABLED", str(tmp_path))
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert "holds no Poplar" in info()["Poplar SDK"]
    assert info()["MPI"].startswith("not found")
    monkeypatch.delenv("POPLAR_SDK_ENABLED")
    assert info()["Poplar SDK"].startswith("none")
