"""Checks the data that a user writes to variables, and puts it in their host copies."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from popxl import dtypes
from popxl._base.host_data import as_array
from popxl._base.pages import byte_range
from popxl._ir import Variable
from popxl._ir.tensor.stored_data import HandedOver
from popxl.dtype_sets import FLOAT8
from popxl.session.host_io import accepts
from popxl.utils import Array, to_numpy


def check_writable(variable: Variable, by_replica: bool = False) -> None:
    """Refuse a variable that a Session cannot write."""
    is_per_replica = variable.retrieval_mode == "all_replicas" and variable.replica_grouping.group_size > 1
    if is_per_replica and not by_replica:
        raise NotImplementedError(
            f'{variable.name} cannot be written, because it has retrieval_mode="all_replicas" '
            "and groups of several replicas. Use write_variables_data with by_replica=True"
        )
    if variable.host_copy.is_read_only:
        raise ValueError(f"{variable.name} cannot be written, because it is a read-only np.memmap")


def checked_data(variable: Variable, data: Any, by_replica: bool = False) -> Array | HandedOver:
    """New data for a variable, not copied. A number is cast, and an array must match exactly."""
    if isinstance(data, HandedOver):
        checked_data(variable, data.array, by_replica)
        return data
    check_writable(variable, by_replica)
    is_number = isinstance(data, int | float | complex | np.generic) and not isinstance(data, np.void)
    if is_number and variable.dtype in FLOAT8:
        raise TypeError(f"{variable.name} is {variable.dtype.name}: convert the number with popxl.fp8_utils")
    try:
        array = (
            to_numpy(data, variable.dtype) if is_number or isinstance(data, list | tuple) else as_array(data)
        )
    except ValueError as error:
        raise ValueError(f"the data for {variable.name} is refused: {error}") from None
    if not accepts(variable.dtype, given := dtypes.dtype.as_dtype(array)):
        raise TypeError(f"{variable.name} is {variable.dtype.name}, but its data is {given.name}")
    if array.shape != variable.shape_on_host and not (by_replica and array.shape == variable.shape_retrieved):
        raise ValueError(
            f"{variable.name} has the shape {variable.shape_on_host} on the host, not {array.shape}"
        )
    return array


def overwrite_host_copies(
    data: Mapping[Variable, Array | HandedOver], by_replica: bool = False, borrower: object = None
) -> Iterator[Variable]:
    """Set several host copies, and yield each in turn. Data may be a view of one of them, as when two are swapped."""
    copies = [byte_range(array) for variable in data for array in variable.host_copy.allocated]
    starts, ends = np.array(copies, np.uint64).reshape(-1, 2).T

    def safe(variable: Variable, array: Array | HandedOver) -> Array | HandedOver:
        if len(data) == 1 or isinstance(array, HandedOver):
            return array
        start, end = byte_range(array)
        is_own = (start, end) in map(byte_range, variable.host_copy.allocated)  # which only it overwrites
        return array.copy() if ((starts < end) & (start < ends)).sum() > is_own else array

    for variable, array in [(variable, safe(variable, array)) for variable, array in data.items()]:
        variable.host_copy.write(array, by_replica, borrower)
        yield variable
