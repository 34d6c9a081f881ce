"""What PopLibs and GCL take whole, and what the back end refuses. Everything else is decomposed."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from popxl import dtypes, ops
from popxl._ir import OpKind
from popxl.backends.poplar.expressions import EXPRESSION_KINDS
from popxl.backends.poplar.library_ops import (
    ascending_order,
    draw,
    extreme_of_numbers,
    float8_product,
    masked,
    multi_slice,
    multi_update_,
    quarter_cast,
)
from popxl.compiler.program import COPY, for_ops
from popxl.compiler.target import OpQuery, Unsupported
from popxl.dtype_sets import BOOL, COMPLEX, EVERY, FLOAT8, DTypes
from popxl.hardware.chips import BFLOAT16_ADVICE
from popxl.ops.activations import gelu_grad, softmax_grad
from popxl.ops.collectives import replicated_all_reduce, replicated_reduce_scatter
from popxl.ops.collectives.primitives import all_gather_rows, all_to_all_rows, receive_from
from popxl.ops.conv import conv_input_grad, conv_weight_grad
from popxl.ops.indexing import iota
from popxl.ops.norms import group_norm_grad
from popxl.ops.pooling import average_pool_grad, max_pool_grad
from popxl.ops.tiles import COMPUTE_SET, exchange, put, tile_map
from popxl.ops.transfers import call_host, host_reply

_FLOATS = frozenset({dtypes.float16, dtypes.float32})  # those that the IPU computes on
_LONGS = frozenset({dtypes.int64, dtypes.uint64})
_INT = frozenset({dtypes.int32})


class Refusal(NamedTuple):
    """Work that neither PopLibs nor a decomposition does.

    Attributes:
        subject: What is refused, in a user's words.
        dtypes: The types for which it is refused: those of the first operand, or with no `kind` of any.
        reason: What the error says.
        kind: The primitive that is refused, or None for all.
    """

    subject: str
    dtypes: DTypes
    reason: str
    kind: OpKind | None = None


REFUSALS = (
    Refusal("Every op", COMPLEX | {dtypes.float64}, "the IPU has no float64 and no complex numbers"),
    Refusal("Every op", frozenset({dtypes.bfloat16}), f"the IPU has no bfloat16. {BFLOAT16_ADVICE}"),
    Refusal(
        "`pow`, except by 2",
        _LONGS | {dtypes.uint32},
        "PopLibs' powers of integers are in int32",
        ops.pow.kind,
    ),
    Refusal("`sqrt`", _LONGS, "PopLibs takes no root of a 64-bit integer", ops.sqrt.kind),
    Refusal("Sorts, `topk` and `median`", _LONGS, "PopLibs sorts no 64-bit keys", ascending_order.kind),
    Refusal("Scatters that reduce", _LONGS, "PopLibs accumulates into no 64-bit table", multi_update_.kind),
)

# GCL's operator for each reduction, and the types that it is known to take.
COLLECTIVES = {
    "add": ("ADD", _FLOATS | _INT | _LONGS),
    "mul": ("MUL", _FLOATS | _INT | _LONGS),
    "mean": ("MEAN", _FLOATS),
    "square_add": ("SQUARE_ADD", _FLOATS),
    "min": ("MIN", _INT),
    "max": ("MAX", _INT),
    "and": ("LOGICAL_AND", BOOL),
    "or": ("LOGICAL_OR", BOOL),
}

Condition = Callable[[OpQuery], bool]


def _always(query: OpQuery) -> bool:
    return True


def _on(allowed: DTypes, condition: Condition = _always) -> Condition:
    """PopLibs is given no empty tensors."""
    return lambda query: (
        query.specs[0].dtype in allowed
        and all(0 not in spec.shape for spec in query.specs)
        and condition(query)
    )


def _is_plain_cast(query: OpQuery) -> bool:
    old, new = (spec.dtype for spec in query.specs)
    return old not in FLOAT8 and not (old in _FLOATS and new in _LONGS)


def _has_axes(query: OpQuery) -> bool:
    return bool(query.attributes["axis"])


def _leaves_some_input(query: OpQuery) -> bool:
    """Whether a convolution's negative padding crops less than all."""
    given = query.attributes
    sizes = (query.operands["t"].shape if "t" in query.operands else given["shape"])[2:]
    crops = [max(-entry, 0) for entry in given["padding"]]
    return all(crops[axis] + crops[axis + len(sizes)] < size for axis, size in enumerate(sizes))


def _is_plain_pool(query: OpQuery) -> bool:
    given = query.attributes
    has_empty_window = any(p >= k for p, k in zip(given["padding"], given["kernel_size"] * 2, strict=True))
    is_dilated = max(*given["dilation"], *given["in_dilations"]) > 1
    return not (is_dilated or any(given["out_pads"]) or has_empty_window)


def _is_gcl_reduction(query: OpQuery) -> bool:
    given = query.attributes
    return given["group"].group_size > 1 and query.specs[0].dtype in COLLECTIVES[given["op"]][1]


WHOLE: dict[OpKind, Condition] = {
    **dict.fromkeys((*EXPRESSION_KINDS, COPY, ops.replication_index.kind), _always),
    **for_ops(_always, ops.bitcast, iota, ops.ipu_copy, ops.io_tile_copy, ops.host_load, ops.host_store),
    **for_ops(_always, call_host, host_reply),
    **for_ops(_always, ops.remote_load, ops.remote_load_, ops.remote_store, all_gather_rows),
    **for_ops(_always, extreme_of_numbers, multi_slice, multi_update_, ascending_order),
    **for_ops(_always, draw, masked, quarter_cast, float8_product, all_to_all_rows, receive_from),
    # What a vertex cannot do is an error when it is written, since a loop over rows would move them off their tiles.
    **dict.fromkeys((put.kind, exchange.kind, tile_map.kind, COMPUTE_SET), _always),
    ops.cast.kind: _is_plain_cast,
    **for_ops(_on(_FLOATS | _INT, _has_axes), ops.sum, ops.prod),
    **for_ops(_on(BOOL | _INT, _has_axes), ops.max, ops.min),
    **for_ops(_on(_FLOATS), ops.matmul, ops.gelu, gelu_grad, ops.swish, ops.softmax, softmax_grad),
    **for_ops(_on(_FLOATS), ops.log_softmax, ops.group_norm, ops.layer_norm, group_norm_grad),
    **for_ops(_on(_FLOATS, _leaves_some_input), ops.conv, conv_input_grad, conv_weight_grad),
    **for_ops(_on(_FLOATS, _is_plain_pool), ops.max_pool, max_pool_grad, ops.average_pool, average_pool_grad),
    **for_ops(_on(EVERY, _is_gcl_reduction), replicated_all_reduce, replicated_reduce_scatter),
}


def refusal_of(query: OpQuery) -> Refusal | None:
    """The entry of REFUSALS that covers an op."""
    types = [spec.dtype for spec in query.specs]
    for refusal in REFUSALS:
        checked = types[:1] if refusal.kind else types
        if refusal.kind in (None, query.definition) and not refusal.dtypes.isdisjoint(checked):
            return refusal
    return None


def cost_of(query: OpQuery) -> float | Unsupported:
    """The number of elements that an op touches, if one call does it."""
    if refusal := refusal_of(query):
        return Unsupported(refusal.reason)
    if query.definition in WHOLE and WHOLE[query.definition](query):
        return query.elements
    return Unsupported("no PopLibs call does just that")
