"""Makes devices for Sessions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import popxl
from popart.enums import DeviceConnectionType, DeviceSelectionCriterion, SyncPattern
from popxl.errors import CoreError
from popxl.extending import DeviceInfo, DeviceType, chip_of_system, hardware_device

_MODEL_KEYS = ("numIPUs", "tilesPerIPU", "compileIPUCode", "ipuVersion")


# The number of IPUs of each device that `enumerateDevices` has listed, by id.
_listed: dict[int, int] = {}


class _Device(DeviceInfo):
    """A device with the further properties that PopART's have."""

    connectionType = DeviceConnectionType.Always
    tilesPerIPU = DeviceInfo.tilesPerIpu
    requested_id: int | None = None

    @property
    def id(self) -> int:
        """The id that the device was acquired by, or else one that is unique in the process."""
        return super().id if self.requested_id is None else self.requested_id

    @property
    def ipuVersion(self) -> str:
        """The architecture."""
        return "ipu21" if self.chip == chip_of_system("ipu21") else "ipu2"

    @property
    def version(self) -> str:
        """What drives the device."""
        return f"popxl {popxl.__version__}"


def _count(name: str, value: Any) -> int:
    """PopART takes numbers as strings too."""
    text = str(value)
    if not text.isdecimal() or not int(text):
        raise CoreError(f"{name} must be a positive integer, not {value!r}")
    return int(text)


def _simulated(device_type: DeviceType, options: Mapping[str, Any], default_tiles: int) -> DeviceInfo:
    version = options.get("ipuVersion")
    chip = None if version is None else chip_of_system(str(version))
    if version is not None and chip is None:
        raise CoreError(f'ipuVersion must be "ipu2" or "ipu21", not {version!r}')
    ipus = _count("numIPUs", options.get("numIPUs", 1))
    tiles = _count("tilesPerIPU", options.get("tilesPerIPU", default_tiles))
    device = _Device(device_type, ipus, tiles, chip)
    if device_type is DeviceType.OfflineIpu:
        device.connectionType = DeviceConnectionType.Never
    return device


def _hardware(ipus: int, tiles: int, connection: DeviceConnectionType) -> _Device:
    found = hardware_device(_count("numIpus", ipus))
    tiles = _count("tilesPerIpu", tiles or found.tilesPerIpu)
    device = _Device(found.type, found.numIpus, tiles, stands_in_for_hardware=True)
    device.connectionType = connection
    return device


def _acquired(device: _Device) -> DeviceInfo:
    if device.connectionType is DeviceConnectionType.Always:
        device.attach()
    return device


class DeviceManager:
    """Makes devices. Without a Poplar SDK the IPU model stands in for hardware, with a warning."""

    def createCpuDevice(self) -> DeviceInfo:
        """A device that runs any program, and models nothing."""
        return _Device(DeviceType.Cpu, tiles_per_ipu=1)

    def createIpuModelDevice(self, options: Mapping[str, Any] | None = None) -> DeviceInfo:
        """The IPU model. The keys are `numIPUs`, `tilesPerIPU`, `compileIPUCode` and `ipuVersion`."""
        if unknown := [key for key in options or {} if key not in _MODEL_KEYS]:
            raise CoreError(
                f"the IPU model has no option {unknown[0]!r}; its options are {', '.join(_MODEL_KEYS)}"
            )
        return _simulated(DeviceType.IpuModel, options or {}, default_tiles=4)

    createSimDevice = createIpuModelDevice

    def createOfflineIPUDevice(self, options: Mapping[str, Any] | None = None) -> DeviceInfo:
        """A device to compile for, which cannot run."""
        return _simulated(DeviceType.OfflineIpu, options or {}, default_tiles=1472)

    def acquireAvailableDevice(
        self,
        numIpus: int = 1,
        tilesPerIpu: int = 0,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        selectionCriterion: DeviceSelectionCriterion = DeviceSelectionCriterion.First,
    ) -> DeviceInfo:
        """So many IPUs, or what stands in for them. It is already attached if `connectionType` is `Always`."""
        return _acquired(_hardware(numIpus, tilesPerIpu, connectionType))

    tryAcquireAvailableDevice = acquireAvailableDevice

    def acquireDeviceById(
        self,
        id: int,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
    ) -> DeviceInfo:
        """The device that `enumerateDevices` listed with this id. Any other id gives one IPU, or its stand-in."""
        device = _hardware(_listed.get(id, 1), 0, connectionType)
        device.requested_id = id
        return _acquired(device)

    tryAcquireDeviceById = acquireDeviceById

    def enumerateDevices(
        self,
        pattern: SyncPattern = SyncPattern.Full,
        numIpus: int = 1,
        deviceType: DeviceType = DeviceType.Ipu,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        tilesPerIPU: int = 0,
    ) -> list[DeviceInfo]:
        """The one device that `acquireAvailableDevice` would give, not attached, if there is one of this type."""
        try:
            device = _hardware(numIpus, tilesPerIPU, connectionType)
        except RuntimeError:  # a stand-in is forbidden
            return []
        _listed[device.id] = device.numIpus
        return [device] if deviceType in (DeviceType.Ipu, device.type) else []

    def setOnDemandAttachTimeout(self, attachTimeout: int) -> None:
        """Attaching never waits, so the timeout has no effect."""
