"""The functions that make tensors without an op."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from popxl import dtypes
from popxl._ir.context import get_current_graph
from popxl._ir.replica_grouping import ReplicaGrouping
from popxl._ir.tensor.base import Constant, Tensor
from popxl._ir.tensor.spec import TensorSpec
from popxl._ir.tensor.stored_data import HandedOver, stored_copy, stored_dtype
from popxl._ir.tensor.variable_checks import check_variable
from popxl._ir.tensor.variables import RetrievalMode, Variable
from popxl.dtype_sets import FLOAT8


def variable(
    data: Any,
    dtype: dtypes.DTypeLike | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: RetrievalMode | None = None,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    """A variable of the main graph. Each replica keeps its own value from run to run.

    Args:
        data: The first value, which is copied. An `np.memmap` is not: it becomes the variable's host copy.
            A `DeferredData` is made only when it is needed.
        dtype: The dtype to cast to, by default the data's.
        name: The variable's name.
        downcast: Whether 64-bit data becomes 32-bit when there is no `dtype`.
        replica_grouping: With several groups, the first axis of `data` holds a value for each.
        retrieval_mode: A Session reads back each group's lowest replica (`"one_per_group"`, the default), or
            `"all_replicas"`.
        log2_scale: For a float8 dtype, the power of two that scales the data before the cast.
        nan_on_overflow: For a float8 dtype, whether overflow gives NaN (the default) or the largest value.
    """
    args = check_variable(
        data, dtype, downcast, replica_grouping, retrieval_mode, log2_scale, nan_on_overflow
    )
    return Variable._from(args, name)


def constant(
    data: Any,
    dtype: dtypes.DTypeLike | None = None,
    name: str | None = None,
    downcast: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Constant:
    """A constant of the current graph, holding a copy of `data`. 64-bit data is narrowed if `downcast`."""
    options = dtype, downcast, log2_scale, nan_on_overflow
    if isinstance(data, HandedOver) and data.fits(stored_dtype(data.array, *options)):
        array = data.array.view()
    else:
        array = stored_copy(data.array if isinstance(data, HandedOver) else data, *options)
    if dtype is None and (found := dtypes.dtype.as_dtype(array)) in FLOAT8:
        raise TypeError(f"a float8 constant must be given its dtype: pass dtype=popxl.{found.name}")
    return Constant._holding(array, name)


def graph_input(
    shape: Iterable[int],
    dtype: dtypes.DTypeLike,
    name: str | None = None,
    by_ref: bool = False,
    meta_shape: Iterable[int] | None = None,
) -> Tensor:
    """Append an input to the current graph. With `by_ref`, writes to it reach the caller's tensor."""
    tensor = Tensor._declare(name, TensorSpec(shape, dtype, meta_shape))
    tensor.graph._inputs[tensor] = bool(by_ref)
    return tensor


def graph_output(t: Tensor) -> None:
    """Append an output to the current graph. Existing calls of the graph gain it too."""
    get_current_graph().add_output(t)
