"""Checks the arguments that every kind of variable shares."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, get_args

import numpy as np

from popxl import dtypes
from popxl._base.arguments import Shape
from popxl._base.source import user_line
from popxl._ir.context import get_current_graph, get_ir
from popxl._ir.replica_grouping import ReplicaGrouping
from popxl._ir.tensor.skipped_values import skips_values, watchers
from popxl._ir.tensor.spec import TensorSpec
from popxl._ir.tensor.stored_data import HandedOver, stored_copy, stored_dtype
from popxl._ir.tensor.variables import DeferredData, RetrievalMode, VariableArguments
from popxl.dtype_sets import FLOAT8
from popxl.errors import ShapeError
from popxl.utils import Array, to_numpy


def check_variable(
    data: Any,
    dtype: dtypes.DTypeLike | None,
    downcast: bool,
    grouping: ReplicaGrouping | None,
    retrieval_mode: RetrievalMode | None,
    log2_scale: int | None,
    nan_on_overflow: bool | None,
) -> VariableArguments:
    """Everything that a new variable needs. It adds nothing to the graph, so a refusal leaves no trace."""
    graph = get_current_graph()
    if graph is not graph.main_graph:
        raise ValueError(
            f"variables belong in the main graph, but the current graph is {graph.name}. "
            "Make the variable outside and pass it in as an argument"
        )
    if retrieval_mode not in (None, *get_args(RetrievalMode)):
        raise ValueError(f'retrieval_mode must be "one_per_group" or "all_replicas", not {retrieval_mode!r}')
    check_grouping(grouping)
    host: Array | HandedOver | Callable[[], Array | HandedOver]
    has_groups, scaling = grouping is not None and grouping.num_groups > 1, (log2_scale, nan_on_overflow)
    if isinstance(data, np.ndarray) and skips_values(data.nbytes):
        data = without_values(data, dtype, downcast)
    if isinstance(data, HandedOver):
        dtype, shape = stored_dtype(data.array, dtype, downcast, *scaling), data.array.shape
        shape_per_group(shape, grouping)
        fits = data.fits(dtype, has_groups)
        host = data if fits else functools.partial(stored_copy, data.array, dtype, True, *scaling)
    elif isinstance(data, DeferredData):
        dtype, shape = dtypes.dtype.as_dtype(data.dtype if dtype is None else dtype), data.shape
        host = _checked_initialiser(data, dtype, has_groups, *scaling)
    else:
        is_mapped = isinstance(data, np.memmap)
        host = (
            to_numpy(data, dtype, downcast, False, *scaling)
            if is_mapped
            else stored_copy(data, dtype, downcast, *scaling)
        )
        dtype, shape = dtypes.dtype.as_dtype(host), host.shape
    spec = TensorSpec(shape_per_group(shape, grouping), dtype)
    for watcher in watchers:
        watcher.count(graph.ir, math.prod(shape) * dtype.itemsize)
    return VariableArguments(host, spec, grouping, retrieval_mode or "one_per_group")


def without_values(data: Array, dtype: dtypes.DTypeLike | None = None, downcast: bool = True) -> DeferredData:
    """Zeros of the shape and dtype that a variable of this array would have. It reads no element, and keeps none."""
    found = dtypes.dtype.as_dtype(
        to_numpy(np.zeros(0, data.dtype), None, downcast) if dtype is None else dtype
    )
    return DeferredData(data.shape, found, functools.partial(np.zeros, data.shape, found.as_numpy()))


def check_grouping(grouping: Any) -> None:
    """Refuse anything but None or a grouping of the current Ir."""
    if grouping is None:
        return
    if not isinstance(grouping, ReplicaGrouping):
        raise TypeError(f"replica_grouping must come from ir.replica_grouping(), but is {grouping!r}")
    if grouping.ir is not get_ir():
        raise ValueError(f"{grouping} belongs to {grouping.ir}, not to {get_ir()}")


def shape_per_group(shape: Shape, grouping: ReplicaGrouping | None) -> Shape:
    """The shape of host data without its axis of groups, which it has only if there are several."""
    if grouping is None or grouping.num_groups == 1:
        return shape
    if shape[:1] != (grouping.num_groups,):
        raise ShapeError(
            f"with {grouping.num_groups} replica groups, the data's first axis must have that size, "
            f"but its shape is {shape}"
        )
    return shape[1:]


def _checked_initialiser(
    data: DeferredData,
    dtype: dtypes.dtype,
    has_groups: bool,
    log2_scale: int | None,
    nan_on_overflow: bool | None,
) -> Callable[[], Array | HandedOver]:
    source = user_line()
    sample = np.zeros(0, np.float32 if dtype in FLOAT8 else dtype.as_numpy())
    to_numpy(sample, dtype, True, True, log2_scale, nan_on_overflow)  # refuses bad options now

    def initialise() -> Array | HandedOver:
        made = data.initialiser()
        if isinstance(made, HandedOver):
            if made.array.shape == data.shape and made.fits(dtype, has_groups):
                return made
            made = made.array
        made = np.asarray(made) if isinstance(made, np.memmap) else made
        try:
            array = stored_copy(made, dtype, True, log2_scale, nan_on_overflow)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"the initialiser of the variable made at {source} gave bad data: {error}") from None
        if array.shape != data.shape:
            raise ValueError(
                f"the initialiser of the variable made at {source} gave the shape {array.shape}, not {data.shape}"
            )
        return array

    return initialise
