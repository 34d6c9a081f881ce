"""Compiling an Ir and running it."""

from popxl.report.ranges import LineRange, Ranges
from popxl.session.session import Session, d2hStreamBufferMaps, h2dStreamBufferMaps
from popxl.session.watched import Execution, Watched

__all__ = [
    "Execution",
    "LineRange",
    "Ranges",
    "Session",
    "Watched",
    "d2hStreamBufferMaps",
    "h2dStreamBufferMaps",
]
