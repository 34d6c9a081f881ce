"""What elementwise ops cost, alone and fused."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from popxl import dtypes, ops
from popxl._ir import OpKind, TensorSpec, View
from popxl._ir.tensor.spec import nbytes_of
from popxl.compiler.program import COPY, for_ops
from popxl.compiler.target import OpQuery
from popxl.hardware.costs import Cost, Tiles
from popxl.ops import activations, arithmetic, indexing
from popxl.ops import var_updates as updates
from popxl.ops.casts import round_to_float8
from popxl.ops.threefry import random_bits
from popxl.utils import Array

LAUNCH_CYCLES = 240
STAGE_CYCLES = 1050  # a kernel that combines the parts that several tiles have sent

# Rates: tile cycles per element of a 16-bit float, of float32 and of an integer type.
MOVE = np.array([0.25, 0.5, 0.5])
ADD = np.array([0.75, 1.5, 7])
NEGATE = np.array([0.5, 1, 7])
COMPARE = np.array([2.25, 3.5, 7])
EXP = np.array([1, 3, 3])
_CAST = np.array([0.5, 0.5, 3])
_MAX = np.array([1, 1.5, 7])
_DIV = np.array([5.25, 5, 277])
_SQRT = np.array([5.75, 5, 5])
_LOG = np.array([1, 6, 6])  # also that of any elementwise primitive that has no row below
_SIGMOID = np.array([1.5, 6, 6])
_GELU_ERF = np.array([16, 22, 22])
_RANDOM = np.array([0.5, 1, 1])

_RATES: dict[OpKind, Array] = {
    COPY: MOVE,
    **for_ops(MOVE, ops.init, ops.bitcast, ops.replication_index),
    **for_ops(MOVE, updates.copy_var_update_, updates.accumulator_zero_),
    **for_ops(_CAST, ops.cast, round_to_float8, ops.pow2scale_cast_to_fp8, ops.pow2scale_cast_from_fp8),
    **for_ops(ADD, ops.add, ops.sub, ops.mul, arithmetic.mul_mixed, ops.scaled_add),
    **for_ops(ADD, ops.bitwise_and, ops.bitwise_or, ops.bitwise_xor, ops.bitwise_not, indexing.iota),
    **for_ops(ADD, ops.shift_left, ops.shift_right, ops.relu, activations.relu_grad, updates.accumulate_),
    **for_ops(NEGATE, ops.negate, ops.abs, ops.square, updates.accumulator_scale_),
    **for_ops(_MAX, arithmetic.greatest, arithmetic.least, ops.floor, ops.ceil, ops.round),
    **for_ops(COMPARE, ops.equal, ops.not_equal, ops.less, ops.less_equal, ops.greater, ops.greater_equal),
    **for_ops(COMPARE, ops.isnan, ops.isinf, ops.isfinite, ops.sign, ops.where, ops.masked_fill),
    **for_ops(np.array([1, 1, 1]), ops.logical_not, ops.logical_and, ops.logical_or),
    **for_ops(_DIV, ops.div, ops.fmod),
    **for_ops(EXP, ops.exp, ops.expm1),
    **for_ops(_LOG, ops.log, ops.log1p, ops.log2, ops.tanh),
    **for_ops(np.array([25, 2300, 2300]), ops.sin, ops.cos),
    **for_ops(_RANDOM, random_bits, ops.random_uniform, ops.create_random_seed, ops.split_random_seed),
    **for_ops(_RANDOM + ADD, ops.dropout, ops.shaped_dropout, ops.random_normal),
    **for_ops(2 * ADD, updates.accumulate_square_, updates.accumulate_mean_),
    **for_ops(2 * ADD, updates.accumulate_moving_average_, updates.adam_var_update),
    **for_ops(2 * ADD + _SQRT + _DIV, updates.adam_updater, updates.lamb_updater),
    updates.accumulate_moving_average_square_.kind: 3 * ADD,
    updates.adamax_updater.kind: 2 * ADD + _MAX + _DIV,
    ops.reciprocal.kind: np.array([3.75, 3, 3]),
    ops.sqrt.kind: _SQRT,
    ops.rsqrt.kind: np.array([4.75, 4, 4]),
    ops.erf.kind: np.array([13, 41, 41]),
    ops.pow.kind: np.array([325, 312, 312]),
    ops.clip.kind: 2 * _MAX,
    ops.increment_mod.kind: ADD + _DIV,
    ops.sigmoid.kind: _SIGMOID,
    ops.gelu.kind: 3 * ADD + _LOG,
    activations.gelu_grad.kind: 6 * ADD + _LOG,
    ops.geluerf.kind: _GELU_ERF,
    activations.geluerf_grad.kind: _GELU_ERF + EXP + 2 * ADD,
    ops.swish.kind: _SIGMOID + ADD,
    activations.swish_grad.kind: _SIGMOID + 3 * ADD,
}
_ONE_INSTRUCTION = (MOVE, ADD, NEGATE, COMPARE, _CAST, _MAX)
_BY_SCALAR = (ops.add.kind, ops.sub.kind, ops.mul.kind)  # faster if one operand is a scalar
_PER_EXTRA_OPERAND = {arithmetic.add_n.kind: ADD, **for_ops(_MAX, ops.maximum, ops.minimum)}


def is_elementwise(kind: OpKind) -> bool:
    """Whether one kernel does this kind of op element by element. A composite needs a rate of its own for that."""
    has_rate = (kind.out_of_place or kind) in _RATES or kind in _PER_EXTRA_OPERAND
    return has_rate or (kind.elementwise and kind.expansion is None)


def rate_for(dtype: dtypes.dtype, rates: Array) -> float:
    """The one of a kernel's rates that holds for a type."""
    return float(rates[int(dtype.itemsize > 2) if dtype.is_floating_point else 2])


def _largest(query: OpQuery) -> TensorSpec:
    return max(query.specs, key=lambda s: (math.prod(s.shape), s.dtype.is_floating_point, nbytes_of(s)))


def _rate(query: OpQuery, dtype: dtypes.dtype) -> float:
    kind = query.definition
    if kind in _PER_EXTRA_OPERAND:
        return rate_for(dtype, _PER_EXTRA_OPERAND[kind]) * max(len(query.specs) - 2, 1)
    rates = _RATES.get(kind.out_of_place or kind, _LOG)
    if (kind.out_of_place or kind) in _BY_SCALAR and any(not spec.shape for spec in query.specs):
        rates = NEGATE  # a scalar stays in a register
    return dtype.itemsize / 8 if rates is MOVE else rate_for(dtype, rates)


def scalar_instructions(query: OpQuery) -> float:
    """What one worker issues for an op on single numbers, which stay in registers."""
    kind = query.definition
    if kind in _PER_EXTRA_OPERAND:
        return max(len(query.specs) - 2, 1)
    if any(_RATES.get(kind.out_of_place or kind) is rates for rates in _ONE_INSTRUCTION):
        return int(kind is not COPY)
    return max(_rate(query, _largest(query).dtype), 1)


def as_scalar(view: View) -> View:
    """A view without its shape, if it only repeats one element."""
    return view._replace(shape=(), strides=()) if view.size > 1 and not any(view.strides) else view


def sweep(spec: TensorSpec, rate: float, tiles: Tiles) -> Cost:
    """One kernel that spends `rate` cycles on each element of a tensor."""
    elements = tiles.elements(math.prod(spec.shape), spec.dtype)
    return tiles.kernel(LAUNCH_CYCLES + rate * elements, nbytes_of(spec))


def absorbed(query: OpQuery, tiles: Tiles) -> Cost:
    """What an op adds to the kernel that reads its result, which is then neither stored nor loaded."""
    spec = _largest(query)
    rate = max(_rate(query, spec.dtype) - query.specs[-1].dtype.itemsize / 8, 0)
    return Cost(compute=rate * tiles.elements(math.prod(spec.shape), spec.dtype))


def fused(queries: Sequence[OpQuery], tiles: Tiles) -> Cost:
    """One kernel for a chain of elementwise ops on one shape."""
    *earlier, last = queries
    spec = _largest(last)
    cost = (
        Cost() if last.attributes.get("init_type") == "undef" else sweep(spec, _rate(last, spec.dtype), tiles)
    )
    return sum((absorbed(query, tiles) for query in earlier), cost)


def as_copy(query: OpQuery, tiles: Tiles) -> Cost:
    """What an op costs if it only moves its data."""
    return fused([OpQuery(COPY, {}, query.operands, query.results)], tiles)


def can_fuse(first: OpQuery, second: OpQuery) -> bool:
    """Whether one kernel can do both."""
    both = is_elementwise(first.definition) and is_elementwise(second.definition)
    return both and _largest(first).shape == _largest(second).shape
