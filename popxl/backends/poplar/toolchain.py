"""Builds a project against the SDK."""

from __future__ import annotations

import ctypes
import hashlib
import json
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from popxl.backends.poplar.cache import Cache
from popxl.backends.poplar.project import LIBRARIES, runtime_sources
from popxl.backends.poplar.sdk import Sdk
from popxl.errors import DeviceError

# The code only describes a graph and copies blocks of memory, so optimising it would gain nothing.
_FLAGS = ("-std=c++17", "-O0", "-fPIC", "-fvisibility=hidden", "-pthread")
_LONGEST_OUTPUT = 8000


def _stamp(path: Path) -> tuple[str, int, int]:
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns


def _digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


class Toolchain:
    """The compiler that CXX names, with CXXFLAGS and LDFLAGS, and the SDK."""

    def __init__(self, sdk: Sdk, libraries: Sequence[str] = LIBRARIES) -> None:
        if not sdk.is_present:
            raise DeviceError(
                f"POPLAR_SDK_ENABLED is {sdk.root}, which has no include/poplar/Graph.hpp. "
                "Source the SDK's `enable` script again, or unset the variable to use the IPU model"
            )
        command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
        compiler = shutil.which(command[0])
        if compiler is None:
            raise DeviceError(
                f"building for IPUs needs a C++ compiler, but {command[0]} was not found. Set CXX"
            )
        lib, flags = sdk.root / "lib", shlex.split(os.environ.get("CXXFLAGS", ""))
        include = f"-I{sdk.root / 'include'}"
        self._compile = [os.path.abspath(compiler), *command[1:], *_FLAGS, include, *flags]
        self._link = [
            *("-shared", "-Wl,--no-undefined", f"-L{lib}", "-Xlinker", "-rpath", "-Xlinker", str(lib)),
            *shlex.split(os.environ.get("LDFLAGS", "")),
            *(f"-l{name}" for name in libraries),
        ]
        files = [Path(compiler), *filter(Path.exists, (lib / f"lib{name}.so" for name in libraries))]
        stamps = [_stamp(file) for file in files]
        self._key = _digest(self._compile, self._link, stamps, platform.machine(), runtime_sources())

    def key_of(self, sources: Mapping[str, str], *facts: object) -> str:
        """The name in a cache of what is made from a project's sources."""
        return _digest(self._key, dict(sources), *facts)

    def load(self, sources: Mapping[str, str], cache: Cache) -> ctypes.CDLL:
        """The library of a project's sources."""
        library = cache.fetch(self.key_of(sources), lambda: self._build(sources, cache))
        # A private copy, since damage to a file that is mapped would crash the process.
        with tempfile.NamedTemporaryFile(prefix="popxl-", suffix=".so") as private:
            private.write(library)
            private.flush()
            return ctypes.CDLL(private.name)

    def _build(self, sources: Mapping[str, str], cache: Cache) -> bytes:
        runtime = runtime_sources()
        with tempfile.TemporaryDirectory(prefix="popxl-") as name:
            folder = Path(name)
            for file, text in {**runtime, **sources}.items():
                (folder / file).write_text(text, encoding="utf-8")

            def object_of(file: str) -> str:
                def compiled() -> bytes:
                    return self._run(["-c", file], f"{file}.o", folder)

                code = cache.fetch(_digest(self._key, file), compiled) if file in runtime else compiled()
                (folder / f"{file}.o").write_bytes(code)
                return f"{file}.o"

            with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 8)) as pool:
                objects = list(pool.map(object_of, [f for f in (*sources, *runtime) if f.endswith(".cpp")]))
            return self._run([*objects, *self._link], "program.so", folder)

    def _run(self, arguments: Sequence[str], output: str, folder: Path) -> bytes:
        command = [*self._compile, *arguments, "-o", output]
        done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        if done.returncode:
            words = (done.stdout + done.stderr).decode(errors="replace")
            if len(words) > _LONGEST_OUTPUT:
                words = words[:_LONGEST_OUTPUT] + "\n..."
            raise DeviceError(
                f"the generated Poplar code did not build (exit status {done.returncode}). "
                f"popxl.export_poplar writes it out.\n$ {shlex.join(command)}\n{words}"
            )
        return (folder / output).read_bytes()
