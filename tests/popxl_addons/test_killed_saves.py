import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import popxl_addons as addons
from tests.popxl_addons.killed_saves import generation
from tests.popxl_addons.sessions import values_of

reader = functools.cache(generation)


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def remains(root, scenario):
    """What was left by a kill at each file operation, and then by a save that finished."""
    command = [sys.executable, "-m", "tests.popxl_addons.killed_saves", str(root), scenario]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    return sorted(root.iterdir(), key=lambda path: int(path.name))


def whole_generation(directory):
    """The number of the one save that every part of the checkpoint comes from."""
    probe = reader(0)
    probe.load_checkpoint(directory, "none")
    number = probe.session_state["steps"]
    assert (probe.dataloader.position, values_of(probe)["shared"]) == (number, number)
    reader(number).load_checkpoint(directory, "error")
    return number


def test_a_killed_save_leaves_the_old_checkpoint_or_the_new(tmp_path):
    directories = remains(tmp_path, "overwriting")
    numbers = [whole_generation(directory) for directory in directories]
    assert numbers == sorted(numbers) and min(numbers.count(1), numbers.count(2)) > 5

    third = generation(3)
    for directory in directories:
        third.save_checkpoint(directory)
        assert sorted(os.listdir(directory / "model")) == ["only3.npz", "shared.npz"]
        assert not list(directory.glob(".*"))


def test_an_old_checkpoint_goes_only_once_the_new_one_is_whole(tmp_path):
    histories = []
    for directory in remains(tmp_path, "rotating"):
        present = [name for name in ("old", "new") if addons.has_checkpoint(directory / name)]
        assert {whole_generation(directory / name) for name in present} == {1}
        histories.append(" ".join(present))
    assert list(dict.fromkeys(histories)) == ["old", "old new", "new"]


def test_saves_and_loads_may_share_a_directory(tmp_path):
    def save_and_load(number):
        session, probe = generation(number), generation(0)
        for _ in range(5):
            session.save_checkpoint(tmp_path)
            probe.load_checkpoint(tmp_path, "none")
            assert probe.session_state["steps"] == probe.dataloader.position == values_of(probe)["shared"] > 0

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(save_and_load, [1, 2, 3]))
    assert len(os.listdir(tmp_path / "model")) == 2


def test_saving_needs_no_hard_links(tmp_path, monkeypatch):
    def refuse(*paths):
        raise PermissionError("this file system has no hard links")

    monkeypatch.setattr(os, "link", refuse)
    for number in (1, 2):
        generation(number).save_checkpoint(tmp_path)
    assert whole_generation(tmp_path) == 2
