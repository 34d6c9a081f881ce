"""What hardware there seems to be, and the device that a model gets."""

from __future__ import annotations

import os

from poptorch._logging import logger
from poptorch.enums import ConnectionType
from poptorch.errors import Error, as_poptorch_errors, require
from poptorch.options import Options
from popxl.extending import DeviceInfo, DeviceType, chip_of_system, hardware_device

__all__ = ["ipuHardwareIsAvailable", "ipuHardwareVersion"]

_MAX_IPUS = 64  # in one process
_SYSTEMS = ("ipu1", "ipu2", "ipu21")


def _environment_wants_model() -> bool:
    return "1" in (os.environ.get("POPTORCH_IPU_MODEL"), os.environ.get("POPTORCH_SMALL_IPU_MODEL"))


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    """Whether a program may ask for hardware. Without a Poplar SDK it then runs on the IPU model, with a warning.

    False if the environment asks for the simulator, or if `POPXL_REQUIRE_HW=1` and there is no SDK.
    """
    if _environment_wants_model():
        return False
    if os.environ.get("POPXL_REQUIRE_HW") == "1":
        try:
            hardware_device(num_ipus)
        except RuntimeError:
            return False
    return True


def ipuHardwareVersion() -> int:
    """2, if `ipuHardwareIsAvailable()`."""
    require(ipuHardwareIsAvailable(), "no IPU hardware is available, so it has no version")
    return 2


def _system(name: str, what: str) -> str:
    if name not in _SYSTEMS:
        raise Error(f"{what} must be one of {', '.join(_SYSTEMS)}, not {name!r}")
    if name == "ipu1":
        logger.warning("the IPU model has no first-generation chip, so its estimates are for ipu2")
        return "ipu2"
    return name


def _check_count(options: Options, ipus_per_replica: int) -> int:
    count: int = ipus_per_replica * options.replication_factor
    needs = (
        f"the model needs {count} IPUs, {ipus_per_replica} for each of {options.replication_factor} replicas"
    )
    if count > _MAX_IPUS:
        raise Error(f"{needs}, but one process can have at most {_MAX_IPUS}")
    if count & (count - 1) and not options.auto_round_num_ipus:
        logger.warning("%s. Hardware needs a power of two, or Options.autoRoundNumIPUs(True)", needs)
    return 1 << (count - 1).bit_length()


def device_for(options: Options, ipus_per_replica: int) -> str | DeviceInfo:
    """What to give a Session as its device, after checking the number of IPUs."""
    count = _check_count(options, ipus_per_replica)
    if options.connection_type is ConnectionType.Never:
        system = _system(f"ipu{getattr(options, 'ipu_version', 2)}", "an offline target")
        return DeviceInfo(DeviceType.OfflineIpu, count, chip=chip_of_system(system))
    if getattr(options, "use_model", _environment_wants_model()):
        version = os.environ.get("POPTORCH_IPU_MODEL_VERSION")
        return _system(version, "POPTORCH_IPU_MODEL_VERSION") if version else "ipu_model"
    if os.environ.get("POPXL_REQUIRE_HW") == "1":
        with as_poptorch_errors(RuntimeError):
            hardware_device(count)
    return "ipu_hw"
