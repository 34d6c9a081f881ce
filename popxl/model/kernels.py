"""What reductions, norms, pools, lookups and sorts cost."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from popxl import ops
from popxl._ir import OpKind, TensorSpec
from popxl._ir.tensor.spec import nbytes_of
from popxl.compiler.program import for_ops
from popxl.compiler.target import OpQuery
from popxl.hardware.costs import Cost, Tiles
from popxl.model.elementwise import (
    ADD,
    COMPARE,
    EXP,
    LAUNCH_CYCLES,
    MOVE,
    NEGATE,
    STAGE_CYCLES,
    rate_for,
    sweep,
)
from popxl.model.lookups import lookup
from popxl.ops import activations, indexing, norms, pooling
from popxl.utils import Array

# Rates, as in `elementwise`.
_SUM = np.array([0.25, 0.5, 7])
_EXTREME = np.array([1.5, 3, 7])
_SCALAR = np.array([7, 7, 7])  # one element at a time

_COMPARE_AND_SWAP_CYCLES = 12
_POOL_SET_UP_CYCLES = 3500
_POOL_CHANNELS = 8  # that lie together

# What each tile holds beside the data, fitted: partial results, and lists of the regions that each worker visits.
_REDUCTION_TILE_BYTES = 300
_POOL_TILE_BYTES = 1000


def _size(spec: TensorSpec) -> int:
    return math.prod(spec.shape)


def _map(spec: TensorSpec, rates: Array, tiles: Tiles) -> Cost:
    return sweep(spec, rate_for(spec.dtype, rates), tiles)


def _reduce(spec: TensorSpec, results: int, rates: Array, tiles: Tiles) -> Cost:
    """Each tile reduces what it holds. If several share a result, two stages then combine their parts."""
    nbytes = nbytes_of(spec)
    cost = _map(spec, rates, tiles) + tiles.holding(_REDUCTION_TILE_BYTES * tiles.used_by(nbytes))
    sharing = tiles.used_by(nbytes) / max(results, 1)
    for parts in (sharing, math.sqrt(sharing)) if sharing > 1 else ():
        partials = 4 * math.ceil(results * parts)
        cost += tiles.exchange(4 * math.sqrt(sharing), partials) + tiles.kernel(STAGE_CYCLES, partials)
        cost += tiles.holding(partials)
    return cost


def _reduction(rates: Array) -> Callable[[OpQuery, Tiles], Cost]:
    return lambda query, tiles: _reduce(query.specs[0], _size(query.results[0]), rates, tiles)


def _rows(query: OpQuery, axis: int) -> int:
    """How many separate rows an op works along. A softmax takes in the axes after its own too."""
    spec, flattens = query.specs[0], query.definition in (ops.softmax.kind, activations.softmax_grad.kind)
    return _size(spec) // max(math.prod(spec.shape[axis:]) if flattens else spec.shape[axis], 1)


def _normalise(spec: TensorSpec, rows: int, sums: int, rates: Array, tiles: Tiles) -> Cost:
    """Statistics of each row, which go back to the row's tiles for an elementwise kernel."""
    cost = tiles.move(rows * 4) + _map(spec, rates, tiles)
    return sum([_reduce(spec, rows, _SUM, tiles)] * sums, cost)


def _softmax_of(spec: TensorSpec, rows: int, tiles: Tiles) -> Cost:
    return _reduce(spec, rows, _EXTREME, tiles) + _normalise(spec, rows, 1, 2 * NEGATE + EXP, tiles)


def _softmax(query: OpQuery, tiles: Tiles) -> Cost:
    return _softmax_of(query.specs[0], _rows(query, query.attributes["axis"]), tiles)


def _softmax_grad(query: OpQuery, tiles: Tiles) -> Cost:
    return _normalise(query.specs[0], _rows(query, query.attributes["axis"]), 1, 2 * ADD + NEGATE, tiles)


def _norm(query: OpQuery, tiles: Tiles) -> Cost:
    spec, channels = query.specs[:2]
    forward = query.definition.gradient_of or query.definition
    if forward in (ops.batch_norm_inference.kind, ops.batch_norm_training.kind):
        rows = _size(channels)
    else:
        groups = query.attributes.get("num_groups")
        rows = spec.shape[0] * groups if groups else _size(spec) // max(_size(channels), 1)
    statistics = {ops.batch_norm_inference.kind: 0, ops.rms_norm.kind: 1}.get(forward, 2)  # to compute
    cost = _normalise(spec, rows, statistics, 2 * NEGATE + 2 * ADD, tiles)
    if forward is query.definition:
        return cost
    by_channel = [_reduce(spec, _size(channels), _SUM, tiles)] * (len(query.results) - 1)
    by_input = _normalise(spec, rows, statistics, 4 * ADD, tiles)
    return sum(by_channel, cost + by_input + tiles.holding(nbytes_of(spec)))


def _overlap(query: OpQuery, results: int) -> float:
    """How many tiles hold each input of a pool, if each has a square patch of results for a group of channels."""
    sizes, strides = query.attributes["kernel_size"], query.attributes["stride"]
    side = max(results / _POOL_CHANNELS, 1) ** (1 / max(len(sizes), 1))
    return math.prod(
        1 + max(size / stride - 1, 0) / side for size, stride in zip(sizes, strides, strict=True)
    )


def _pool(query: OpQuery, tiles: Tiles) -> Cost:
    """Each tile is sent the windows of its results."""
    image, pooled = max(query.specs, key=_size), min(query.specs, key=_size)
    taps = math.prod(query.attributes["kernel_size"])
    rates = COMPARE if query.definition is pooling.max_pool_grad.kind else ADD
    windows = sweep(pooled, taps * rate_for(image.dtype, rates), tiles)
    sent = sum(map(nbytes_of, query.specs[:-1]))
    held = round(sent * _overlap(query, tiles.elements(_size(pooled), pooled.dtype)))
    held += _POOL_TILE_BYTES * tiles.used_by(nbytes_of(pooled))
    return tiles.move(sent) + tiles.holding(held) + windows + Cost(compute=_POOL_SET_UP_CYCLES)


def _lookup(table: TensorSpec, values: TensorSpec, indices: int, tables: int, tiles: Tiles) -> Cost:
    row_bytes = nbytes_of(values) // max(indices, 1)
    rows = nbytes_of(table) // max(tables * row_bytes, 1)
    return lookup(tables, rows, row_bytes, indices // max(tables, 1), tiles)


def _table_lookup(query: OpQuery, tiles: Tiles) -> Cost:
    """A gather, whose result holds the rows, or an update from rows that are its second operand."""
    table, *others = query.specs[:3]
    indices, values = others if query.definition is ops.gather.kind else reversed(others)
    return _lookup(table, values, _size(indices), 1, tiles)


def _along_axis(query: OpQuery, tiles: Tiles) -> Cost:
    named, indices = query.operands, query.operands["indices"]
    table = named["t"] if "t" in named else query.results[0]
    values = named["values"] if "values" in named else query.results[0]
    tables = _size(indices) // max(indices.shape[query.attributes["axis"]], 1)
    cost = _lookup(table, values, _size(indices), tables, tiles)
    return cost if "t" in named else _map(table, MOVE, tiles) + cost


def _window(query: OpQuery, tiles: Tiles) -> Cost:
    """Every tile holds a part of each slice, so only the index is sent."""
    window = query.operands["t_update"] if "t_update" in query.operands else query.results[0]
    cost = tiles.exchange(4, nbytes_of(window)) + sweep(window, window.dtype.itemsize / 4, tiles)
    return _map(query.results[0], MOVE, tiles) + cost if query.definition is ops.dynamic_update.kind else cost


def _nll_loss(query: OpQuery, tiles: Tiles) -> Cost:
    probabilities, labels = query.specs[:2]
    picking = _map(probabilities, MOVE + ADD, tiles) + _reduce(probabilities, _size(labels), _SUM, tiles)
    return picking + _reduce(labels, _size(query.results[0]), _SCALAR, tiles)


def _cross_entropy(query: OpQuery, tiles: Tiles) -> Cost:
    """A softmax in the type of the logits, and then the loss."""
    logits, labels = query.specs[:2]
    return (
        _softmax_of(logits, _size(labels), tiles) + _nll_loss(query, tiles) + tiles.holding(nbytes_of(logits))
    )


def _cumsum(query: OpQuery, tiles: Tiles) -> Cost:
    return _normalise(query.specs[0], _rows(query, query.attributes["dim"]), 1, COMPARE + ADD, tiles)


def _sort(query: OpQuery, tiles: Tiles) -> Cost:
    """A bitonic network, with an exchange for each of its stages that spans tiles."""
    spec = query.specs[0]
    length, nbytes = spec.shape[query.attributes["axis"]], nbytes_of(spec) + 4 * _size(spec)
    local = max(tiles.elements(_size(spec), spec.dtype), 1)
    levels, wide = (math.ceil(math.log2(max(n, 1))) for n in (length, length / local))
    sorting = sweep(spec, _COMPARE_AND_SWAP_CYCLES * levels * (levels + 1) / 4, tiles)
    stage = tiles.move(nbytes) + Cost(compute=LAUNCH_CYCLES)
    return sum([stage] * (wide * (wide + 1) // 2), sorting + tiles.holding(2 * nbytes))


KERNELS: dict[OpKind, Callable[[OpQuery, Tiles], Cost]] = {
    **for_ops(
        _reduction(_SUM), ops.sum, ops.mean, ops.l1, ops.l2, ops.sumsquare, ops.logsum, ops.lamb_square
    ),
    **for_ops(_reduction(_EXTREME), ops.max, ops.min, ops.prod),
    **for_ops(_reduction(_SCALAR), ops.argmax, ops.argmin),
    **for_ops(
        _norm, ops.layer_norm, ops.group_norm, norms.group_norm_grad, ops.rms_norm, norms.rms_norm_grad
    ),
    **for_ops(_norm, ops.batch_norm_inference, norms.batch_norm_inference_grad),
    **for_ops(_norm, ops.batch_norm_training, norms.batch_norm_training_grad),
    **for_ops(_pool, ops.max_pool, pooling.max_pool_grad, ops.average_pool, pooling.average_pool_grad),
    **for_ops(_along_axis, ops.take_along_axis, indexing.take_or_zero),
    **for_ops(_along_axis, indexing.put_along_axis_, indexing.sum_along_axis),
    **for_ops(_window, ops.dynamic_slice, ops.dynamic_update, ops.dynamic_update_),
    **for_ops(_nll_loss, ops.nll_loss, ops.nll_loss_with_softmax_grad),
    **for_ops(_softmax, ops.softmax, ops.log_softmax),
    **for_ops(_table_lookup, ops.gather, ops.var_updates.sparse_accumulate_),
    activations.softmax_grad.kind: _softmax_grad,
    ops.cross_entropy.kind: _cross_entropy,
    ops.cumsum.kind: _cumsum,
    ops.argsort.kind: _sort,
}
