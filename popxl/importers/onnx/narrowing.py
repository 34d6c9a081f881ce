"""Holds a 64-bit integer tensor in 32 bits for as long as its values provably fit, as an IPU prefers.

They fit if the tensor was cast from a narrower type, as positions are, or is made of such tensors' elements. Any
other operator gets its operands in 64 bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl.importers.onnx.registry import constant_positions
from popxl.importers.onnx.values import Value, cast, items_of, map_items

SHORT = {np.dtype(np.int64): popxl.int32, np.dtype(np.uint64): popxl.uint32}

# The operators whose results are elements of their operands, or say how those compare.
_SELECTING = """
    ArgMax ArgMin Clip Compress Concat DepthToSpace Equal Expand Flatten Gather GatherElements GatherND Greater
    GreaterOrEqual Identity Less LessOrEqual Max Min Pad Reshape Slice SpaceToDepth Split Squeeze Tile TopK
    Transpose Unsqueeze Where
"""

# The operand whose width is independent of the others'.
_ANY_WIDTH = {
    **dict.fromkeys(("Cast", "CastLike", "OneHot"), 0),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND"), 1),
    **dict.fromkeys(("MaxUnpool", "NegativeLogLikelihoodLoss", "Nll", "SoftmaxCrossEntropyLoss"), 1),
}


def fits(array: Any) -> bool:
    """Whether this is an array of 64-bit integers that 32 bits can hold."""
    if not isinstance(array, np.ndarray) or array.dtype not in SHORT:
        return False
    limits = np.iinfo(SHORT[array.dtype].as_numpy())
    return bool(limits.min <= array.min(initial=0) and array.max(initial=0) <= limits.max)


def is_short(value: Value, exact: np.dtype[Any]) -> bool:
    """Whether a tensor, or a sequence of them, holds a 64-bit integer type in 32 bits."""
    return any(isinstance(item, Tensor) and item.dtype is SHORT.get(exact) for item in items_of(value))


def was_widened(value: Value) -> bool:
    """Whether this is a tensor of 64-bit integers that was cast from one of 32."""
    op = value.producer if isinstance(value, Tensor) else None
    return op is not None and op.is_a(ops.cast) and is_short(op.inputs[0], value.dtype.as_numpy())


def in_64_bits(value: Value, exact: np.dtype[Any] | None) -> Value:
    """A value in its 64-bit type, if it stands for one."""
    if exact not in SHORT:
        return value
    return map_items(lambda x: cast(x, popxl.dtype.as_dtype(exact)) if isinstance(x, Tensor) else x, value)


def operands(
    op_type: str, inputs: Sequence[Value], types: Sequence[np.dtype[Any] | None]
) -> tuple[list[Value], np.dtype[Any] | None]:
    """An operator's inputs in widths that agree, and the 64-bit type of its 32-bit results, if they have one.

    `types` has the type that each input stands for, or None if that is its own.
    """
    apart = {_ANY_WIDTH.get(op_type), *constant_positions("", op_type)}
    shared = [i for i in range(len(inputs)) if i not in apart]
    held = [i for i in shared if types[i] in SHORT]
    values = list(inputs)
    if not held:
        return values, None
    others = [i for i in shared if i not in held and _is_long(inputs[i])]
    if op_type in _SELECTING.split() and all(fits(inputs[i]) for i in others):
        for i in others:
            values[i] = inputs[i].astype(SHORT[inputs[i].dtype].as_numpy())
        return values, types[held[0]]
    for i in held:
        values[i] = in_64_bits(inputs[i], types[i])
    return values, None


def _is_long(value: Value) -> bool:
    dtype = value.dtype.as_numpy() if isinstance(value, Tensor) else getattr(value, "dtype", None)
    return dtype in SHORT
