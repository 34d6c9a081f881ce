import gc

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.backends import CpuBackend, DeviceManager, OpQuery, ReferenceBackend, Unsupported
from popxl.errors import DeviceError


class Recording(ReferenceBackend):
    name = "recording"

    def __init__(self, room=100, fault=None):
        self.events, self.room, self.fault = [], room, fault

    def open_device(self):
        if self.fault:
            raise self.fault
        self.events.append("open")

    def close_device(self):
        self.events.append("close")

    def load(self, program, options):
        if self.events.count("load") - self.events.count("unload") >= self.room:
            raise MemoryError("the device is full")
        self.events.append("load")
        executable = super().load(program, options)
        executable.unload = lambda: self.events.append("unload")
        return executable


def counter(manager):
    ir = popxl.Ir()
    with ir.main_graph:
        count = popxl.variable(0)
        ops.add_(count, popxl.constant(1))
    return popxl.Session(ir, manager=manager), count


def step(session, count):
    with session:
        session.run()
    return int(session.get_tensor_data(count))


@pytest.mark.parametrize("limit", [{"capacity": 1}, {"room": 1}], ids=str)
def test_sessions_take_turns_on_a_small_device_and_lose_nothing(limit):
    backend = Recording(limit.get("room", 100))
    manager = DeviceManager(backend, limit.get("capacity"))
    first, second = counter(manager), counter(manager)
    assert [step(*first), step(*second), step(*first), step(*first)] == [1, 1, 2, 3]
    assert backend.events == ["open", "load", *["unload", "load"] * 4]
    with first[0], pytest.raises((DeviceError, MemoryError), match=r"in use|full"):
        step(*second)
    assert step(*second) == 2


def test_stopping_evicts_everything_unless_it_is_in_use():
    backend = Recording()
    manager = DeviceManager(backend)
    session, count = counter(manager)
    with session, pytest.raises(DeviceError, match="in use"):
        manager.stop()
    manager.stop()
    assert (manager.is_running, manager.programs, backend.events[-2:]) == (False, (), ["unload", "close"])
    assert step(session, count) == 1


def test_a_dropped_session_leaves_the_device():
    manager = DeviceManager(Recording())
    session = counter(manager)
    assert len(manager.programs) == 1
    del session
    gc.collect()
    assert manager.programs == ()


def test_a_failure_of_the_device_is_reported():
    manager = DeviceManager(Recording(fault=OSError("no card")))
    with pytest.raises(
        DeviceError, match=r"(?s)recording device failed to start: no card.*test_device_manager"
    ):
        counter(manager)
    assert not manager.is_running


def test_fused_ops_cost_less_as_a_group():
    spec = popxl.TensorSpec((64, 64), popxl.float32)
    chain = [OpQuery(kind, {}, {"t": spec}, (spec,)) for kind in ("exp", "tanh")]
    backend = CpuBackend()
    assert backend.group_cost(chain) == backend.cost(chain[0])
    assert ReferenceBackend().group_cost(chain) == 4 * np.prod(spec.shape)
    assert isinstance(backend.group_cost([*chain, OpQuery("mean", {}, {"t": spec}, (spec,))]), Unsupported)
