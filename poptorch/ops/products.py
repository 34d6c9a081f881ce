"""A matrix product in pieces."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch

from poptorch.enums import MatMulSerializationMode
from poptorch.errors import Error, require
from poptorch.ops.checks import check_tensors
from poptorch.tracing import state
from popxl import Tensor, ops


def serializedMatMul(
    lhs: Any, rhs: Any, mode: MatMulSerializationMode, factor: int = 0, keep_precision: bool = False
) -> Any:
    """`torch.matmul` as `factor` smaller products, each of which needs less temporary memory.

    Args:
        lhs: The left operand.
        rhs: The right operand.
        mode: Splits the left rows (`InputChannels`), the shared axis (`ReducingDim`) or the right columns
            (`OutputChannels`).
        factor: The number of pieces, which must divide that axis. 0 leaves it whole.
        keep_precision: With `ReducingDim`, whether the pieces of a float16 product are added up in float32.
    """
    require(
        isinstance(mode, MatMulSerializationMode), f"mode must be a MatMulSerializationMode, not {mode!r}"
    )
    require(isinstance(factor, int), f"factor must be an integer, not {factor!r}")
    require(isinstance(keep_precision, bool), f"keep_precision must be a bool, not {keep_precision!r}")
    check_tensors("serializedMatMul", lhs=lhs, rhs=rhs)
    whole = torch.matmul(lhs, rhs)  # if it is split, this only checks the operands and gives the type
    if not state.is_tracing() or mode is MatMulSerializationMode.Disabled or factor in (0, 1):
        return whole
    left = lhs if lhs.dim() > 1 else lhs[None]
    right = rhs if rhs.dim() > 1 else rhs[:, None]
    shape = tuple(whole.shape)
    length = {
        MatMulSerializationMode.InputChannels: left.shape[-2],
        MatMulSerializationMode.ReducingDim: left.shape[-1],
        MatMulSerializationMode.OutputChannels: right.shape[-1],
    }[mode]
    if factor < 0 or length % factor:
        raise Error(
            f"poptorch.serializedMatMul cannot split the {length} of {mode.name} into {factor} pieces"
        )

    def build(a: Tensor, b: Tensor) -> Tensor:
        if mode is MatMulSerializationMode.InputChannels:
            product = ops.concat([rows @ b for rows in ops.split(a, factor, -2)], -2)
        elif mode is MatMulSerializationMode.OutputChannels:
            product = ops.concat([a @ columns for columns in ops.split(b, factor, -1)], -1)
        else:
            dtype = a.dtype.compute_dtype if keep_precision else a.dtype
            pairs = zip(ops.split(a, factor, -1), ops.split(b, factor, -2), strict=True)
            product = functools.reduce(operator.add, (ops.matmul(*pair, output_type=dtype) for pair in pairs))
        return product if product.shape == shape else product.reshape(shape)

    return state.built(build, [left.to(whole.dtype), right.to(whole.dtype)], [whole])[0]
