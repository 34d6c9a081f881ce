"""What reductions, norms, pools, lookups and sorts cost."""

from __future__ import annotations

import math

from popxl._ir import TensorSpec
from popxl._ir.tensor.spec import nbytes_of
from popxl.compiler.target import OpQuery
from popxl.model.costs import Cost, Rule, Tiles
from popxl.model.elementwise import LAUNCH_CYCLES, column_of, rates_of, sweep

# Tile cycles per element of float16, of float32 and of an integer type.
_SUM = (0.25, 0.5, 7)
_EXTREME = (1.5, 3, 7)
_SCALAR = (7, 7, 7)  # one element at a time

_STAGE_CYCLES = 1050
_LOOKUP_CYCLES = 50  # per index, on every tile that may hold its row
_COPIED_TABLE_BYTES = 16 * 1024  # what a tile may spend on copies of a table, to share out the indices
_COMPARE_AND_SWAP_CYCLES = 12
_POOL_SET_UP_CYCLES = 3500


def _size(spec: TensorSpec) -> int:
    return math.prod(spec.shape)


def _steps(spec: TensorSpec, steps: str, tiles: Tiles) -> Cost:
    return sweep(spec, rates_of(steps)[column_of(spec.dtype)], tiles)


def _reduce(spec: TensorSpec, results: int, rates: tuple[float, ...], tiles: Tiles) -> Cost:
    """Each tile reduces what it holds. If several share a result, two stages then combine their parts."""
    cost, nbytes = sweep(spec, rates[column_of(spec.dtype)], tiles), nbytes_of(spec)
    sharing = tiles.used_by(nbytes) / max(results, 1)
    for parts in (sharing, math.sqrt(sharing)) if sharing > 1 else ():
        partials = 4 * math.ceil(results * parts)
        cost += tiles.exchange(4 * math.sqrt(sharing), partials) + tiles.kernel(_STAGE_CYCLES, partials)
        cost += tiles.holding(partials)
    return cost


def _reduction(rates: tuple[float, ...]) -> Rule:
    return lambda query, tiles: _reduce(query.specs[0], _size(query.results[0]), rates, tiles)


def _rows(query: OpQuery) -> int:
    """How many separate stretches an op works along. A softmax takes in the axes after its own too."""
    spec, axis = query.specs[0], query.attributes["dim" if query.kind == "cumsum" else "axis"]
    along = spec.shape[axis:] if query.kind.startswith("softmax") else (spec.shape[axis],)
    return _size(spec) // max(math.prod(along), 1)


def _normalise(spec: TensorSpec, rows: int, sums: int, steps: str, tiles: Tiles) -> Cost:
    """Statistics of each row, which go back to the row's tiles for an elementwise kernel."""
    cost = tiles.move(rows * 4) + _steps(spec, steps, tiles)
    return sum([_reduce(spec, rows, _SUM, tiles)] * sums, cost)


def _softmax(query: OpQuery, tiles: Tiles) -> Cost:
    spec, rows = query.specs[0], _rows(query)
    return _reduce(spec, rows, _EXTREME, tiles) + _normalise(spec, rows, 1, "negate exp negate", tiles)


def _softmax_grad(query: OpQuery, tiles: Tiles) -> Cost:
    return _normalise(query.specs[0], _rows(query), 1, "add negate add", tiles)


def _norm(query: OpQuery, tiles: Tiles) -> Cost:
    spec, channels = query.specs[:2]
    if query.kind.startswith("batch_norm"):
        rows = _size(channels)
    else:
        groups = query.attributes.get("num_groups")
        rows = spec.shape[0] * groups if groups else _size(spec) // max(_size(channels), 1)
    statistics = 1 if query.kind.startswith("rms") else 2
    if "inference" in query.kind:  # it is given them
        statistics = 0
    cost = _normalise(spec, rows, statistics, "negate negate add add", tiles)
    if not query.kind.endswith("_grad"):
        return cost
    by_channel = [_reduce(spec, _size(channels), _SUM, tiles)] * (len(query.results) - 1)
    by_input = _normalise(spec, rows, statistics, "add add add add", tiles)
    return sum(by_channel, cost + by_input + tiles.holding(nbytes_of(spec)))


def _pool(query: OpQuery, tiles: Tiles) -> Cost:
    """Each tile is sent the windows of its results."""
    image, pooled = max(query.specs, key=_size), min(query.specs, key=_size)
    taps = math.prod(query.attributes["kernel_size"])
    steps = "equal" if query.kind == "max_pool_grad" else "add"
    windows = sweep(pooled, taps * rates_of(steps)[column_of(image.dtype)], tiles)
    sent = sum(map(nbytes_of, query.specs[:-1]))
    return tiles.move(sent) + tiles.holding(sent) + windows + Cost(compute=_POOL_SET_UP_CYCLES)


def _lookup(table: TensorSpec, values: TensorSpec, indices: int, tables: int, tiles: Tiles) -> Cost:
    """Any tile may hold an index's row, so all of a table's tiles look at all of its indices."""
    table_bytes, value_bytes = nbytes_of(table), nbytes_of(values)
    per_table = indices / max(tables, 1)
    spare = min(_COPIED_TABLE_BYTES * tiles.number / max(table_bytes, 1), tiles.number / max(tables, 1))
    copies = max(1, int(min(per_table, spare)))
    looking = _LOOKUP_CYCLES * math.ceil(per_table / copies) * math.ceil(tables / tiles.number)
    moved = value_bytes + (copies * table_bytes if copies > 1 else 0)
    kernel = tiles.kernel(LAUNCH_CYCLES + looking + tiles.share(value_bytes) / 4, table_bytes)
    return tiles.move(moved) + kernel + tiles.move(value_bytes) + tiles.holding(moved + value_bytes)


def _gather(query: OpQuery, tiles: Tiles) -> Cost:
    table, indices = query.specs[:2]
    return _lookup(table, query.results[0], _size(indices), 1, tiles)


def _sparse_accumulate(query: OpQuery, tiles: Tiles) -> Cost:
    table, values, indices = query.specs[:3]
    return _lookup(table, values, _size(indices), 1, tiles)


def _along_axis(query: OpQuery, tiles: Tiles) -> Cost:
    named, indices = query.operands, query.operands["indices"]
    table = named["t"] if "t" in named else query.results[0]
    values = named["values"] if "values" in named else query.results[0]
    tables = _size(indices) // max(indices.shape[query.attributes["axis"]], 1)
    cost = _lookup(table, values, _size(indices), tables, tiles)
    return cost if "t" in named else _steps(table, "copy", tiles) + cost


def _window(query: OpQuery, tiles: Tiles) -> Cost:
    """Every tile holds a part of each slice, so only the index is sent."""
    window = query.operands["t_update"] if "t_update" in query.operands else query.results[0]
    cost = tiles.exchange(4, nbytes_of(window)) + sweep(window, window.dtype.itemsize / 4, tiles)
    return _steps(query.results[0], "copy", tiles) + cost if query.kind == "dynamic_update" else cost


def _nll_loss(query: OpQuery, tiles: Tiles) -> Cost:
    probabilities, labels = query.specs[:2]
    picking = _steps(probabilities, "copy add", tiles) + _reduce(probabilities, _size(labels), _SUM, tiles)
    return picking + _reduce(labels, _size(query.results[0]), _SCALAR, tiles)


def _cumsum(query: OpQuery, tiles: Tiles) -> Cost:
    return _normalise(query.specs[0], _rows(query), 1, "equal add", tiles)


def _sort(query: OpQuery, tiles: Tiles) -> Cost:
    """A bitonic network, with an exchange for each of its stages that spans tiles."""
    spec = query.specs[0]
    length, nbytes = spec.shape[query.attributes["axis"]], nbytes_of(spec) + 4 * _size(spec)
    local = max(tiles.elements(_size(spec), spec.dtype), 1)
    levels, wide = (math.ceil(math.log2(max(n, 1))) for n in (length, length / local))
    sorting = sweep(spec, _COMPARE_AND_SWAP_CYCLES * levels * (levels + 1) / 4, tiles)
    stage = tiles.move(nbytes) + Cost(compute=LAUNCH_CYCLES)
    return sum([stage] * (wide * (wide + 1) // 2), sorting + tiles.holding(2 * nbytes))


def _each(kinds: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(kinds.split(), rule)


KERNELS: dict[str, Rule] = {
    **_each("sum mean l1 l2 sumsquare logsum lamb_square", _reduction(_SUM)),
    **_each("max min prod", _reduction(_EXTREME)),
    **_each("argmax argmin", _reduction(_SCALAR)),
    **_each("layer_norm group_norm rms_norm batch_norm_inference batch_norm_training", _norm),
    **_each("group_norm_grad rms_norm_grad batch_norm_inference_grad batch_norm_training_grad", _norm),
    **_each("max_pool max_pool_grad average_pool average_pool_grad", _pool),
    **_each("take_along_axis put_along_axis_ sum_along_axis", _along_axis),
    **_each("dynamic_slice dynamic_update dynamic_update_", _window),
    **_each("nll_loss nll_loss_with_softmax_grad", _nll_loss),
    **_each("softmax log_softmax", _softmax),
    "sparse_accumulate_": _sparse_accumulate,
    "softmax_grad": _softmax_grad,
    "gather": _gather,
    "cumsum": _cumsum,
    "argsort": _sort,
}
