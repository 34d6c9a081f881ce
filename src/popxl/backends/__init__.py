"""The back ends: what turns a Program into something that runs."""

from popxl.backends.cpu import CpuBackend
from popxl.backends.reference import ReferenceBackend

__all__ = ["CpuBackend", "ReferenceBackend"]
