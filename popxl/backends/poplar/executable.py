"""Drives a built project through the C interface of `runtime/popxl_program.h`."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Sequence
from ctypes import c_char_p, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from popxl._base.interrupts import interrupts_held
from popxl._ir import Buffer
from popxl.backends.host_calls import serve_host_call
from popxl.backends.poplar.cache import Cache
from popxl.backends.poplar.project import Project
from popxl.backends.poplar.sdk import Sdk
from popxl.backends.poplar.toolchain import Toolchain
from popxl.compiler import Program
from popxl.compiler.target import Executable
from popxl.compiler.transfer_counts import check_transfers
from popxl.dtype_sets import numeric_dtype
from popxl.errors import DeviceError, DeviceRuntimeError
from popxl.utils import Array

_HostCall = ctypes.CFUNCTYPE(None, c_void_p, c_uint, c_uint, c_void_p)

_SIGNATURES: dict[str, list[Any]] = {
    "create": [c_void_p, c_char_p, c_size_t, c_void_p],
    "destroy": [c_void_p],
    "attach": [c_void_p],
    "detach": [c_void_p],
    "write": [c_void_p, c_uint, c_uint, c_size_t, c_void_p, c_size_t],
    "read": [c_void_p, c_uint, c_uint, c_size_t, c_void_p, c_size_t],
    "run": [c_void_p, c_void_p, c_void_p, c_size_t, c_void_p, _HostCall, c_void_p],
}


def _addresses(arrays: Sequence[Array]) -> ctypes.Array[c_void_p]:
    return (c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))


class PoplarExecutable(Executable):
    """A Poplar engine. It holds IPUs only between `attach` and `detach`."""

    def __init__(self, project: Project, program: Program, sdk: Sdk) -> None:
        options = program.options
        folder = Path(options.cachePath).expanduser() / "poplar" if options.enableEngineCaching else None
        self._library = Toolchain(sdk, project.libraries).load(project.sources, Cache(folder))
        for name, parameters in _SIGNATURES.items():
            getattr(self._library, f"popxl_{name}").argtypes = parameters
        self._library.popxl_last_error.restype = c_char_p
        self._storage, self._host_calls = project.storage, project.host_calls
        self._streams = (*program.inputs, *program.outputs)
        self._finished_runs, self._has_failed = 0, False
        self._lock = threading.Lock()
        self._handle = c_void_p()
        words = [str(word).encode() for pair in options.engineOptions.items() for word in pair]
        engine_options = (c_char_p * (len(words) + 1))(*words)
        constants = project.constants
        if self._library.popxl_create(ctypes.byref(self._handle), constants, len(constants), engine_options):
            raise DeviceError(f"Poplar could not compile the program: {self._last_error()}")
        self._destroy = weakref.finalize(self, self._library.popxl_destroy, self._handle)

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

    def read(self, buffer: Buffer, replica: int, start: int, out: Array) -> None:
        """Copy out part of a variable or a remote buffer."""
        dense = out if out.flags.c_contiguous else np.empty_like(out, order="C")
        self._access("read", buffer, replica, start, dense)
        if dense is not out:
            out[...] = dense

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], transfers: int) -> Sequence[int]:
        """Run once. The device cannot be stopped, so Ctrl-C and what a host call raises come at the end."""
        failures: list[BaseException] = []

        def serve(context: int, number: int, replica: int, address: int) -> None:
            try:
                if not failures:
                    self._serve(number, replica, address)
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
        for view in call.views:
            data = ctypes.string_at(address, view.nbytes)
            arrays.append(np.frombuffer(data, numeric_dtype(view.dtype)).reshape(view.shape))
            address += view.nbytes
        serve_host_call(call.instruction, replica, arrays)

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
