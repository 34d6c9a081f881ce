"""Keeps a module's parameters and buffers in step with the copies that its executors have on their devices."""

from poptorch.weights.device_copy import DeviceCopy, bring_back, direct_access, suspend
from poptorch.weights.grouping import Groupings
from poptorch.weights.stale import notice_use
from poptorch.weights.wrapping import shallow_copy, trainer_of, unwrap, wrap

__all__ = [
    "DeviceCopy",
    "Groupings",
    "bring_back",
    "direct_access",
    "notice_use",
    "shallow_copy",
    "suspend",
    "trainer_of",
    "unwrap",
    "wrap",
]
