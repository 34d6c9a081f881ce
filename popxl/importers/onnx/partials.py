"""The partials type that a node may name."""

from __future__ import annotations

from typing import Any

import onnx

_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")


def checked_partials(node: onnx.NodeProto, value: Any) -> str:
    """A node's `__partials_type` as "half" or "float". Raises ValueError for one that cannot act."""
    name = str(value).lower()
    if name not in ("half", "float"):
        raise ValueError(f'a partials type is "FLOAT" or "HALF", not {value!r}')
    if node.op_type not in _PRODUCTS and (name == "half" or node.op_type == "Einsum"):
        raise ValueError(f"only {', '.join(_PRODUCTS)} take a partials type, and {node.op_type} does not")
    return name
