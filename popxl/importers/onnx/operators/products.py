"""Matrix products."""

from __future__ import annotations

import popxl
from popxl import Tensor, ops
from popxl.importers.axes import moved
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.registry import operator
from popxl.importers.onnx.values import cast
from popxl.importers.partials import has_half_partials, widening
from popxl.ops.utils import widened


def product_of(node: Node, a: Tensor, b: Tensor, rounds: bool) -> Tensor:
    """`a @ b`. A product of narrow floats that does not round is float32, unless it has half partials."""
    partials = {None: None, "half": popxl.float16, "float": popxl.float32}[node.partials_type]
    if rounds or a.dtype is a.dtype.compute_dtype or has_half_partials(a, node.partials_type):
        return ops.matmul(a, b, partials_type=partials)
    with widening(a, node.partials_type):
        return ops.matmul(a, b, output_type=a.dtype.compute_dtype, partials_type=partials)


@operator("MatMul")
def _matmul(node: Node, a: Tensor, b: Tensor) -> Tensor:
    # PopART's setSerializeMatMul changes a result only if it rounds the parts of a sum.
    hints = {each.name.removeprefix("__serialize_matmul_"): each for each in node.proto.attribute}
    is_split = "mode" in hints and hints["mode"].s == b"reducing_dim" and "factor" in hints
    keeps_precision = a.dtype is a.dtype.compute_dtype or ("precision" in hints and hints["precision"].i)
    if not is_split or keeps_precision or (factor := hints["factor"].i) < 2:
        return product_of(node, a, b, rounds=True)
    if a.shape[-1] % factor:
        raise ValueError(
            f"its serialisation factor, {factor}, must divide the reducing dimension, {a.shape[-1]}"
        )
    parts = zip(ops.split(a, factor, a.rank - 1), ops.split(b, factor, max(b.rank - 2, 0)), strict=True)
    first, *others = (product_of(node, *pair, rounds=True) for pair in parts)
    return sum(others, first)


def _scaled(t: Tensor, factor: float) -> Tensor:
    return t if factor == 1 else t * (int(factor) if t.dtype.is_int else factor)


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
    left, right = moved(a, -1, -2) if transA and a.rank > 1 else a, b.T if transB else b
    rounds = alpha == 1 and (c is None or not beta)
    product = product_of(node, left, right, rounds)
    if not rounds:
        product = widened(product)
    if a.dtype.is_int and (alpha % 1 or beta % 1):
        product = node.real(product)
    product = _scaled(product, alpha)
    if c is not None and beta:
        product = product + _scaled(cast(c, product.dtype), beta)
    return cast(product, a.dtype)


@operator("Einsum")
def _einsum(node: Node, first: Tensor, *others: Tensor, equation: str) -> Tensor:
    return ops.einsum(equation, first, *others)
