"""Makes devices for Sessions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from popart.enums import DeviceConnectionType, DeviceSelectionCriterion, SyncPattern
from popxl.errors import CoreError
from popxl.extending import DeviceInfo, DeviceType, chip_of_system, hardware_device

_MODEL_KEYS = ("numIPUs", "tilesPerIPU", "compileIPUCode", "ipuVersion")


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
    return DeviceInfo(device_type, ipus, tiles, chip)


class DeviceManager:
    """Makes devices. Without a Poplar SDK the IPU model stands in for hardware, with a warning."""

    def createCpuDevice(self) -> DeviceInfo:
        """A device that runs any program, and models nothing."""
        return DeviceInfo(DeviceType.Cpu, tiles_per_ipu=1)

    def createIpuModelDevice(self, options: Mapping[str, Any] | None = None) -> DeviceInfo:
        """The IPU model. The keys are `numIPUs`, `tilesPerIPU`, `compileIPUCode` and `ipuVersion`."""
        if unknown := [key for key in options or {} if key not in _MODEL_KEYS]:
            raise CoreError(
                f"the IPU model has no option {unknown[0]!r}; its options are {', '.join(_MODEL_KEYS)}"
            )
        return _simulated(DeviceType.IpuModel, options or {}, default_tiles=4)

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
        device = hardware_device(_count("numIpus", numIpus))
        if connectionType is DeviceConnectionType.Always:
            device.attach()
        return device

    tryAcquireAvailableDevice = acquireAvailableDevice

    def acquireDeviceById(
        self,
        id: int,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
    ) -> DeviceInfo:
        """Any single IPU, or what stands in for it, whatever the id."""
        return self.acquireAvailableDevice(1, pattern=pattern, connectionType=connectionType)

    def enumerateDevices(self, *filters: Any, **named_filters: Any) -> list[DeviceInfo]:
        """Nothing: popxl looks for IPUs only when a Session needs them."""
        return []

    def setOnDemandAttachTimeout(self, attachTimeout: int) -> None:
        """Attaching never waits, so the timeout has no effect."""
