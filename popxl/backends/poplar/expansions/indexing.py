"""Gathers and scatters, from PopLibs' lookups of rows. Those are never given an offset out of range."""

from __future__ import annotations

from popxl import dtypes, ops
from popxl._ir import Tensor
from popxl.backends.poplar.cpp import inverse
from popxl.backends.poplar.expansions.reductions import identity_of
from popxl.backends.poplar.library_ops import multi_slice, multi_update_
from popxl.backends.poplar.lookup_calls import Table
from popxl.ops.assign import copy_var_update_
from popxl.ops.checks import broadcast_shapes
from popxl.ops.composite import keep_where, scalar
from popxl.ops.indexing import iota_along, with_size
from popxl.ops.utils import cast_if_needed

_ACCUMULATED = frozenset({dtypes.float16, dtypes.float32, dtypes.int32, dtypes.uint32})


def _words(t: Tensor) -> list[Tensor]:
    """Integers or bools as one or two tensors of int32."""
    if t.dtype.itemsize == 8:
        return [ops.cast(half, dtypes.int32) for half in (t, ops.shift_right(t, scalar(32, t)))]
    return [ops.cast(t, dtypes.int32)]


def _from_words(words: list[Tensor], dtype: dtypes.dtype) -> Tensor:
    if len(words) == 1:
        return ops.cast(words[0], dtype)
    low, high = ops.cast(ops.cast(words[0], dtypes.uint32), dtype), ops.cast(words[1], dtype)
    return ops.bitwise_or(low, ops.shift_left(high, scalar(32, high)))


class _Lookup:
    """A tensor as a table. The axes along which the indices change are its groups, and the others its columns.

    Attributes:
        offsets: The row for each index. For one out of range, it is 0.
        is_inside: Which indices are in range, shaped to broadcast against the rows.
    """

    def __init__(self, t: Tensor, indices: Tensor, axis: int) -> None:
        lines = [i for i in range(t.rank) if i != axis and indices.shape[i] != 1]
        lines.sort(key=lambda i: t.shape[i] == 1)  # those along which one table is shared come last
        self.order = (*lines, axis, *(i for i in range(t.rank) if i != axis and i not in lines))
        self.table = t.transpose_(self.order)
        # As unsigned, a negative index lies beyond every row.
        unsigned = cast_if_needed(indices, dtypes.uint64 if indices.dtype.itemsize == 8 else dtypes.uint32)
        unsigned = unsigned.transpose_(self.order)
        self.is_inside = ops.less(unsigned, scalar(t.shape[axis], unsigned))
        offsets = keep_where(self.is_inside, cast_if_needed(unsigned, dtypes.uint32))
        self.offsets = offsets.reshape_(offsets.shape[: len(lines) + 1])


def take(t: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`take_along_axis`."""
    if not t.nelms or not indices.nelms:
        return ops.init(broadcast_shapes(with_size(t.shape, axis, 1), indices.shape), t.dtype)
    lookup = _Lookup(t, indices, axis)
    is_whole = t.dtype.itemsize < 8 or Table.of(lookup.table.shape, lookup.offsets.shape).is_one_short_row
    tables = [lookup.table] if is_whole else _words(lookup.table)
    rows = [keep_where(lookup.is_inside, multi_slice(table, lookup.offsets)) for table in tables]
    taken = rows[0] if is_whole else _from_words(rows, t.dtype)
    return taken.transpose_(inverse(lookup.order))


def put(t: Tensor, indices: Tensor, values: Tensor, axis: int, combine: str) -> Tensor:
    """`put_along_axis_`."""
    if not t.nelms or not values.nelms:
        return t
    is_long = t.dtype.itemsize == 8
    if is_long if combine == "assign" else not is_long and t.dtype not in _ACCUMULATED:
        pairs = zip(_words(t), _words(values), strict=True)
        words = [put(word, indices, new, axis, combine) for word, new in pairs]
        return copy_var_update_(t, _from_words(words, t.dtype))
    if combine == "min":
        flip = ops.negate if t.dtype.is_floating_point else ops.bitwise_not
        return copy_var_update_(t, flip(put(flip(t), indices, flip(values), axis, "max")))

    indices = indices.reshape_((1,) * (t.rank - indices.rank) + indices.shape)
    lookup = _Lookup(t, ops.broadcast_to(indices, with_size(indices.shape, axis, values.shape[axis])), axis)
    rows = values.transpose_(lookup.order)
    if combine == "assign":
        rows = _last_rows(lookup, rows)
    else:
        nothing = -0.0 if combine == "sum" and t.dtype.is_floating_point else identity_of(combine, t.dtype)
        rows = ops.where(lookup.is_inside, rows, scalar(nothing, rows))
    if combine == "max" and t.dtype.is_floating_point:
        before = multi_slice(lookup.table, lookup.offsets)
        nans = keep_where(ops.isnan(before), before) + keep_where(ops.isnan(rows), rows)
        multi_update_(lookup.table, lookup.offsets, rows, "max")
        rows, combine = nans, "sum"
    multi_update_(lookup.table, lookup.offsets, rows, combine)
    return t


def _last_rows(lookup: _Lookup, rows: Tensor) -> Tensor:
    """What each offset's row is to hold in the end, so that the order of the writes cannot matter."""
    offsets, is_written = lookup.offsets, lookup.is_inside
    if offsets.shape[-1] > 1:
        turns = keep_where(
            is_written.reshape_(offsets.shape), iota_along(offsets.shape, offsets.rank - 1) + 1
        )
        latest = ops.init(lookup.table.shape[: offsets.rank], dtypes.int32)
        turns = multi_slice(multi_update_(latest, offsets, turns, "max"), offsets)
        rows = multi_slice(rows, ops.cast(ops.relu(turns - 1), dtypes.uint32))
        is_written = ops.cast(turns, dtypes.bool).reshape_(is_written.shape)
    return ops.where(is_written, rows, multi_slice(lookup.table, offsets))
