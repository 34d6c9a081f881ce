"""Operators that make a tensor from attributes or sizes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from popxl.importers.onnx import element_types
from popxl.importers.onnx.files import read_tensor
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.registry import operator
from popxl.importers.onnx.values import Operand, ints
from popxl.utils import Array

_LONGEST_RANGE = 1 << 27


@operator("Constant")
def _constant(
    node: Node,
    *,
    value: Any = None,
    sparse_value: Any = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Array:
    for stored in (value, sparse_value):
        if stored is not None:
            return read_tensor(stored, node.conversion.model_path)
    for numbers, dtype in ((value_float, "f4"), (value_floats, "f4"), (value_int, "i8"), (value_ints, "i8")):
        if numbers is not None:
            return np.array(numbers, dtype)
    raise ValueError("it has no value")


@operator("ConstantOfShape")
def _constant_of_shape(node: Node, shape: Array, *, value: Any = None) -> Array:
    fill = np.zeros((), np.float32) if value is None else read_tensor(value, node.conversion.model_path)
    node.result_type, held = fill.dtype, element_types.holder(fill.dtype, node.conversion.keep_bfloat16)
    return np.broadcast_to(fill.astype(held).reshape(()), ints(shape))


@operator("Range", in_float32=True)
def _range(node: Node, start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    first, last, step = start.item(), limit.item(), delta.item()
    if not step:
        raise ValueError("its step is 0")
    # Floats divide in their own precision, which decides whether a limit that is nearly met is passed.
    is_float = start.dtype.kind == "f"
    count = math.ceil(((limit - start) / delta).item()) if is_float else -((first - last) // step)
    if count > _LONGEST_RANGE:
        raise ValueError(f"it would have {count} elements")
    return np.asarray(first + np.arange(max(count, 0)) * step, start.dtype)


@operator("EyeLike")
def _eye_like(node: Node, x: Operand, *, dtype: int | None = None, k: int = 0) -> Array:
    rows, columns = x.shape
    exact = node.exact_type(0) if dtype is None else element_types.numpy_type(dtype)
    return np.eye(rows, columns, k).astype(exact)


@operator("NonZero")
def _non_zero(node: Node, x: Array) -> Array:
    return np.argwhere(x).T.astype(np.int64)
