"""The tests here drive the real "ipu_hw" path against the double, or with POPXL_TEST_IPUS=1 against the SDK."""

import fcntl
import os
import re
import shlex
import shutil
import sys

import pytest

from tests.backends.poplar.sdk import install_double

ON_IPUS = os.environ.get("POPXL_TEST_IPUS") == "1"
ONLY_COMPILES = os.environ.get("POPXL_POPLAR_TARGET", "").startswith("compile_only")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """With an SDK, what the chosen target cannot run is skipped."""
    try:
        return (yield)
    except Exception as error:  # PopTorch raises its own class
        if ON_IPUS and re.search("compile_only has no device|CPU device is one IPU", str(error)):
            pytest.skip(str(error))
        raise


@pytest.fixture
def traffic(tmp_path, monkeypatch):
    """A function that gives the words of each line that the double has logged since it was last called."""
    monkeypatch.setenv("POPLAR_DOUBLE_TRAFFIC", str(path := tmp_path / "traffic"))
    path.touch()
    with path.open() as log:
        yield lambda: [line.split() for line in log.readlines()]


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory):
    """A folder that all workers of a run share."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session")
def double(run_folder):
    if sys.platform != "linux":
        pytest.skip("the Poplar SDK is only for Linux")
    root = run_folder / "poplar-double"
    with (run_folder / "poplar-double.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / "lib" / "libgcl.so").exists():
            shutil.rmtree(root, ignore_errors=True)
            install_double(root)
    return root


@pytest.fixture(scope="module")
def sdk(request, run_folder):
    """Enables an SDK, with one cache for the run so that the fixed part of a project is compiled once."""
    with pytest.MonkeyPatch.context() as patch:
        if not ON_IPUS:
            root = request.getfixturevalue("double")
            patch.setenv("POPLAR_SDK_ENABLED", str(root))
            patch.setenv("CXXFLAGS", shlex.join(["-include", str(root / "precompiled.h")]))
        patch.setenv("POPXL_CACHE_DIR", str(run_folder / "poplar-cache"))
        patch.setenv("POPXL_REQUIRE_HW", "1")
        patch.delenv("POPXL_OFFLINE_DEVICE", raising=False)
        yield
