"""What the float16 products of a model add up in."""

from __future__ import annotations

import contextlib
from typing import Any

import onnx

import popxl
from popxl import Tensor, editing
from popxl.compiler import Numerics
from popxl.extending import WIDENED_TAG

_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")


def checked_partials(node: onnx.NodeProto, value: Any) -> str:
    """A node's `__partials_type` as "half" or "float". Raises ValueError for one that cannot act."""
    name = str(value).lower()
    if name not in ("half", "float"):
        raise ValueError(f'a partials type is "FLOAT" or "HALF", not {value!r}')
    if node.op_type not in _PRODUCTS and (name == "half" or node.op_type == "Einsum"):
        raise ValueError(f"only {', '.join(_PRODUCTS)} take a partials type, and {node.op_type} does not")
    return name


def has_half_partials(t: Tensor, partials_type: str | None, is_convolution: bool = False) -> bool:
    """Whether a product of `t` adds up in float16. Its result must then be float16 too, or it would not."""
    if t.dtype is not popxl.float16 or partials_type:
        return t.dtype is popxl.float16 and partials_type == "half"
    numerics = Numerics.of(t.ir.options)
    return (numerics.conv_partials if is_convolution else numerics.matmul_partials) is popxl.float16


def widening(t: Tensor, partials_type: str | None) -> contextlib.AbstractContextManager[Any]:
    """Marks a product that is made float32 because the options do not ask for half partials, in case they change."""
    follows_options = t.dtype is popxl.float16 and not partials_type
    return editing.tagging(WIDENED_TAG, True) if follows_options else contextlib.nullcontext()
