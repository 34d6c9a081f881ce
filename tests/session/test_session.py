"""Attaching, devices and the variables' two copies."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.backends import CpuBackend, DeviceManager
from popxl.errors import CoreError, RunError
from popxl.session.devices import DeviceInfo, DeviceType
from tests.building import floats, refused, spec, store


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    for name in ("POPXL_REQUIRE_HW", "POPXL_OFFLINE_DEVICE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def counter(ordered_ir):
    """A variable that starts at 10, and that each run adds 1 to."""
    (count,) = floats(10)
    count += 1
    return count


def after_a_run(session, variable):
    session.run()
    return session.get_tensor_data(variable).tolist()


def test_what_cannot_be_compiled(ir):
    (x,) = floats(1)
    with refused(RuntimeError, "no ops"):
        popxl.Session(ir)
    with refused(TypeError):
        popxl.Session(ir.main_graph)
    ops.relu(x)
    assert popxl.Session(ir).ir is ir
    popxl.graph_input(**spec())
    with refused(CoreError, "main graph has the input"):
        popxl.Session(ir)


def test_a_session_is_a_snapshot_and_leaves_the_ir_alone(ir, counter):
    ops.call(ir.create_graph(ops.gelu, counter), counter)
    seen, before = [], [str(graph) for graph in ir.graphs]
    ir.main_graph.register_op_created_hook(seen.append)
    first = popxl.Session(ir)
    assert (seen, [str(graph) for graph in ir.graphs]) == ([], before)
    counter += 100
    second = popxl.Session(ir)
    with first:
        assert after_a_run(first, counter) == 11
    with second:
        assert after_a_run(second, counter) == 112


def test_the_contexts_of_another_ir_may_be_open():
    with popxl.Ir().main_graph as compiled:
        sink = store(ops.swish(*floats(0)) + 2)
    with (
        popxl.Ir().main_graph as other,
        popxl.ipu(3),
        popxl.in_sequence(),
        popxl.Session(compiled.ir) as session,
    ):
        assert (session.run(), session._get_ipu_count(), other.ops) == ({sink: 2}, 1, ())


@pytest.mark.parametrize("method", ["run", "run_with_outputs", "weights_to_host", "weights_from_host"])
def test_a_detached_session_cannot_reach_the_device(counter, method):
    with refused(ValueError, "detached"):
        getattr(popxl.Session(counter.ir), method)()


def test_only_the_outermost_block_transfers_and_detaches(counter):
    session = popxl.Session(counter.ir)
    host = session.get_tensor_data(counter)
    with session as entered:
        session.run()
        with session:
            session.run()
        assert (entered, session.is_attached, host, counter.in_sync_with_ipu) == (session, True, 10, False)
    assert (session.is_attached, host, counter.in_sync_with_ipu) == (False, 12, True)
    assert after_a_run(session.__enter__(), counter) == 13


@pytest.mark.parametrize("error", [KeyError, None])
def test_leaving_without_a_transfer_loses_the_progress(counter, error):
    session = popxl.Session(counter.ir, weights_to_host_on_exit=False)
    session.__enter__().run()
    assert not session.__exit__(error, None, None)
    assert (session.is_attached, session.get_tensor_data(counter)) == (False, 10)
    assert after_a_run(session.__enter__(), counter) == 11


def test_explicit_transfers(counter):
    with popxl.Session(counter.ir) as session:
        host = session.get_tensor_data(counter)
        session.run()
        session.weights_to_host()
        assert host == 11
        session.run()
        assert (session.get_tensor_data(popxl.constant(3)), host) == (3, 11)
        host[...] = 50
        session.weights_from_host()
        assert after_a_run(session, counter) == 51


def test_sessions_that_are_attached_together_each_read_their_own_device(counter):
    with popxl.Session(counter.ir) as first, popxl.Session(counter.ir) as second:
        first.run()
        assert [after_a_run(session, counter) for session in (first, second)] == [12, 11]
        assert first.get_tensor_data(counter) == 12


def test_threads_take_turns(counter):
    with popxl.Session(counter.ir) as session, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: session.run(), range(40)))
        assert session.get_tensor_data(counter) == 50


def test_a_subclass_may_override_run_and_use_the_obvious_names(counter):
    class Trainer(popxl.Session):
        def __init__(self, ir):
            super().__init__(ir)
            self.inputs = self.outputs = self.state = self.device = None

        def run(self, steps):
            for _ in range(steps):
                super().run()

    with Trainer(counter.ir) as trainer:
        trainer.run(3)
    assert (trainer.get_tensor_data(counter), trainer.ir_) == (13, counter.ir)


def test_variables_of_every_dtype_can_be_read_and_written_used_or_not(ir):
    data = {}
    for dtype in [popxl.bool, *popxl.testing.get_all_dtypes()]:
        data |= {popxl.variable([0.0], dtype): popxl.utils.to_numpy([1.0], dtype) for _ in range(2)}
    sinks = {variable: store(variable) for variable in list(data)[::2]}
    with popxl.Session(ir) as session:
        session.write_variables_data(data)
        outputs, read = session.run(), session.get_tensors_data(variable for variable in data)
    assert read == data and all(outputs[sink] == data[variable] for variable, sink in sinks.items())


def test_a_write_changes_only_the_variables_that_it_names(counter):
    a, b = floats(1, 2)
    sink = store(a - b)
    session = popxl.Session(counter.ir)
    session.write_variable_data(a, np.int8(7))
    with session:
        hosts = session.get_tensors_data([a, b])
        assert session.run()[sink] == 5
        session.write_variables_data({a: hosts[b], b: hosts[a]})
        assert (session.run()[sink], session.get_tensor_data(counter)) == (-5, 12)


def test_reads_and_writes_that_are_refused(counter):
    vector, narrow = popxl.variable([1.0, 2.0]), popxl.variable(1.0, popxl.float8_143)
    with ThreadPoolExecutor(1) as pool:
        stranger = pool.submit(lambda: popxl.Ir().main_graph.__enter__() and popxl.variable(1.0)).result()
    session = popxl.Session(counter.ir)
    for tensor, data, error in [
        (popxl.constant(1.0), 1.0, TypeError),
        (-counter, 1.0, TypeError),
        (stranger, 1.0, ValueError),
        (narrow, 1.0, TypeError),
        (vector, np.ones(2), TypeError),
        (vector, np.ones((1, 2), np.float32), ValueError),
        (vector, 1.0, ValueError),
        (vector, None, TypeError),
    ]:
        with refused(error):
            session.write_variables_data({counter: 0, tensor: data})
    with refused(TypeError):
        session.write_variables_data([counter])
    for tensor, error in [
        (-counter, TypeError),
        ("t", TypeError),
        ([counter], TypeError),
        (stranger, ValueError),
    ]:
        with refused(error):
            session.get_tensor_data(tensor)
    assert session.get_tensor_data(counter) == 10


@pytest.mark.parametrize("device", ["cpu", "ipu_model", "ipu2", "Bow-POD16", "C600"])
def test_every_device_runs_a_program_of_several_ipus(counter, device):
    counter.ir.replication_factor = 2
    sink = store(counter.copy_to_ipu(2, 0))
    with popxl.Session(counter.ir, device) as session:
        assert (session.run()[sink].tolist(), session._get_ipu_count()) == ([11, 11], 8)


@pytest.mark.parametrize("device", ["gpu", "", None, 2])
def test_unknown_devices(counter, device):
    with refused(ValueError, "ipu_model"):
        popxl.Session(counter.ir, device)


def test_hardware_is_modelled_with_one_warning_unless_it_is_required(counter, monkeypatch):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        _, session = (popxl.Session(counter.ir, "ipu_hw") for _ in range(2))
    assert ["IPU model" in str(warning.message) for warning in caught] == [True]
    assert after_a_run(session.__enter__(), counter) == 11
    monkeypatch.setenv("POPXL_REQUIRE_HW", "1")
    with refused(RuntimeError, "POPXL_REQUIRE_HW"):
        popxl.Session(counter.ir, "ipu_hw")


def test_the_environment_overrides_a_device_that_is_given_by_name(counter, monkeypatch):
    monkeypatch.setenv("POPXL_OFFLINE_DEVICE", "ipu21")
    assert popxl.Session(counter.ir, "ipu_hw")._device.chip == "c600"
    monkeypatch.setenv("POPXL_OFFLINE_DEVICE", "toaster")
    with refused(ValueError, "POPXL_OFFLINE_DEVICE"):
        popxl.Session(counter.ir)
    popxl.Session(counter.ir, DeviceInfo(DeviceType.Cpu))


@pytest.mark.parametrize("attached_first", [True, False])
def test_a_device_that_is_attached_by_hand_gets_the_weights_and_stays_attached(counter, attached_first):
    with DeviceInfo(DeviceType.IpuModel, 1) as device:
        if attached_first:
            device.attach()
        session = popxl.Session(counter.ir, device)
        assert device.tryAttachUntilTimeout()
        with session:
            session.run()
        assert after_a_run(session, counter) == 12
    assert not session.is_attached


@pytest.mark.parametrize("writes_first", [True, False])
def test_a_device_that_is_attached_by_hand_gets_an_evicted_program_back(counter, writes_first):
    manager, device = DeviceManager(CpuBackend(), capacity=1), DeviceInfo(DeviceType.Cpu)
    session = popxl.Session(counter.ir, device, manager=manager)
    loaded = manager.programs
    popxl.Session(counter.ir, manager=manager)
    assert manager.programs != loaded
    device.attach()
    if writes_first:
        session.write_variable_data(counter, 20)
        assert manager.programs == loaded
    assert (after_a_run(session, counter), manager.programs) == (21 if writes_first else 11, loaded)


def test_an_offline_device_loads_nothing(counter, monkeypatch):
    monkeypatch.delattr(popxl.backends.DeviceManager, "load")
    session = popxl.Session(counter.ir, DeviceInfo(DeviceType.OfflineIpu))
    session.write_variable_data(counter, 5)
    assert session.get_tensor_data(counter) == 5


def test_devices_that_cannot_run_the_program(counter):
    counter.copy_to_ipu(2, 0)
    for device, error in [
        (DeviceInfo(DeviceType.IpuModel, 2), CoreError),
        (DeviceInfo(DeviceType.OfflineIpu), RunError),
    ]:
        session = popxl.Session(counter.ir, device)
        with refused(error), session:
            pass
        assert not device.isAttached
    assert after_a_run(popxl.Session(counter.ir, DeviceInfo(DeviceType.Cpu)).__enter__(), counter) == 11
