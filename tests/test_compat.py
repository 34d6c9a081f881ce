import logging
import os
import subprocess
import sys

import numpy as np
import pytest

import popart
import popdist
import popxl
from popxl import ops


@pytest.fixture
def program():
    ir = popxl.Ir(replication=2)
    ir.num_host_transfers = 3
    with ir.main_graph, popxl.in_sequence():
        source, sink = popxl.h2d_stream((4,), popxl.float32), popxl.d2h_stream((4,), popxl.float32)
        w = popxl.variable(np.ones(4, np.float32), name="w")
        w += ops.host_load(source)
        ops.host_store(sink, ops.ipu_copy(w, 2))
    return ir, w, source, sink


def test_session_options_are_one_object_that_takes_any_name():
    ir = popxl.Ir()
    options = ir._pb_ir.getSessionOptions()
    options.engineOptions["target.syncReplicasIndependently"] = "true"
    options.somethingNew = 3
    assert ir._pb_ir.getSessionOptions().somethingNew == 3
    assert (options.numIOTiles, options.partialsTypeMatMuls, options.enableStochasticRounding) == (
        0,
        "",
        False,
    )
    assert options.virtualGraphMode is popart.VirtualGraphMode.Manual
    assert not popxl.Ir()._pb_ir.getSessionOptions().engineOptions


@pytest.mark.parametrize(
    "touch",
    [
        lambda ir, w: ir.main_graph._pb_graph.getOps,
        lambda ir, w: popxl.Graph._from_pb,
        lambda ir, w: w._pb_tensor.consumers,
        lambda ir, w: ir._pb_ir.getAllGraphs,
        lambda ir, w: popxl.context.get_current_context()._debug_info,
        lambda ir, w: popart._internal.ir.Settings,
    ],
)
def test_names_of_the_cpp_ir_say_that_they_are_out_of_scope(program, touch):
    with program[0].main_graph, pytest.raises(AttributeError, match=r"(?s)out of scope.*test_compat"):
        touch(*program[:2])


def test_small_facts(program):
    ir, w, source, sink = program
    ir._pb_ir.updateVertices()
    ir._pb_ir.logIr()
    session = popxl.Session(ir, "ipu_model")
    assert session._full_input_shape((4,)) == (3, 2, 4)
    assert (session._get_ipus_per_replica(), session._get_ipu_count()) == (3, 8)
    assert w._pb_tensor.info.shape() == [4]
    assert popxl.dtype.as_dtype(w._pb_tensor.info.data_type_lcase()) is popxl.float32
    assert w._memmap_arr is None
    assert ir.replica_grouping(group_size=1)._to_variable_settings("one_per_group").groups(2) == [[0], [1]]
    assert popxl.utils._to_device_info("ipu_model", 4).numIpus == 4
    session._validate_run_inputs({source: np.zeros((3, 2, 4), np.float32)})
    with pytest.raises(ValueError, match="shape"):
        session._validate_run_outputs({sink: np.zeros((3, 4), np.float32)})


def test_a_manual_detach_transfers_nothing_and_entering_again_works(program):
    ir, w, source, sink = program
    feed = {source: np.ones((3, 2, 4), np.float32)}
    session = popxl.Session(ir, "ipu_model", warn_unused_slots=False).__enter__()
    session.run(feed)
    session._was_attached_stack.pop()
    session._device.detach()
    session._pb_session.setEngineIsLoaded(False)
    assert not session.is_attached
    session._set_device(popxl.utils._to_device_info("ipu_model", 2))
    with pytest.raises(popart.popart_exception, match="8 IPUs"):
        session.__enter__()
    session._set_device(popxl.utils._to_device_info("ipu_model", 8))
    with session:
        assert session.run(feed)[sink][0].tolist() == [[2] * 4] * 2
        session._pb_session.writeWeights(popart.PyWeightsIO({w.id: np.full(4, 7, np.float32), "other": 0}))
        session._pb_session.weightsFromHost()
        assert session.run(feed)[sink][0].tolist() == [[8] * 4] * 2


def test_popdist_without_a_launcher():
    assert (popdist.isPopdistEnvSet(), popdist.getInstanceIndex(), popdist.getNumInstances()) == (False, 0, 1)


@pytest.mark.parametrize(
    ("name", "parent"),
    [
        ("popart_exception", Exception),
        ("popart_internal_exception", popart.popart_exception),
        ("popart_runtime_error", popart.popart_exception),
        ("OutOfMemoryException", popart.popart_exception),
        ("poplibs_exception", Exception),
        ("poplar_exception", Exception),
        ("poplar_runtime_error", popart.poplar_exception),
        ("poplar_application_runtime_error", popart.poplar_runtime_error),
        ("poplar_system_runtime_error", popart.poplar_runtime_error),
        ("poplar_recoverable_runtime_error", popart.poplar_system_runtime_error),
        ("poplar_unrecoverable_runtime_error", popart.poplar_system_runtime_error),
        ("poplar_unknown_runtime_error", popart.poplar_system_runtime_error),
    ],
)
def test_the_exceptions_have_their_parents(name, parent):
    assert getattr(popart, name).__bases__ == (parent,)


def test_data_types_convert():
    assert popxl.dtype.as_dtype(popart.DataType.FLOAT8_143) is popxl.float8_143
    assert popxl.dtype.as_dtype(popart.DataType.FLOAT) is popxl.float32
    assert popart.versionString().startswith("3.4")


def test_the_device_manager_makes_devices_that_sessions_use(program):
    ir, w, source, _ = program
    manager = popart.DeviceManager()
    with manager.createIpuModelDevice({"numIPUs": "8", "ipuVersion": "ipu21"}) as device:
        assert (device.type, device.numIpus, device.tilesPerIpu) == (popart.DeviceType.IpuModel, 8, 4)
        device.attach()
        session = popxl.Session(ir, device, warn_unused_slots=False)
        with session:
            session.run({source: np.ones((3, 2, 4), np.float32)})
        assert session.is_attached
        assert session.get_tensor_data(w).tolist() == [2] * 4
    assert not device.isAttached
    assert popxl.Session(ir, manager.createCpuDevice()).__enter__().is_attached
    with pytest.raises(popart.popart_runtime_error, match="offline"):
        popxl.Session(ir, manager.createOfflineIPUDevice({"numIPUs": 8})).__enter__()
    with pytest.raises(popart.popart_exception, match="no option 'tiles'"):
        manager.createIpuModelDevice({"tiles": 4})
    with pytest.warns(RuntimeWarning, match="IPU model"):
        assert manager.acquireAvailableDevice(2).isAttached


def test_the_logger_obeys_its_level(caplog):
    logger = popart.getLogger()
    with caplog.at_level(logging.DEBUG, "popxl"):
        logger.setLevel("WARN")
        logger.info("quiet")
        logger.warn("loud")
    assert caplog.messages == ["loud"]


def test_the_environment_sets_the_log(tmp_path):
    settings = {"POPART_LOG_LEVEL": "DEBUG", "POPART_LOG_DEST": str(tmp_path / "log")}
    script = "import popart; popart.getLogger().debug('100% there')"
    subprocess.run([sys.executable, "-c", script], env=os.environ | settings, check=True)
    assert "100% there" in (tmp_path / "log").read_text()
