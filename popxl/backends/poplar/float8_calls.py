"""Writes PopLibs' casts and products of float8."""

from __future__ import annotations

from collections.abc import Callable

from popxl import dtypes, ops
from popxl._ir import OpKind, View
from popxl.backends.poplar.arithmetic import rounding_to_nearest
from popxl.backends.poplar.cpp import TYPES, braces
from popxl.backends.poplar.library_ops import FORMAT_BITS, float8_product, quarter_cast
from popxl.backends.poplar.product_calls import Convolution, Matmul
from popxl.backends.poplar.writer import Writer
from popxl.compiler import Instruction
from popxl.compiler.program import READ, WRITE


def _format(w: Writer, view: View) -> str:
    """The metadata of a float8 view, with no scale."""
    w.headers.add("float8.h")
    return w.scalar(FORMAT_BITS[view.dtype], dtypes.uint8)


def _cast(w: Writer, instruction: Instruction) -> None:
    (t, result), tail = instruction.operands, f"prog, {w.debug}"
    if t.dtype in FORMAT_BITS:
        source = f"quarter({w.graph}, {w.tensor(t)}, {_format(w, t)}, {tail})"
        return w.assign(result, f"popops::cast({w.graph}, {source}, {TYPES[result.dtype]}, {tail})", t.shape)
    target = f"poplar::QUARTER, metadata({w.graph}, {_format(w, result)}, {tail})"
    with rounding_to_nearest(w):
        call = f"popops::cast({w.graph}, {w.tensor(t)}, {target}, {tail}).reinterpret(UNSIGNED_CHAR)"
        w.assign(result, call, t.shape)


def _product(w: Writer, instruction: Instruction) -> None:
    """The types depend on the chip, so the call is a lambda that `scaledProduct` gives them to."""
    (first, second, metadata, factor, result), given = instruction.operands, instruction.attributes
    kind, tail = given["product"], f"{w.debug}, options, m.plans()"
    plain = instruction._replace(
        kind=kind,
        operands=(first, second, result),
        modes=READ + READ + WRITE,
        names=("t" if kind is ops.conv.kind else "dy", "weight"),
        attributes=dict(given["settings"]),
    )
    if kind is ops.matmul.kind:
        lhs, rhs, _, _, options = Matmul.of(w, plain)
        tensors = [w.tensor(lhs.view, lhs.shape), w.tensor(rhs.view, rhs.shape)]
        call = f"poplin::matMulGrouped({w.graph}, a, b, prog, out, {tail})"
    else:
        _, weight, params, options = Convolution.of(w, plain, "in, out")
        tensors = [w.tensor(first), w.tensor(weight.view, weight.shape)]
        flips = "false" if kind is ops.conv.kind else "true"
        call = f"poplin::convolution({w.graph}, a, b, {params}, {flips}, prog, {tail})"
    pairs = (
        braces((tensor, _format(w, view))) for tensor, view in zip(tensors, (first, second), strict=True)
    )
    product = f"[&](Tensor a, Tensor b, Type in, Type out, const OptionFlags &options) {{ return {call}; }}"
    arguments = [w.graph, *pairs, w.tensor(metadata), w.tensor(factor), options, "prog", w.debug, product]
    w.assign(result, f"scaledProduct({', '.join(arguments)})")


FLOAT8_CALLS: dict[OpKind, Callable[[Writer, Instruction], None]] = {
    quarter_cast.kind: _cast,
    float8_product.kind: _product,
}
