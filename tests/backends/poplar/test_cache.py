"""The cache of built code."""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import popxl
from popxl.backends.poplar.cache import Cache
from popxl.backends.poplar.sdk import Sdk
from popxl.backends.poplar.toolchain import Toolchain
from tests.backends.poplar.programs import accumulator

CONTENT = b"machine code" * 100

DAMAGE = {
    "empty": lambda data: b"",
    "half written": lambda data: data[: len(data) // 2],
    "one bit": lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    "longer": lambda data: data + b"\0",
    "another format": lambda data: data.replace(b"cache 1", b"cache 2", 1),
}


def never():
    pytest.fail("it was built again")


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_built_again_and_then_kept(tmp_path, damage):
    cache = Cache(tmp_path)
    cache.fetch("key", lambda: CONTENT)
    (tmp_path / "key").write_bytes(damage((tmp_path / "key").read_bytes()))
    assert cache.fetch("key", lambda: b"new") == b"new"
    assert cache.fetch("key", never) == b"new"


def test_an_entry_under_another_name_is_not_trusted(tmp_path):
    Cache(tmp_path).fetch("key", lambda: CONTENT)
    (tmp_path / "key").rename(tmp_path / "other")
    assert Cache(tmp_path).fetch("other", lambda: b"new") == b"new"


def test_of_many_at_once_only_one_builds(tmp_path):
    builds, everyone = [], threading.Barrier(6)

    def build():
        builds.append(None)
        threading.Event().wait(0.1)  # so that the others arrive meanwhile
        return CONTENT

    def fetch(_):
        everyone.wait()
        return Cache(tmp_path / "new").fetch("key", build)

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(fetch, range(6))) == [CONTENT] * 6
    assert len(builds) == 1


def test_a_builder_that_dies_blocks_nobody(tmp_path):
    script = (
        "import os, pathlib, runpy, sys\n"
        "runpy.run_path(sys.argv[1])['Cache'](pathlib.Path(sys.argv[2])).fetch('key', lambda: os._exit(9))"
    )
    source = sys.modules[Cache.__module__].__file__
    assert subprocess.run([sys.executable, "-c", script, source, tmp_path], check=False).returncode == 9
    assert Cache(tmp_path).fetch("key", lambda: CONTENT) == CONTENT


def test_a_cache_that_cannot_be_written_only_warns(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(RuntimeWarning, match="cannot be cached"):
        assert Cache(tmp_path / "file" / "cache").fetch("key", lambda: CONTENT) == CONTENT


def test_with_no_folder_nothing_is_kept():
    assert [Cache(None).fetch("key", lambda n=n: n) for n in (b"1", b"2")] == [b"1", b"2"]


def result(**data):
    p = accumulator(**data)
    with popxl.Session(p.ir, "ipu_hw") as session:
        return session.run({p.source: [1, 1, 1]})[p.sink].tolist()


def test_sessions_share_a_build_whatever_their_data_and_mend_a_damaged_one(sdk, tmp_path, monkeypatch):
    assert result() == [2, 4, 6]
    shared = Path(os.environ["POPXL_CACHE_DIR"])
    own = shutil.copytree(shared, tmp_path / "a cache", ignore=shutil.ignore_patterns("*.partial"))
    monkeypatch.setenv("POPXL_CACHE_DIR", str(own))
    builds, fetched = [], []
    build, fetch = Toolchain._build, Cache.fetch
    monkeypatch.setattr(Toolchain, "_build", lambda *arguments: builds.append(None) or build(*arguments))
    monkeypatch.setattr(
        Cache, "fetch", lambda cache, key, *how: fetched.append(key) or fetch(cache, key, *how)
    )
    assert (result(start=(0, 0, 0), factors=(5, 6, 7)), len(builds)) == ([5, 6, 7], 0)
    entry = own / "poplar" / fetched[0]
    entry.write_bytes(DAMAGE["half written"](entry.read_bytes()))
    assert (result(), result(), len(builds)) == ([2, 4, 6], [2, 4, 6], 1)


def test_another_sdk_or_other_flags_give_another_key(double, tmp_path, monkeypatch):
    sdk = Sdk(shutil.copytree(double, tmp_path / "sdk", True, shutil.ignore_patterns("*.gch", "*.o")))
    keys = [Toolchain(sdk)._key, Toolchain(sdk)._key]
    os.utime(sdk.root / "lib" / "libpoplar.so", (0, 0))
    keys.append(Toolchain(sdk)._key)
    monkeypatch.setenv("CXXFLAGS", "-g")
    keys.append(Toolchain(sdk)._key)
    assert keys[0] == keys[1]
    assert len(set(keys)) == 3
