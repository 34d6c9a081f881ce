"""Matmuls and convolutions, each stated as a product for the planner."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from popxl import dtypes, ops
from popxl._ir import Family, OpKind, TensorSpec
from popxl._ir.tensor.spec import nbytes_of
from popxl.dtype_sets import FLOAT8
from popxl.hardware.costs import Cost, PlanOptions, Tiles
from popxl.hardware.planner import DEFAULT_PROPORTION, Product, Window, plan
from popxl.ops.conv import conv_input_grad, conv_weight_grad
from popxl.ops.linear_algebra import matrix_shapes

if TYPE_CHECKING:
    from popxl.compiler.target import OpQuery

# Fitted to the published figures. The planner's formulas leave out putting operands into its layout.
_SET_UP_CYCLES = 2000
_REARRANGE_CYCLES_PER_BYTE = 0.5
_TRANSPOSE_CYCLES_PER_BYTE = 1 / 8  # the width of the data path


def _options(kind: OpKind, tiles: Tiles) -> PlanOptions:
    return tiles.matmul if kind.family is Family.MATMUL else tiles.conv


def proportion_of(kind: OpKind, attributes: Mapping[str, Any], tiles: Tiles) -> float:
    """The share of a tile's memory that an op allows its plan."""
    choices = (
        attributes.get("available_memory_proportion"),
        _options(kind, tiles).proportion,
        DEFAULT_PROPORTION,
    )
    return next(choice for choice in choices if choice is not None)


def _partials(query: OpQuery, tiles: Tiles) -> dtypes.dtype:
    """The accumulator's type, which is never narrower than the operands' or the result's."""
    dtype, result = query.specs[0].dtype, query.results[0].dtype
    if dtype in FLOAT8:
        return dtypes.float16
    for given in (result, dtype):
        if given.compute_dtype is given:
            return given
    return query.attributes.get("partials_type") or _options(query.definition, tiles).partials


def _matmul(query: OpQuery, tiles: Tiles) -> Product:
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
    partials = _partials(query, tiles)
    return Product(groups, rows, left[-1], columns, lhs.dtype, partials)


def _forward(query: OpQuery, tiles: Tiles, weight: TensorSpec, output: TensorSpec) -> Product:
    """The product of a convolution: patches of the input by filters."""
    groups, window = query.attributes["groups"], Window(weight.shape[2:], tuple(query.attributes["stride"]))
    positions = output.shape[0] * math.prod(output.shape[2:])
    types = weight.dtype, _partials(query, tiles)
    return Product(groups, positions, math.prod(weight.shape[1:]), weight.shape[0] // groups, *types, window)


def _conv(query: OpQuery, tiles: Tiles) -> Product:
    return _forward(query, tiles, query.specs[1], query.results[0])


def _conv_input_grad(query: OpQuery, tiles: Tiles) -> Product:
    """A strided convolution's adjoint is a small convolution of stride 1 for each phase of the stride."""
    dy, weight = query.specs[:2]
    forward = _forward(query, tiles, weight, dy)
    axes = list(zip(weight.shape[2:], query.attributes["stride"], strict=True))
    phases = math.prod(min(size, stride) for size, stride in axes)
    return forward._replace(
        rows=forward.rows * phases,
        inner=math.ceil(forward.columns * math.prod(weight.shape[2:]) / phases),
        columns=weight.shape[1],
        window=Window(tuple(math.ceil(size / stride) for size, stride in axes), (1,) * len(axes)),
    )


def _conv_weight_grad(query: OpQuery, tiles: Tiles) -> Product:
    forward = _forward(query, tiles, query.results[0], query.specs[1])
    window = forward.window and forward.window._replace(positions_are_rows=False)
    return forward._replace(rows=forward.inner, inner=forward.rows, window=window)


PRODUCTS = {
    **dict.fromkeys((ops.matmul.kind, ops.matmul_pow2scaled.kind), _matmul),
    **dict.fromkeys((ops.conv.kind, ops.conv_pow2scaled.kind), _conv),
    **dict.fromkeys(
        (conv_input_grad.kind, ops.conv_transpose.kind, ops.conv_transpose_pow2scaled.kind), _conv_input_grad
    ),
    conv_weight_grad.kind: _conv_weight_grad,
}


# The operands that a convolution's gradients read across the layout of the forward pass.
_TRANSPOSED = {conv_input_grad.kind: (1,), conv_weight_grad.kind: (0, 1)}


def product_cost(query: OpQuery, tiles: Tiles, transposed: Sequence[int] = ()) -> Cost:
    """What an op of a kind in PRODUCTS costs. It first makes a copy of each operand that must be transposed."""
    kind, sizes = query.definition, [nbytes_of(spec) for spec in query.specs[:2]]
    cost = Cost(compute=_SET_UP_CYCLES + _REARRANGE_CYCLES_PER_BYTE * sum(map(tiles.share, sizes)))
    if nbytes := sum(sizes[index] for index in _TRANSPOSED.get(kind, transposed)):
        cycles = _TRANSPOSE_CYCLES_PER_BYTE * tiles.share(nbytes)
        cost += tiles.move(nbytes) + tiles.kernel(cycles, nbytes) + tiles.holding(nbytes)
    proportion = proportion_of(kind, query.attributes, tiles)
    planned = plan(PRODUCTS[kind](query, tiles), tiles, proportion).cost
    # The copies are kept through the product, unless that would pass the bound.
    room = max(int(proportion * tiles.chip.tile_bytes) - planned.tile_scratch, 0)
    kept = tiles.holding(min(nbytes, room * tiles.number))
    held = Cost(tile_scratch=planned.tile_scratch + kept.tile_scratch, scratch=planned.scratch + kept.scratch)
    return cost + planned + held
