"""Measures this process's memory."""

from __future__ import annotations

import resource
import sys


def peak_resident_bytes() -> int:
    """The most that has been resident at once."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with open("/proc/self/status") as status:  # unlike ru_maxrss, this does not inherit the parent's peak
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
