"""Buffers in the memory beside the chip."""

from popxl._ir.remote_buffer import RemoteBuffer, remote_buffer

__all__ = ["RemoteBuffer", "remote_buffer"]
