"""Matmuls and convolutions, each stated as a product for the planner."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from popxl import dtypes, ops
from popxl._ir import OpKind, TensorSpec
from popxl._ir.tensor.spec import nbytes_of
from popxl.compiler.program import for_ops
from popxl.compiler.target import OpQuery
from popxl.dtype_sets import FLOAT8
from popxl.model.costs import Cost, Rule, Tiles
from popxl.model.planner import DEFAULT_PROPORTION, Product, Window, plan
from popxl.ops.conv import conv_input_grad, conv_weight_grad
from popxl.ops.linear_algebra import matrix_shapes

# Fitted to the published figures. The planner's formulas leave out putting operands into its layout.
_SET_UP_CYCLES = 2000
_REARRANGE_CYCLES_PER_BYTE = 0.5


def proportion_of(attributes: Mapping[str, Any]) -> float:
    """The share of a tile's memory that an op allows its plan."""
    given = attributes.get("available_memory_proportion")
    return DEFAULT_PROPORTION if given is None else min(1.0, max(0.0, given))


def _partials(query: OpQuery, default: dtypes.dtype) -> dtypes.dtype:
    """The accumulator's type, which is never narrower than the result's."""
    dtype, result = query.specs[0].dtype, query.results[0].dtype
    if dtype in FLOAT8:
        return dtypes.float16
    return (
        (query.attributes.get("partials_type") or default) if result.compute_dtype is not result else result
    )


def _planned(query: OpQuery, tiles: Tiles, product: Product) -> Cost:
    operands = sum(tiles.share(nbytes_of(spec)) for spec in query.specs[:2])
    rearranging = Cost(compute=_SET_UP_CYCLES + _REARRANGE_CYCLES_PER_BYTE * operands)
    return rearranging + plan(product, tiles, proportion_of(query.attributes))


def _matmul(query: OpQuery, tiles: Tiles) -> Cost:
    lhs, rhs = query.specs[:2]
    left, right, (*batch, rows, columns) = matrix_shapes(lhs.shape, rhs.shape)
    left, right = ((1,) * (len(batch) + 2 - len(shape)) + shape for shape in (left, right))
    groups = 1
    for size, of_left, of_right in zip(batch, left, right, strict=False):
        if of_left == of_right:
            groups *= size
        elif of_right == 1:  # a batch axis that only one operand has makes that operand longer
            rows *= size
        else:
            columns *= size
    partials = _partials(query, tiles.matmul_partials)
    return _planned(query, tiles, Product(groups, rows, left[-1], columns, lhs.dtype, partials))


def _forward(query: OpQuery, weight: TensorSpec, output: TensorSpec) -> Product:
    """The product of a convolution: patches of the input by filters."""
    groups, window = query.attributes["groups"], Window(weight.shape[2:], tuple(query.attributes["stride"]))
    positions = output.shape[0] * math.prod(output.shape[2:])
    types = weight.dtype, _partials(query, dtypes.float32)
    return Product(groups, positions, math.prod(weight.shape[1:]), weight.shape[0] // groups, *types, window)


def _conv(query: OpQuery, tiles: Tiles) -> Cost:
    return _planned(query, tiles, _forward(query, query.specs[1], query.results[0]))


def _conv_input_grad(query: OpQuery, tiles: Tiles) -> Cost:
    """A strided convolution's adjoint is a small convolution of stride 1 for each phase of the stride."""
    dy, weight = query.specs[:2]
    forward = _forward(query, weight, dy)
    axes = list(zip(weight.shape[2:], query.attributes["stride"], strict=True))
    phases = math.prod(min(size, stride) for size, stride in axes)
    product = forward._replace(
        rows=forward.rows * phases,
        inner=math.ceil(forward.columns * math.prod(weight.shape[2:]) / phases),
        columns=weight.shape[1],
        window=Window(tuple(math.ceil(size / stride) for size, stride in axes), (1,) * len(axes)),
    )
    return _planned(query, tiles, product)


def _conv_weight_grad(query: OpQuery, tiles: Tiles) -> Cost:
    forward = _forward(query, query.results[0], query.specs[1])
    window = forward.window and forward.window._replace(positions_are_rows=False)
    return _planned(query, tiles, forward._replace(rows=forward.inner, inner=forward.rows, window=window))


PRODUCTS: dict[OpKind, Rule] = {
    **for_ops(_matmul, ops.matmul, ops.matmul_pow2scaled),
    **for_ops(_conv, ops.conv, ops.conv_pow2scaled),
    **for_ops(_conv_input_grad, conv_input_grad, ops.conv_transpose, ops.conv_transpose_pow2scaled),
    conv_weight_grad.kind: _conv_weight_grad,
}
