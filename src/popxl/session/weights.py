"""Moves variables between their host copies and a device."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from popxl import dtypes
from popxl.compiler import Program
from popxl.compiler.target import Executable
from popxl.dtype_sets import FLOAT8
from popxl.tensor import Variable
from popxl.utils import Array, to_numpy


class Weights:
    """The variables that one loaded Program keeps on its device. Unused ones have only their host copy."""

    def __init__(self, program: Program, executable: Executable) -> None:
        self._program, self._executable = program, executable

    def send(self, variables: Iterable[Variable] | None = None) -> None:
        """Overwrite device values with host copies: these, or all."""
        buffers = self._program.variables
        for variable in buffers if variables is None else filter(buffers.__contains__, variables):
            for replica in range(self._program.replicas):
                self._executable.write(buffers[variable], replica, 0, variable._host_copy().reshape(-1))

    def fetch(self) -> None:
        """Refresh every host copy."""
        for variable, buffer in self._program.variables.items():
            self._executable.read(buffer, 0, 0, variable._host_copy().reshape(-1))


def checked_data(variable: Variable, data: Any) -> Array:
    """New data for a variable. A number is cast, and an array must match exactly."""
    if isinstance(data, int | float | complex | np.number | np.bool_):
        if variable.dtype in FLOAT8:
            raise TypeError(
                f"{variable.name} is {variable.dtype.name}: convert the number with popxl.fp8_utils"
            )
        array = to_numpy(data, variable.dtype)
    elif isinstance(data, list | tuple):
        array = to_numpy(data, variable.dtype)
    else:
        array = to_numpy(
            np.asarray(data) if isinstance(data, np.memmap) else data, downcast=False, copy=False
        )
    if array.dtype != variable.dtype.as_numpy():
        raise TypeError(
            f"{variable.name} is {variable.dtype.name}, but its data is {dtypes.dtype.as_dtype(array).name}"
        )
    if array.shape != variable.shape_on_host:
        raise ValueError(
            f"{variable.name} has the shape {variable.shape_on_host} on the host, not {array.shape}"
        )
    return array
