"""Matrix products."""

from __future__ import annotations

import popxl
from popxl import Tensor, ops
from popxl.importers.axes import moved
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.registry import operator
from popxl.importers.onnx.values import cast, widened


def _matmul(node: Node, a: Tensor, b: Tensor) -> Tensor:
    partials = {None: None, "half": popxl.float16, "float": popxl.float32}[node.partials_type]
    return ops.matmul(a, b, partials_type=partials)


operator("MatMul")(_matmul)


def _scaled(t: Tensor, factor: float) -> Tensor:
    return t if factor == 1 else t * factor


@operator("Gemm")
def _gemm(
    node: Node,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if b.rank != 2:
        raise ValueError(f"its second input must be a matrix, but has the shape {b.shape}")
    product = _matmul(node, moved(a, -1, -2) if transA and a.rank > 1 else a, b.T if transB else b)
    if a.dtype.is_int and (alpha % 1 or beta % 1):
        product = widened(product)
    product = _scaled(product, alpha)
    return cast(
        product if c is None or not beta else product + _scaled(cast(c, product.dtype), beta), a.dtype
    )


@operator("Einsum")
def _einsum(node: Node, first: Tensor, *others: Tensor, equation: str) -> Tensor:
    return ops.einsum(equation, first, *others)
