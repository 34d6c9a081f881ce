"""No writer destroys the file that it was to replace."""

import contextlib
import errno
import itertools
import os
import resource
import shutil
import stat
import subprocess
import sys

import numpy as np
import pytest

import popart
import popxl
import popxl_addons as addons
from popxl._base import durable
from tests.popxl_addons.sessions import counting_session


def program(value):
    ir = popxl.Ir()
    with ir.main_graph:
        popxl.ops.relu_(popxl.variable(np.full(100 + value, value, np.float32), name=f"w{value}"))
    return ir


def save_onnx(folder, value):
    builder = popart.Builder()
    builder.addOutputTensor(builder.addInitializedInputTensor(np.full(100, value, np.float32)))
    builder.saveModelProto(str(folder / "model.onnx"))


def save_mapped(folder, value):
    """The file is so small that a buffered write of it fails only on closing."""
    mapped = np.memmap(folder.parent / "mapped.npy", np.float32, "c", shape=(500,))
    mapped[:] = value
    counting_session({"w": mapped}).save_checkpoint(folder)


WRITERS = {
    "export": lambda folder, n: popxl.export_poplar(program(n), folder),
    "page": lambda folder, n: popxl.estimate(program(n)).save_html(folder / "report.html"),
    "trace": lambda folder, n: popxl.estimate(program(n)).save_trace(folder / "trace.json"),
    "dot": lambda folder, n: program(n).dot_checkpoint("built", folder),
    "onnx": save_onnx,
    "weights": lambda folder, n: counting_session({"w": np.full(100, n)}).save_weights(f"{folder}/"),
    "checkpoint": save_mapped,
}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextlib.contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_full_disk_keeps_the_previous_files(write, tmp_path):
    folder = tmp_path / "out"
    (tmp_path / "mapped.npy").write_bytes(bytes(2000))
    write(folder, 1)
    room = max(map(len, contents(folder).values())) // 2
    (folder / "notes.txt").write_text("mine")
    before = contents(folder)
    with pytest.raises((OSError, addons.WeightsError), match="too large"), room_for(room):
        write(folder, 2)
    assert contents(folder) == before
    write(folder, 2)
    assert contents(folder) != before and contents(folder).keys() == before.keys()


def test_a_first_export_that_failed_can_be_repeated(tmp_path):
    with pytest.raises(OSError, match=str(tmp_path)), room_for(1000):
        popxl.export_poplar(program(1), tmp_path)
    assert (popxl.export_poplar(program(1), tmp_path) / "CMakeLists.txt").exists()


def test_a_mapped_file_that_does_not_fit_is_not_left_behind(ir, tmp_path):
    factory = addons.VariableFactory(lambda: np.ones(500, np.float32), name="w")
    with pytest.raises(OSError, match=r"w\.npy"), room_for(1000):
        factory.create_tensor(memmap_dir=tmp_path)
    assert not os.listdir(tmp_path)


def test_an_export_that_stops_at_any_rename_mixes_nothing(tmp_path, monkeypatch):
    old, new = (contents(popxl.export_poplar(program(n), tmp_path / str(n))) for n in (1, 2))
    folder, killed = tmp_path / "1", []

    def stopping(rename):
        def stop_or_rename(*paths):
            if next(calls) == stop:
                killed.append(shutil.copytree(folder, tmp_path / f"killed{stop}"))
                raise KeyboardInterrupt
            rename(*paths)

        return stop_or_rename

    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    with monkeypatch.context() as patch:
        for name in ("rename", "replace"):
            patch.setattr(os, name, stopping(getattr(os, name)))
        for stop in itertools.count():  # noqa: B007
            calls = itertools.count()
            with contextlib.suppress(KeyboardInterrupt):
                popxl.export_poplar(program(2), folder)
                break
            assert contents(folder) == old
    assert contents(folder) == new and len(killed) > len(new)
    for remains in killed:
        shown = {name: data for name, data in contents(remains).items() if ".saving" not in str(name)}
        assert shown.items() <= old.items() or shown.items() <= new.items()
        assert set(old.values()) <= set(contents(remains).values())
        assert contents(popxl.export_poplar(program(2), remains)) == new


def test_links_and_permissions_are_kept(tmp_path):
    file, link = tmp_path / "elsewhere/file", tmp_path / "link"
    link.symlink_to(file)
    durable.replace_file(link, "old")
    (tmp_path / "usual").touch()
    assert file.stat().st_mode == (tmp_path / "usual").stat().st_mode
    file.chmod(0o640)
    durable.replace_file(link, "né")
    assert (link.is_symlink(), file.read_bytes(), stat.S_IMODE(file.stat().st_mode)) == (
        True,
        b"n\xc3\xa9",
        0o640,
    )
    with pytest.raises(IsADirectoryError):
        durable.replace_file(file.parent, "")


def test_a_pipe_stays_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        durable.replace_file(tmp_path / "pipe", "through")
        assert reader.read() == b"through"


def test_standard_output_may_lead_to_a_file(tmp_path):
    code = "from popxl._base import durable; durable.replace_file('/dev/stdout', 'report '); print('end')"
    (tmp_path / "log").write_text("start ")
    with (tmp_path / "log").open("a") as log:
        subprocess.run([sys.executable, "-c", code], stdout=log, check=True)
    assert (tmp_path / "log").read_text() == "start report end\n"


@pytest.mark.parametrize("obstacle", ["closed folder", "mounted file"])
def test_a_file_that_cannot_be_renamed_over_is_overwritten(obstacle, tmp_path, monkeypatch):
    def busy(*paths):
        raise OSError(errno.EBUSY, "busy")

    file = tmp_path / "file"
    file.write_text("old text")
    inode = file.stat().st_ino
    if obstacle == "mounted file":
        monkeypatch.setattr(os, "replace", busy)
    else:
        monkeypatch.setattr(os, "access", lambda path, mode: path != tmp_path)  # root may write anywhere
    with pytest.raises(OSError, match="too large"), contextlib.ExitStack() as later:  # noqa: SIM117
        with durable.replacing_file(file) as draft:
            draft.write_text("much longer than the old text")
            later.enter_context(room_for(12))
    assert file.read_text() == "old text"
    for text in ("much longer than the old text", "short"):
        durable.replace_file(file, text)
        assert (file.read_text(), file.stat().st_ino) == (text, inode)


def test_a_read_only_file_is_not_replaced(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("old")
    monkeypatch.setattr(os, "access", lambda path, mode: path != tmp_path / "file")  # root may write anywhere
    with pytest.raises(PermissionError):
        durable.replace_file(tmp_path / "file", "new")
    assert (tmp_path / "file").read_text() == "old"


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_draft_in_progress_survives_another_save(has_locks, tmp_path, monkeypatch):
    if not has_locks:
        monkeypatch.setitem(sys.modules, "fcntl", None)
    with durable.replacing_file(tmp_path / "slow") as draft:
        draft.write_text("slow")
        durable.replace_file(tmp_path / "quick", "quick")
    assert sorted(os.listdir(tmp_path)) == ["quick", "slow"]
