"""Devices, their options, and host data."""

from popxl._base.enums import PascalCaseEnum
from popxl._base.host_data import cast_array, plain_array
from popxl._base.interrupts import interrupts_held
from popxl._ir.session_options import LEAST_IO_TILES, SessionOptions, VirtualGraphMode
from popxl._ir.tensor.skipped_values import skips_values
from popxl._ir.tensor.variable_checks import without_values
from popxl.backends.cpu.addresses import sparse_zeros
from popxl.compiler.numerics import WIDENED_TAG
from popxl.session.devices import DeviceInfo, DeviceType, chip_of_system, hardware_device, resolve_device
from popxl.session.session import progress_of, run_in_order

__all__ = [
    "LEAST_IO_TILES",
    "WIDENED_TAG",
    "DeviceInfo",
    "DeviceType",
    "PascalCaseEnum",
    "SessionOptions",
    "VirtualGraphMode",
    "cast_array",
    "chip_of_system",
    "hardware_device",
    "interrupts_held",
    "plain_array",
    "progress_of",
    "resolve_device",
    "run_in_order",
    "skips_values",
    "sparse_zeros",
    "without_values",
]
