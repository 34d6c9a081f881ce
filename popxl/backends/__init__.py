"""The back ends, and all that is needed to write another. `docs/back-ends.md` explains how."""

from popxl.backends.cpu import CpuBackend
from popxl.backends.llvm import LlvmBackend
from popxl.backends.manager import DeviceManager
from popxl.backends.poplar import PoplarBackend
from popxl.backends.reference import ReferenceBackend
from popxl.compiler.target import Backend, Executable, OpQuery, Unsupported

__all__ = [
    "Backend",
    "CpuBackend",
    "DeviceManager",
    "Executable",
    "LlvmBackend",
    "OpQuery",
    "PoplarBackend",
    "ReferenceBackend",
    "Unsupported",
]
