"""Drives a built project through the C interface of `runtime/popxl_program.h`."""

from __future__ import annotations

import ctypes
import os
import re
import threading
import weakref
from collections.abc import Mapping, Sequence
from ctypes import c_char_p, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from popxl._base.interrupts import interrupts_held, is_interrupted
from popxl._ir import Buffer
from popxl.backends.host_calls import serve_host_call
from popxl.backends.poplar.cache import Cache
from popxl.backends.poplar.project import ALL_REPLICAS, Project
from popxl.backends.poplar.sdk import Sdk
from popxl.backends.poplar.toolchain import Toolchain
from popxl.compiler import Program
from popxl.compiler.target import Executable
from popxl.compiler.transfer_counts import check_transfers
from popxl.dtype_sets import numeric_dtype
from popxl.errors import DeviceError, DeviceRuntimeError
from popxl.utils import Array

_HostCall = ctypes.CFUNCTYPE(None, c_void_p, c_uint, c_uint, c_void_p)
_Sink = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_size_t)

# The variables that Poplar, PopLibs and GCL take options from, and those that choose a partition of a pod.
_ENVIRONMENT = re.compile(r"(POPLAR|POPLIBS|GCL|IPUOF)_(?!LOG_)")

_SIGNATURES: dict[str, list[Any]] = {
    "build": [c_void_p, c_char_p, c_size_t, c_void_p],
    "target": [c_void_p],
    "compile": [c_void_p, c_void_p, c_void_p],
    "restore": [c_void_p, c_char_p, c_size_t],
    "reply": [c_void_p, c_uint, c_char_p, c_size_t],
    "destroy": [c_void_p],
    "attach": [c_void_p],
    "detach": [c_void_p],
    "write": [c_void_p, c_uint, c_uint, c_size_t, c_void_p, c_size_t],
    "read": [c_void_p, c_uint, c_uint, c_size_t, c_void_p, c_size_t],
    "run": [c_void_p, c_void_p, c_void_p, c_size_t, c_void_p, _HostCall, c_void_p],
}


def _addresses(arrays: Sequence[Array]) -> ctypes.Array[c_void_p]:
    return (c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))


def _wants_reports(options: Mapping[str, str]) -> bool:
    """PopVision's report on the graph is written as it is compiled."""
    return any("autoReport" in text for text in (*options, os.environ.get("POPLAR_ENGINE_OPTIONS", "")))


class PoplarExecutable(Executable):
    """A Poplar engine. It holds IPUs only between `attach` and `detach`."""

    def __init__(self, project: Project, program: Program, sdk: Sdk) -> None:
        options = program.options
        folder = Path(options.cachePath).expanduser() / "poplar" if options.enableEngineCaching else None
        toolchain, cache = Toolchain(sdk, project.libraries), Cache(folder)
        self._library = toolchain.load(project.sources, cache)
        for name, parameters in _SIGNATURES.items():
            getattr(self._library, f"popxl_{name}").argtypes = parameters
        self._library.popxl_last_error.restype = self._library.popxl_target.restype = c_char_p
        self._storage, self._host_calls = project.storage, project.host_calls
        self._streams, self._replicas = (*program.inputs, *program.outputs), program.replicas
        self._finished_runs, self._has_failed = 0, False
        self._lock = threading.Lock()
        self._handle = c_void_p()
        given = {key: str(value) for key, value in options.engineOptions.items()}
        words = [word.encode() for pair in given.items() for word in pair]
        engine_options = (c_char_p * (len(words) + 1))(*words)
        constants = project.constants
        if self._library.popxl_build(ctypes.byref(self._handle), constants, len(constants), engine_options):
            raise DeviceError(f"Poplar could not compile the program: {self._last_error()}")
        self._destroy = weakref.finalize(self, self._library.popxl_destroy, self._handle)
        target = self._library.popxl_target(self._handle).decode()
        if folder is None or not target or _wants_reports(given):
            self._compile(None)
        else:
            environment = sorted(pair for pair in os.environ.items() if _ENVIRONMENT.match(pair[0]))
            key = toolchain.key_of(project.sources, target, sorted(given.items()), environment)
            cache.restore_executable(key, self._restore, self._compiled_bytes)

    def _compile(self, sink: object) -> None:
        if self._library.popxl_compile(self._handle, sink, None):
            raise DeviceError(f"Poplar could not compile the program: {self._last_error()}")

    def _compiled_bytes(self) -> bytes:
        kept: list[bytes] = []
        with interrupts_held():  # ctypes would swallow one that came in the callback
            self._compile(
                _Sink(lambda _, at, size: kept.append(bytes((ctypes.c_char * size).from_address(at))))
            )
        return b"".join(kept)

    def _restore(self, executable: bytes) -> bool:
        return not self._library.popxl_restore(self._handle, executable, len(executable))

    def attach(self) -> None:
        """Take free IPUs, and load the program on them."""
        self._call("attach", error=DeviceError)

    def detach(self) -> None:
        """Free the IPUs. What they held is lost."""
        if self._destroy.alive:
            self._call("detach", error=DeviceError)

    def unload(self) -> None:
        """Free the engine."""
        with self._lock:
            self._destroy()

    def write(self, buffer: Buffer, replica: int, start: int, data: Array) -> None:
        """Overwrite part of a variable or a remote buffer."""
        self._access("write", buffer, replica, start, np.ascontiguousarray(data))

    def write_shared(self, buffer: Buffer, replicas: Sequence[int], start: int, data: Array) -> None:
        """What all replicas share is held once on the host, and broadcast."""
        for replica in [ALL_REPLICAS] if len(replicas) == self._replicas else replicas:
            self.write(buffer, replica, start, data)

    def read(self, buffer: Buffer, replica: int, start: int, out: Array) -> None:
        """Copy out part of a variable or a remote buffer."""
        dense = out if out.flags.c_contiguous else np.empty_like(out, order="C")
        self._access("read", buffer, replica, start, dense)
        if dense is not out:
            out[...] = dense

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], transfers: int) -> Sequence[int]:
        """Run once. The device cannot be stopped, so Ctrl-C and what a host call raises come at the end.

        They do end the while loops that poll the host.
        """
        failures: list[BaseException] = []

        def serve(context: int, number: int, replica: int, address: int) -> None:
            try:
                if not failures:
                    self._serve(number, replica, address or 0)
            except BaseException as error:
                failures.append(error)

        counts = (c_size_t * (len(inputs) + len(outputs)))()
        with interrupts_held():
            self._has_failed = True
            try:
                self._call(
                    "run", _addresses(inputs), _addresses(outputs), transfers, counts, _HostCall(serve), None
                )
            finally:
                if failures:
                    raise failures[0]
                check_transfers(self._streams, counts, transfers)
            self._finished_runs, self._has_failed = self._finished_runs + 1, False
        return list(counts)

    def recover(self) -> int | None:
        """A run that failed has gone on to its end with bad values, and nothing can undo it."""
        return None if self._has_failed else self._finished_runs

    def _serve(self, number: int, replica: int, address: int) -> None:
        call, arrays = self._host_calls[number], []
        if (
            "handler" not in call.instruction.attributes
        ):  # a loop polls. With no reply it ends, and the run fails
            if not is_interrupted():
                self._library.popxl_reply(self._handle, replica, b"\x01", 1)
            return
        for view in call.views:
            data = ctypes.string_at(address, view.nbytes) if view.nbytes else b""
            arrays.append(np.frombuffer(data, numeric_dtype(view.dtype)).reshape(view.shape))
            address += view.nbytes
        if (reply := serve_host_call(call.instruction, replica, arrays)) is not None:
            self._library.popxl_reply(self._handle, replica, reply, len(reply))

    def _access(self, name: str, buffer: Buffer, replica: int, start: int, data: Array) -> None:
        self._call(name, self._storage[buffer], replica, start * data.itemsize, data.ctypes.data, data.nbytes)

    def _call(self, name: str, *arguments: object, error: type[DeviceError] = DeviceRuntimeError) -> None:
        with self._lock:
            if not self._destroy.alive:
                raise DeviceError("the program was unloaded")
            if getattr(self._library, f"popxl_{name}")(self._handle, *arguments):
                raise error(f"Poplar could not {name}: {self._last_error()}")

    def _last_error(self) -> str:
        return str(self._library.popxl_last_error().decode(errors="replace"))
