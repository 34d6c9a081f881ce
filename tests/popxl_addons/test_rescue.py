"""After a failure, a checkpoint's step count and data loader position go with its weights."""

import contextlib
import random
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import popxl
import popxl_addons as addons
from popxl import ops
from popxl.errors import BadValueError
from popxl_addons import loader_positions


class Loader:
    def __init__(self):
        self.position = 0

    def save(self, filename):
        Path(filename).write_text(str(self.position))

    def resume(self, filename):
        self.position = int(Path(filename).read_text())


def counting_session(**options):
    """A run adds 1 to `early`, looks its input up in a table of 5 ones, and adds that to `late`."""
    with popxl.Ir().main_graph as main, popxl.in_sequence():
        source, state = popxl.h2d_stream((), popxl.int32), {k: popxl.variable(0) for k in ("early", "late")}
        state["early"] += 1
        state["late"] += ops.gather(popxl.variable(np.ones(5, np.int32)), ops.host_load(source))
    session = addons.TaskSession([source], [], state, ir=main.ir, **options)
    session.dataloader = Loader()
    return session


def step(session, takes_first=True):
    """It fails on the loader's sixth batch."""
    loader = session.dataloader
    batch = loader.position
    loader.position += takes_first
    session.run({session.inputs[0]: batch})
    loader.position += not takes_first


def saved(folder):
    session = counting_session()
    session.load_checkpoint(folder)
    values = map(int, session.get_named_tensors_data().values_flat())
    return {*values, session.session_state["steps"], session.dataloader.position}


@pytest.mark.parametrize("takes_first", [True, False])
def test_a_bad_batch(tmp_path, takes_first):
    session = counting_session()
    with pytest.raises(BadValueError), session:
        while True:
            step(session, takes_first)
    session.save_checkpoint(tmp_path / "outside")
    with session:
        session.save_checkpoint(tmp_path / "inside")
    assert saved(tmp_path / "outside") == saved(tmp_path / "inside") == {5}


@pytest.mark.parametrize("steps", [0, 3])
def test_ctrl_c_between_taking_a_batch_and_running_it(tmp_path, steps):
    session = counting_session()
    with contextlib.suppress(KeyboardInterrupt), session:
        for _ in range(steps):
            step(session)
        session.dataloader.position += 1
        try:
            raise KeyboardInterrupt
        finally:
            session.save_checkpoint(tmp_path / "inside")
    session.save_checkpoint(tmp_path / "outside")
    assert saved(tmp_path / "outside") == saved(tmp_path / "inside") == {steps}


def test_without_a_failure_the_loader_is_saved_as_it_stands(tmp_path):
    with counting_session() as session:
        step(session)
        session.dataloader.position = 40
        session.save_checkpoint(tmp_path)
    assert saved(tmp_path) == {1, 40}


@pytest.mark.parametrize("goes_back", [True, False], ids=["weights_from_host", "no fetch on exit"])
@pytest.mark.parametrize("takes_first", [True, False])
def test_runs_that_are_given_up_are_not_counted(tmp_path, goes_back, takes_first):
    with counting_session(weights_to_host_on_exit=goes_back) as session:
        step(session, takes_first)
        session.weights_to_host()
        step(session, takes_first), step(session, takes_first)
        if goes_back:
            session.weights_from_host()
    session.save_checkpoint(tmp_path)
    assert saved(tmp_path) == {1}


def test_going_back_stops_at_a_loaded_checkpoint(tmp_path):
    with counting_session() as session:
        step(session)
        session.save_checkpoint(tmp_path)
        step(session), step(session)
        session.load_checkpoint(tmp_path)
        step(session)
        session.weights_from_host()
        session.save_checkpoint(tmp_path)
    assert saved(tmp_path) == {1}


@pytest.mark.parametrize(
    ("writes", "takes_first", "calls"), [(True, True, 6), (True, False, 2), (False, True, 1)]
)
def test_a_loader_is_saved_only_when_that_can_help(writes, takes_first, calls):
    session, loader, names = counting_session(), Loader(), []
    loader.save = lambda name: (names.append(name), writes and Loader.save(loader, name))
    session.dataloader = loader
    with session:
        for _ in range(4):
            step(session, takes_first)
    assert len(names) == calls


def test_a_position_may_be_a_folder_of_files(tmp_path):
    def save(filename):
        Path(filename).mkdir()
        Path(filename, f"at {loader.position}").write_text("shard")

    session, loader = counting_session(), Loader()
    loader.save = save
    session.dataloader = loader
    with pytest.raises(BadValueError), session:
        while True:
            step(session)
    session.save_checkpoint(tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.glob("dataloader.bin/*")} == {"at 5": "shard"}


@pytest.mark.parametrize(("fails", "words"), [(True, "could not be noted"), (False, "has taken 6 seconds")])
def test_a_failing_or_costly_loader_warns_once(caplog, monkeypatch, fails, words):
    session, loader, clock = counting_session(), Loader(), SimpleNamespace(now=0)
    monkeypatch.setattr(loader_positions, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def save(filename):
        clock.now += 2 / (not fails)
        Loader.save(loader, filename)

    loader.save = save
    session.dataloader = loader
    with session:
        for _ in range(4):
            step(session)
    assert [words in message for message in caplog.messages] == [True]


def test_entering_again_to_save_keeps_each_replicas_value(tmp_path, caplog):
    def build():
        with popxl.Ir(4).main_graph as main:
            pairs = main.ir.replica_grouping(group_size=2)
            w = popxl.variable([10, 20], replica_grouping=pairs, retrieval_mode="all_replicas")
            w += ops.cast(ops.replication_index(), popxl.int32)
        return addons.TaskSession([], [], {"w": w}, ir=main.ir)

    session, resumed = build(), build()
    for _ in range(2):
        with session:
            session.run()
    with session:
        session.save_checkpoint(tmp_path)
    resumed.load_checkpoint(tmp_path)
    assert (resumed.get_named_tensors_data().w.tolist(), caplog.text) == ([10, 12, 24, 26], "")


def test_an_interrupt_at_any_point_of_a_run_keeps_the_count_with_the_weights():
    session, moments = counting_session(), random.Random(0)
    session.dataloader = None
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with session:
            for _ in range(1000):
                with contextlib.suppress(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-4, 4e-4))
                    for _ in range(1000):  # Python drops an exception that lands in a finaliser
                        session.run({session.inputs[0]: 0})
                    signal.setitimer(signal.ITIMER_REAL, 0)
                early, late = session.get_named_tensors_data().values_flat()
                assert early == late == session.session_state["steps"]
    finally:
        signal.signal(signal.SIGALRM, before)
    assert early > 0
