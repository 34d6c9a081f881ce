import json
import logging
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import popxl
import popxl_addons as addons
from tests.popxl_addons.sessions import Cursor, counting_session, values_of

SAVED = {"fc.w": np.float32([[1, 2], [3, 4]]), "file": np.float16(5), "steps.0": np.uint32([6])}
LISTED = {key: array.tolist() for key, array in SAVED.items()}


def blank(**changes):
    session = counting_session({key: np.zeros_like(array) for key, array in SAVED.items()} | changes)
    session.dataloader = Cursor()
    return session


@pytest.fixture
def checkpoint(tmp_path):
    session = counting_session(SAVED)
    session.dataloader = Cursor(17)
    session.add_session_state_info({"steps": np.int64(3), "loss": np.float32([0.5])})
    session.save_checkpoint(tmp_path / "saved")
    return tmp_path / "saved"


def assert_refused(session, checkpoint, message, error=addons.CheckpointError, **options):
    before = values_of(session)
    with pytest.raises(error, match=message):
        session.load_checkpoint(checkpoint, **options)
    assert (values_of(session), session.session_state, session.dataloader.position) == (
        before,
        {"steps": 0},
        0,
    )


def test_streams_are_named_and_runs_are_counted(ir):
    x, y = popxl.h2d_stream((), popxl.int32, "x"), addons.OutputStreams(y=((), popxl.int32))
    popxl.ops.host_store(y.y, popxl.ops.host_load(x) * 2)
    with addons.TaskSession([x], y, addons.NamedTensors(), 1, ir, "ipu_model") as session:
        assert session.run({session.inputs.x: 4})[session.outputs[0]] == 8
        session.run_with_outputs({x: 1}, session.create_host_outputs())
        with pytest.raises(ValueError, match="x"):
            session.run()
    assert session.session_state == {"steps": 2}
    with pytest.raises(ValueError, match="save and resume"):
        session.dataloader = [1, 2]
    with pytest.raises(TypeError, match="ir="):
        addons.TaskSession([x], y, addons.NamedTensors(), ir)


def test_the_files_are_plain_numpy_and_json(checkpoint):
    assert sorted(os.listdir(checkpoint)) == [
        "checkpoint.json",
        "dataloader.bin",
        "model",
        "session_info.json",
    ]
    for key, array in SAVED.items():
        with np.load(checkpoint / "model" / f"{key}.npz") as archive:
            np.testing.assert_array_equal(archive[key], array, strict=True)
    assert json.loads((checkpoint / "session_info.json").read_text()) == {"steps": 3, "loss": [0.5]}


@pytest.mark.parametrize("stored", [False, True], ids=["new", "stored sample"])
def test_a_checkpoint_restores_an_attached_session(stored, checkpoint):
    with blank() as session:
        session.add_session_state_info({"stale": True})
        session.run()
        session.load_checkpoint(
            Path(__file__).parent / "samples/checkpoint-v1" if stored else checkpoint, "error"
        )
        session.run()
    assert values_of(session) == {key: (array + 1).tolist() for key, array in SAVED.items()}
    assert (session.session_state, session.dataloader.position) == ({"steps": 4, "loss": [0.5]}, 17)


def test_files_with_no_manifest_load_however_numpy_stored_them(tmp_path):
    (tmp_path / "model").mkdir()
    np.savez_compressed(
        tmp_path / "model/fc.w.npz", **{"fc.w": np.asfortranarray(SAVED["fc.w"].astype(">f4"))}
    )
    (tmp_path / "model/._fc.w.npz").write_text("as macOS leaves in archives")
    session = counting_session({"fc.w": np.zeros((2, 2), np.float32)})
    session.session_state["steps"] = 9
    session.load_checkpoint(tmp_path, "error")
    assert (values_of(session), session.session_state) == ({"fc.w": LISTED["fc.w"]}, {"steps": 0})


def test_keys_on_one_side_are_ignored_logged_or_refused(checkpoint, caplog):
    assert_refused(blank(new=np.int32(0)), checkpoint, "missing: new", report_missing="error")
    assert_refused(blank(), checkpoint, "report_missing must be", ValueError, report_missing="warning")
    session = counting_session({"fc.w": np.zeros((2, 2), np.float32), "new": np.int32(8)})
    with caplog.at_level(logging.WARNING):
        session.load_checkpoint(checkpoint, "none")
        assert not caplog.text
        session.load_checkpoint(checkpoint)
    assert "missing: new\n  unexpected: file, steps.0" in caplog.text
    assert values_of(session) == {"fc.w": LISTED["fc.w"], "new": 8}


@pytest.mark.parametrize("mode", ["none", "warn"])
def test_a_checkpoint_with_no_matching_key_is_refused(mode, checkpoint):
    session = counting_session({"model.fc.w": np.zeros((2, 2), np.float32)})
    session.dataloader = Cursor()
    assert_refused(session, checkpoint, "none of this session's keys", report_missing=mode)
    with pytest.raises(addons.CheckpointError, match="none of this session's keys"):
        session.load_from_session(blank(), mode)


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("name", ["model/file.npz", "model/fc.w.npz"])
def test_a_checkpoint_that_lost_a_file_is_refused_even_if_it_is_not_wanted(name, has_manifest, checkpoint):
    (checkpoint / name).unlink()
    if not has_manifest:
        (checkpoint / "checkpoint.json").unlink()
    session = counting_session({"file": np.float16(0), "steps.0": np.uint32([0])})
    session.dataloader = Cursor()
    message = f"has lost {name if has_manifest else 'checkpoint.json and'}"
    assert_refused(session, checkpoint, message, report_missing="none")


@pytest.mark.parametrize("has_manifest", [True, False])
def test_without_its_session_info_a_checkpoint_starts_from_step_0(has_manifest, tmp_path):
    with counting_session({"w": np.int32(5)}) as session:
        session.run()
        session.save_checkpoint(tmp_path)
        session.run()
        for name in ["session_info.json"] + ["checkpoint.json"] * (not has_manifest):
            (tmp_path / name).unlink()
        session.load_checkpoint(tmp_path, report_missing="error")
        assert (session.session_state, values_of(session)) == ({"steps": 0}, {"w": 6})


def test_a_file_that_is_not_wanted_must_be_whole_too(checkpoint):
    os.truncate(checkpoint / "model/fc.w.npz", 100)
    with pytest.raises(addons.CheckpointError, match="100 bytes"):
        counting_session({"file": np.float16(0)}).load_checkpoint(checkpoint, "none")


def test_every_misfit_is_listed(checkpoint):
    session = blank(**{"file": np.float32(0), "steps.0": np.uint32([0, 0])})
    assert_refused(session, checkpoint, r"file is float16\[\] in .*float32\[\].*\n.*steps.0 is uint32\[1\]")


@pytest.mark.parametrize(
    "name", ["checkpoint.json", "session_info.json", "dataloader.bin", "model/steps.0.npz"]
)
def test_a_truncated_file_changes_nothing(name, checkpoint):
    session, whole = blank(), (checkpoint / name).read_bytes().rstrip(b"\n")
    for length in {0, 1, len(whole) // 2, len(whole) - 1}:
        (checkpoint / name).write_bytes(whole[:length])
        assert_refused(session, checkpoint, f"{name} is cut short")


def test_no_damaged_byte_goes_unnoticed_even_with_no_manifest(checkpoint):
    path, session = checkpoint / "model/steps.0.npz", counting_session({"steps.0": np.uint32([0])})
    whole = path.read_bytes()
    path.write_bytes(whole.replace(np.uint32(6).tobytes(), np.uint32(7).tobytes()))
    assert_refused(blank(), checkpoint, "checksum")
    (checkpoint / "checkpoint.json").unlink()
    refusals = 0
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x11]) + whole[place + 1 :])
        try:
            session.load_checkpoint(checkpoint, "none")
            assert values_of(session) == {"steps.0": [6]}  # a byte that means nothing, such as a date's
        except addons.CheckpointError:
            refusals += 1
    assert refusals > len(whole) / 2


class Witness:
    """Makes a directory if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_nothing_is_unpickled(checkpoint, tmp_path):
    (checkpoint / "checkpoint.json").unlink()
    np.savez(checkpoint / "model/file.npz", np.array(Witness(tmp_path / "unpickled")))
    assert_refused(blank(), checkpoint, "not an array of numbers")
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2, but this popxl reads up to 1"),
        ({"format": "other"}, "not the manifest"),
        ({"files": {"../outside": {}}, "variables": {}}, "not valid"),
        ({"variables": {"file": {"file": "unlisted"}}}, "not valid"),
    ],
)
def test_a_manifest_is_checked(change, message, checkpoint):
    manifest = checkpoint / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    assert_refused(blank(), checkpoint, message)


def test_a_failing_data_loader_or_an_absent_checkpoint_changes_nothing(checkpoint, tmp_path):
    (checkpoint / "dataloader.bin").unlink()
    assert_refused(blank(), checkpoint, r"has lost dataloader\.bin")
    counting_session(SAVED).save_checkpoint(checkpoint)
    assert_refused(blank(), checkpoint, r"dataloader\.bin", FileNotFoundError)
    for path in (tmp_path, tmp_path / "absent"):
        assert not addons.has_checkpoint(path)
        assert_refused(blank(), path, "no checkpoint in", FileNotFoundError)


def test_a_failed_save_keeps_the_previous_checkpoint(checkpoint):
    session, listing = blank(), sorted(checkpoint.rglob("*"))
    session.dataloader.save = lambda filename: 1 / 0
    with pytest.raises(ZeroDivisionError):
        session.save_checkpoint(checkpoint)
    session.add_session_state_info({"model": object()})
    with pytest.raises(TypeError, match="JSON"):
        session.save_checkpoint(checkpoint)
    session.load_checkpoint(checkpoint, "error")
    assert (values_of(session), sorted(checkpoint.rglob("*"))) == (LISTED, listing)


def test_saving_weights_that_never_came_back_warns(tmp_path, caplog):
    session = counting_session(SAVED)
    with session:
        session.run()
    session.save_checkpoint(tmp_path)
    assert not caplog.text
    with counting_session(SAVED, weights_to_host_on_exit=False) as session:
        session.run()
    session.save_checkpoint(tmp_path)
    assert "misses the latest runs" in caplog.text


def test_saving_again_replaces_only_the_checkpoint(checkpoint):
    (checkpoint / "model/notes.txt").write_text("mine")
    counting_session({"other": np.int32(1)}).save_checkpoint(checkpoint)
    assert sorted(os.listdir(checkpoint / "model")) == ["notes.txt", "other.npz"]
    assert not (checkpoint / "dataloader.bin").exists()


def test_by_default_no_checkpoint_is_deleted(tmp_path):
    session = counting_session(SAVED)
    for name in ("best", "last", "later"):
        session.save_checkpoint(tmp_path / name)
    assert all(addons.has_checkpoint(tmp_path / name) for name in ("best", "last", "later"))


@pytest.mark.parametrize("newcomer", ["another run's save", "a copy", "a file"])
def test_what_has_taken_an_old_checkpoints_place_is_not_deleted(newcomer, checkpoint, tmp_path):
    session, old = counting_session(SAVED, max_checkpoints=1), tmp_path / "old"
    session.save_checkpoint(old)
    if newcomer == "another run's save":
        counting_session(SAVED).save_checkpoint(old)
    else:
        shutil.rmtree(old)
        shutil.copytree(checkpoint, old) if newcomer == "a copy" else old.write_text("mine")
    session.save_checkpoint(tmp_path / "new")
    assert old.read_text() == "mine" if newcomer == "a file" else addons.has_checkpoint(old)


def test_only_this_sessions_oldest_checkpoints_are_deleted(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    session = counting_session(SAVED, max_checkpoints=2)
    for name in ("a", "b", "a", "c"):
        session.save_checkpoint(f"~/{name}")
    assert sorted(os.listdir(tmp_path)) == ["a", "c", "saved"]
    (tmp_path / "a/notes.txt").write_text("mine")
    shutil.rmtree(tmp_path / "c")
    session.save_checkpoint(tmp_path / "a/inner")
    session.save_checkpoint(tmp_path / "d")
    assert sorted(os.listdir(tmp_path / "a")) == ["inner", "notes.txt"]
    assert addons.has_checkpoint(tmp_path / "a/inner") and not addons.has_checkpoint(tmp_path / "a")


def test_a_users_file_does_not_pass_for_a_deleted_checkpoint(tmp_path):
    session = counting_session(SAVED, max_checkpoints=1)
    session.save_checkpoint(tmp_path / "old")
    (tmp_path / "old/model/notes.txt").write_text("mine")
    session.save_checkpoint(tmp_path / "new")
    assert not addons.has_checkpoint(tmp_path / "old")
    assert_refused(blank(), tmp_path / "old", "no checkpoint in", FileNotFoundError)


def test_new_directories_are_on_the_disk_before_an_old_checkpoint_goes(tmp_path, monkeypatch):
    session, synced = counting_session(SAVED, max_checkpoints=1), set()
    session.save_checkpoint(tmp_path / "old")

    def fsync(descriptor):
        assert addons.has_checkpoint(tmp_path / "old")
        synced.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    session.save_checkpoint(tmp_path / "a/b")
    assert {(tmp_path / name).stat().st_ino for name in ("", "a", "a/b")} <= synced


def test_keys_may_be_too_long_to_name_a_file(tmp_path):
    saved = {"w" * 251: 1, "w" * 252: 2, "w" * 253: 3, "重" * 90: 4}
    counting_session(saved).save_checkpoint(tmp_path)
    session = counting_session(dict.fromkeys(saved, 0))
    session.load_checkpoint(tmp_path, "error")
    assert values_of(session) == saved and (tmp_path / "model" / f"{'w' * 251}.npz").exists()


def test_one_session_loads_from_another():
    source, target = counting_session(SAVED), counting_session({"file": np.float16(0), "own": np.int32(2)})
    with pytest.raises(ValueError, match="missing: own"):
        target.load_from_session(source, "error")
    with source:
        source.run()
        target.load_from_session(source)
    assert values_of(target) == {"file": 6, "own": 2}


def mapped_session(directory, dtype=np.float32, mode="r+"):
    directory.mkdir(exist_ok=True)
    if not (directory / "w.npy").exists():
        np.zeros(2, dtype).tofile(directory / "w.npy")
    return counting_session({"w": np.memmap(directory / "w.npy", dtype, mode, shape=(2,)), "n": np.int32(0)})


@pytest.mark.parametrize("has_manifest", [True, False])
def test_memory_mapped_variables_are_saved_raw(has_manifest, tmp_path):
    checkpoint = tmp_path / "saved"
    with mapped_session(tmp_path / "first") as session:
        session.run()
        session.save_checkpoint(checkpoint)
        session.run()
    assert np.fromfile(checkpoint / "model/w.npy", np.float32).tolist() == [1, 1]
    if has_manifest:
        with pytest.raises(addons.CheckpointError, match=r"w is float32\[2\]"):
            mapped_session(tmp_path / "integers", np.int32).load_checkpoint(checkpoint)
    else:
        (checkpoint / "checkpoint.json").unlink()
    session.load_checkpoint(checkpoint, "error", skip_memmap=True)
    assert values_of(session) == {"w": [2, 2], "n": 1}
    session.load_checkpoint(checkpoint, "error")
    assert values_of(session) == {"w": [1, 1], "n": 1}

    addons.initialise_memmap_dir_from_checkpoint(checkpoint, tmp_path / "second")
    assert os.listdir(tmp_path / "second") == ["w.npy"]
    read_only = mapped_session(tmp_path / "second", mode="r")
    read_only.load_checkpoint(checkpoint, "error")
    assert values_of(read_only) == {"w": [1, 1], "n": 1}


def test_a_read_only_file_accepts_its_own_values_for_each_replica(tmp_path):
    def build(*data):
        np.float32(data).tofile(tmp_path / "table")
        with popxl.Ir(4).main_graph as main:
            file, pairs = np.memmap(tmp_path / "table", np.float32, "r"), main.ir.replica_grouping(stride=2)
            table, w = popxl.variable(file, None, "table", True, pairs, "all_replicas"), popxl.variable(0.0)
            w += table
        return addons.TaskSession([], [], {"table": table, "w": w}, ir=main.ir)

    with build(3, 5) as session:
        session.run()
    session.save_checkpoint(tmp_path / "saved")
    (resumed := build(3, 5)).load_checkpoint(tmp_path / "saved", "error")
    assert values_of(resumed) == {"table": [3, 5, 3, 5], "w": 3}
    with pytest.raises(ValueError, match="holds other values"):
        build(3, 6).load_checkpoint(tmp_path / "saved")


def test_a_mapped_variable_that_was_not_saved_raw_is_never_skipped(tmp_path):
    counting_session({"w": np.float32([3, 4]), "n": np.int32(5)}).save_checkpoint(tmp_path / "saved")
    addons.initialise_memmap_dir_from_checkpoint(tmp_path / "saved", tmp_path / "mapped")
    session = mapped_session(tmp_path / "mapped")
    session.load_checkpoint(tmp_path / "saved", skip_memmap=True)
    assert values_of(session) == {"w": [3, 4], "n": 5}


def test_a_read_only_file_with_other_values_stops_the_data_loader_too(tmp_path):
    saver = counting_session({"w": np.float32([3, 4]), "n": np.int32(5)})
    session = mapped_session(tmp_path / "mapped", mode="r")
    saver.dataloader, session.dataloader = Cursor(9), Cursor()
    saver.save_checkpoint(tmp_path / "saved")
    assert_refused(session, tmp_path / "saved", "read-only", ValueError)


def test_mapped_files_can_be_restored_into_the_checkpoints_own_directory(tmp_path):
    with mapped_session(tmp_path / "first") as session:
        session.run()
        session.save_checkpoint(tmp_path / "run")
    addons.initialise_memmap_dir_from_checkpoint(tmp_path / "run", tmp_path / "run")
    assert np.fromfile(tmp_path / "run/w.npy", np.float32).tolist() == [1, 1]


def test_a_wandb_path_is_an_artifact(tmp_path, monkeypatch):
    def artifact(name, type):
        return SimpleNamespace(add_dir=lambda path: shutil.copytree(path, tmp_path / f"{name}:latest"))

    logged = []
    run = SimpleNamespace(
        log_artifact=logged.append,
        use_artifact=lambda name: SimpleNamespace(download=lambda: tmp_path / name),
    )
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(run=run, Artifact=artifact))
    counting_session(SAVED).save_checkpoint("wandb://model")
    session = counting_session({"file": np.float16(0)})
    session.load_checkpoint("wandb://model", "none")
    assert (values_of(session), len(logged)) == ({"file": 5}, 1)
    with pytest.raises(ValueError, match="name of an artifact"):
        session.save_checkpoint("wandb://")
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ImportError, match="pip install wandb"):
        session.load_checkpoint("wandb://model")


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize("route", ["checkpoint", "weights", "session"])
def test_replicas_that_have_diverged_are_restored_one_by_one(tmp_path, route, attached):
    def build():
        ir = popxl.Ir(4)
        with ir.main_graph:
            pairs = ir.replica_grouping(group_size=2)
            w = popxl.variable([[0.0], [100.0]], replica_grouping=pairs, retrieval_mode="all_replicas")
            popxl.ops.add_(w, popxl.ops.cast(popxl.ops.replication_index(), popxl.float32))
        return addons.TaskSession([], [], addons.NamedTensors(w=w), ir=ir)

    with build() as first:
        first.run()
        first.save_checkpoint(tmp_path)
        file = first.save_weights(tmp_path / "w.safetensors")
    second = build()
    restore = {
        "checkpoint": lambda: second.load_checkpoint(tmp_path),
        "weights": lambda: second.load_weights(file),
        "session": lambda: second.load_from_session(first),
    }[route]
    attached or restore()
    with second:
        attached and restore()
        second.run()
        assert second.get_named_tensors_data().w.tolist() == [[0], [2], [104], [106]]
        second.load_weights({"w": np.float32([[5], [7]])})
        second.run()
        assert second.get_named_tensors_data().w.tolist() == [[5], [6], [9], [10]]
