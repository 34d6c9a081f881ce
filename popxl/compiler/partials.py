"""Makes a product with half partials add up as the matrix unit does, over the share that its plan gives a tile."""

from __future__ import annotations

from popxl import dtypes, ops
from popxl._ir import OpKind, Rule, SessionOptions
from popxl.compiler.numerics import Numerics
from popxl.compiler.program import READ, WRITE, Instruction
from popxl.compiler.rounding import NOISE_KEY
from popxl.compiler.target import OpQuery
from popxl.hardware.chips import Chip
from popxl.hardware.costs import PlanOptions, Tiles
from popxl.hardware.planner import plan
from popxl.hardware.products import PRODUCTS, proportion_of
from popxl.ops import partials
from popxl.ops.conv import conv_input_grad, conv_weight_grad

_EXPANSIONS = {
    ops.matmul.kind: Rule(partials.matmul_in_half),
    ops.conv.kind: Rule(partials.conv_in_half),
    ops.conv_transpose.kind: Rule(lambda t, **rest: partials.input_grad_in_half(t, **rest)),
    conv_input_grad.kind: Rule(partials.input_grad_in_half),
    conv_weight_grad.kind: Rule(partials.weight_grad_in_half),
}
# No back end knows these kinds, so each is expanded, and its float32 sum is then rounded like any other.
IN_HALF = {
    kind: OpKind(f"{kind.name} with half partials", expansion=rule) for kind, rule in _EXPANSIONS.items()
}


def compute_tiles(chip: Chip, options: SessionOptions, numerics: Numerics) -> Tiles:
    """The tiles that a program leaves for compute, with its defaults for the planner."""
    if not 0 <= options.numIOTiles < chip.tiles:
        raise ValueError(f"numIOTiles must be from 0 to {chip.tiles - 1}, not {options.numIOTiles}")
    matmul = PlanOptions(numerics.matmul_partials, numerics.matmul_proportion)
    conv = PlanOptions(numerics.conv_partials, numerics.conv_proportion)
    return Tiles(chip, chip.tiles - int(options.numIOTiles), matmul, conv)


def with_partials(instruction: Instruction, query: OpQuery, tiles: Tiles, numerics: Numerics) -> Instruction:
    """An instruction of a kind in IN_HALF, with float16 running sums if it is to have them."""
    *factors, result = instruction.operands
    if any(view.dtype is not dtypes.float16 or not view.size for view in instruction.operands):
        return instruction
    product = PRODUCTS[instruction.kind](query, tiles)
    if product.partials is not dtypes.float16:
        return instruction
    share = plan(product, tiles, proportion_of(query.definition, query.attributes, tiles)).share
    if product.inner <= min(share, partials.BLOCK):  # one block is rounded once, as any product is
        return instruction
    key = {"key": NOISE_KEY} if numerics.stochastic_rounding else {}
    return instruction._replace(
        kind=IN_HALF[instruction.kind],
        operands=(*factors, *key.values(), result),
        modes=READ * (len(factors) + len(key)) + WRITE,
        names=(*instruction.names, *key),
        attributes={**query.attributes, "sums": partials.HalfSums(share, numerics.overflow == "saturate")},
    )
