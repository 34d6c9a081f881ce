"""The devices that a Session attaches to."""

from __future__ import annotations

import os
import warnings
from typing import Any

_KINDS = ("cpu", "ipu_model", "ipu_hw")


class DeviceInfo:
    """A set of simulated IPUs. `kind` is `"cpu"` or `"ipu_model"`."""

    def __init__(self, kind: str, num_ipus: int) -> None:
        self.kind = kind
        self._num_ipus = num_ipus
        self._attached = False

    @property
    def numIpus(self) -> int:
        """The number of IPUs."""
        return self._num_ipus

    @property
    def isAttached(self) -> bool:
        """Whether the device is in use."""
        return self._attached

    def attach(self) -> bool:
        """Take the device. A simulated one is always free, so this returns True."""
        self._attached = True
        return True

    def detach(self) -> None:
        """Give the device up."""
        self._attached = False


def resolve_device(description: Any, num_ipus: int) -> DeviceInfo:
    """The device that a Session's `device_desc` stands for."""
    if isinstance(description, DeviceInfo):
        return description
    if description not in _KINDS:
        raise ValueError(f"the device must be one of {', '.join(map(repr, _KINDS))}, not {description!r}")
    if description != "ipu_hw":
        return DeviceInfo(description, num_ipus)
    if os.environ.get("POPXL_REQUIRE_HW") == "1":
        raise RuntimeError(
            '"ipu_hw" needs IPU hardware, which popxl cannot drive, and POPXL_REQUIRE_HW=1 is set'
        )
    warnings.warn(
        'popxl cannot drive IPU hardware, so "ipu_hw" runs on the IPU model', RuntimeWarning, stacklevel=1
    )
    return DeviceInfo("ipu_model", num_ipus)
