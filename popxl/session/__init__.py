"""Compiling an Ir and running it."""

from popxl.session.session import Session, d2hStreamBufferMaps, h2dStreamBufferMaps

__all__ = ["Session", "d2hStreamBufferMaps", "h2dStreamBufferMaps"]
