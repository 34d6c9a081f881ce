"""The devices that a Session attaches to. Without a Poplar SDK, all of them compute on this machine."""

from __future__ import annotations

import itertools
import os
import re
import warnings
import weakref
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from popxl._base.enums import PascalCaseEnum
from popxl._base.interrupts import interrupts_held
from popxl.backends import Backend, CpuBackend, LlvmBackend, PoplarBackend
from popxl.backends.poplar.sdk import Sdk
from popxl.compiler import CompilationOptions, Program
from popxl.errors import RunError

if TYPE_CHECKING:
    from popxl.session.connection import Connection

# IPU system names, and the chip that each is modelled as.
_SYSTEMS = {
    r"ipu21|c600": "c600",
    r"bow([-_ ]?(2000|pod\d+(-da)?))?": "bow",
    r"ipu2|gc200|(ipu[-_ ]?)?(m2000|pod\d+(-da)?)": "gc200",
}

_ids = itertools.count()


class DeviceType(PascalCaseEnum):
    """What a device is. `Ipu` needs a Poplar SDK, and no device here has the type `Sim`."""

    IpuModel = 0
    Cpu = 1
    Ipu = 2
    OfflineIpu = 3
    Sim = 4


class DeviceInfo:
    """A set of IPUs, simulated unless its type is `Ipu`. It detaches at the end of a `with` block.

    Attributes:
        chip: The name of the chip that it models, if one was chosen.
        stands_in_for_hardware: It was asked for as hardware, so a program that does not fit only warns.
    """

    def __init__(
        self,
        device_type: DeviceType,
        num_ipus: int | None = None,
        tiles_per_ipu: int = 1472,
        chip: str | None = None,
        stands_in_for_hardware: bool = False,
    ) -> None:
        self.chip = chip
        self.stands_in_for_hardware = stands_in_for_hardware
        self._type, self._num_ipus, self._tiles_per_ipu = device_type, num_ipus, tiles_per_ipu
        self._id = next(_ids)
        self.attachment: object = None  # a new marker each time, since detaching wipes the device
        self.users = weakref.WeakKeyDictionary["Connection", None]()  # the attached sessions, in order

    @property
    def type(self) -> DeviceType:
        """What the device is."""
        return self._type

    @property
    def id(self) -> int:
        """Unique in the process."""
        return self._id

    @property
    def numIpus(self) -> int:
        """The number of IPUs."""
        return self._num_ipus or 1

    @property
    def tilesPerIpu(self) -> int:
        """The number of tiles that was asked for. The model always has a whole chip."""
        return self._tiles_per_ipu

    @property
    def isAttached(self) -> bool:
        """Whether the device is in use."""
        return self.attachment is not None

    def holds(self, num_ipus: int) -> bool:
        """Whether a program of so many IPUs can run. A device made with no count holds any."""
        return self._num_ipus is None or num_ipus <= self._num_ipus

    def attach(self) -> bool:
        """Take the device. It returns True: real IPUs are taken only when a Session sends its weights."""
        if self._type is DeviceType.OfflineIpu:
            raise RunError('an offline device only compiles. Use "ipu_model" to run')
        self.attachment = self.attachment or object()
        return True

    def tryAttachUntilTimeout(self) -> bool:
        """As `attach`."""
        return self.attach()

    def detach(self) -> None:
        """Give the device up. Its sessions keep their finished runs, and those used in a `with` block fetch them."""
        self.release(fetches=False)

    def release(self, fetches: bool) -> None:
        """As `detach`. With `fetches`, all its sessions fetch their runs."""
        with interrupts_held(), ExitStack() as steps:
            steps.callback(setattr, self, "attachment", None)
            steps.callback(self.users.clear)
            for user in self.users:
                steps.callback(user.on_detach, fetches)

    def __enter__(self) -> DeviceInfo:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()

    def __repr__(self) -> str:
        return f"DeviceInfo[{self._type.name}, {self.numIpus} IPUs]"


def ipu_count(program: Program) -> int:
    """The IPUs of all replicas, rounded up to a power of two."""
    return 1 << (program.ipus * program.replicas - 1).bit_length()


def chip_of_system(name: str) -> str | None:
    """The chip in an IPU system such as `"ipu2"` or `"Bow-POD16"`, or None if there is no such system."""
    return next(
        (chip for pattern, chip in _SYSTEMS.items() if re.fullmatch(pattern, name, re.IGNORECASE)), None
    )


def hardware_device(num_ipus: int) -> DeviceInfo:
    """IPUs if a Poplar SDK is enabled, and otherwise the IPU model."""
    if Sdk.enabled():
        return DeviceInfo(DeviceType.Ipu, num_ipus, stands_in_for_hardware=True)
    if os.environ.get("POPXL_REQUIRE_HW") == "1":
        raise RuntimeError("no Poplar SDK is enabled, and POPXL_REQUIRE_HW=1 forbids using the IPU model")
    if target := os.environ.get("POPXL_POPLAR_TARGET"):
        raise RuntimeError(f"no Poplar SDK is enabled, and POPXL_POPLAR_TARGET={target} needs one")
    # From this one line, so that Python shows it once.
    warnings.warn('no Poplar SDK is enabled, so "ipu_hw" runs on the IPU model', RuntimeWarning, stacklevel=1)
    return DeviceInfo(DeviceType.IpuModel, num_ipus, stands_in_for_hardware=True)


def _override(description: Any) -> str | None:
    """What the environment puts in place of a device that is given by name."""
    return os.environ.get("POPXL_OFFLINE_DEVICE") if isinstance(description, str) else None


def backend_for(description: Any, options: CompilationOptions) -> Backend:
    """What computes on the device that a Session's `device_desc` stands for."""
    if isinstance(description, DeviceInfo):
        is_hardware = description.type is DeviceType.Ipu
    else:
        is_hardware = (_override(description) or description) == "ipu_hw" and bool(Sdk.enabled())
    return PoplarBackend() if is_hardware else LlvmBackend() if options.enables("jit") else CpuBackend()


def resolve_device(description: Any, num_ipus: int) -> DeviceInfo:
    """The device that a Session's `device_desc` stands for."""
    if isinstance(description, DeviceInfo):
        return description
    override = _override(description)
    name = override or description
    if name == "cpu" or name == "ipu_model":
        return DeviceInfo(DeviceType.Cpu if name == "cpu" else DeviceType.IpuModel, num_ipus)
    if name == "ipu_hw":
        return hardware_device(num_ipus)
    chip = chip_of_system(name) if isinstance(name, str) else None
    if chip is None:
        raise ValueError(
            f'{"POPXL_OFFLINE_DEVICE" if override else "the device"} must be "cpu", "ipu_model", "ipu_hw", a '
            f'popart.DeviceInfo or an IPU system such as "ipu2", "Bow-POD16" or "C600", not {name!r}'
        )
    return DeviceInfo(DeviceType.IpuModel, num_ipus, chip=chip)
