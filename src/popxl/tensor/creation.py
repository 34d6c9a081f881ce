"""The functions that make tensors without an op."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from popxl import dtypes
from popxl.context import get_current_graph
from popxl.dtype_sets import FLOAT8
from popxl.source import names_user_line
from popxl.tensor.base import Constant, Tensor
from popxl.tensor.spec import TensorSpec
from popxl.tensor.variables import Variable
from popxl.utils import to_numpy


@names_user_line
def variable(
    data: Any, dtype: dtypes.dtype | None = None, name: str | None = None, downcast: bool = True
) -> Variable:
    """A variable of the main graph, starting from a copy of `data`. 64-bit data is narrowed if `downcast`."""
    array = to_numpy(data, dtype, downcast)
    return Variable._holding(array, TensorSpec(array.shape, dtypes.dtype.as_dtype(array)), name)


@names_user_line
def constant(
    data: Any,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Constant:
    """A constant of the current graph, holding a copy of `data`. 64-bit data is narrowed if `downcast`."""
    array = to_numpy(data, dtype, downcast, True, log2_scale, nan_on_overflow)
    if dtype is None and (found := dtypes.dtype.as_dtype(array)) in FLOAT8:
        raise TypeError(f"a float8 constant must be given its dtype: pass dtype=popxl.{found.name}")
    return Constant._holding(array, name)


@names_user_line
def graph_input(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    name: str | None = None,
    by_ref: bool = False,
    meta_shape: Iterable[int] | None = None,
) -> Tensor:
    """Append an input to the current graph. With `by_ref`, writes to it reach the caller's tensor."""
    tensor = Tensor._declare(name, TensorSpec(shape, dtype, meta_shape))
    tensor.graph._inputs[tensor] = bool(by_ref)
    return tensor


@names_user_line
def graph_output(t: Tensor) -> None:
    """Append an output to the current graph. Existing calls of the graph gain it too."""
    get_current_graph().add_output(t)
