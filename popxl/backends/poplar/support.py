"""What PopLibs and GCL take whole, and what the back end refuses. Everything else is decomposed."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from popxl import dtypes
from popxl.backends.poplar.expressions import EXPRESSION_KINDS
from popxl.compiler.target import OpQuery, Unsupported
from popxl.dtype_sets import BOOL, COMPLEX, EVERY, FLOAT8, INTEGERS, DTypes

_FLOATS = frozenset({dtypes.float16, dtypes.float32})  # those that the IPU computes on
_LONGS = frozenset({dtypes.int64, dtypes.uint64})
_INT = frozenset({dtypes.int32})
_ABSENT = COMPLEX | {dtypes.float64}


class Refusal(NamedTuple):
    """Work that neither PopLibs nor a decomposition does.

    Attributes:
        subject: What is refused, in a user's words.
        dtypes: The types of the first operand for which it is refused.
        reason: What the error says.
        kind: The primitive that is refused, or None for all.
    """

    subject: str
    dtypes: DTypes
    reason: str
    kind: str | None = None


REFUSALS = (
    Refusal("Every op", _ABSENT, "the IPU has no float64 and no complex numbers"),
    Refusal("`pow`, except by 2", INTEGERS, "PopLibs raises only floats to a power", "pow"),
    Refusal("`sqrt`", INTEGERS, "PopLibs takes roots only of floats", "sqrt"),
    Refusal("Sorts, `topk` and `median`", _LONGS, "PopLibs sorts no 64-bit keys", "ascending_order"),
    Refusal("Scatters that reduce", _LONGS, "PopLibs accumulates into no 64-bit table", "multi_update_"),
)
_BY_KIND = {refusal.kind: refusal for refusal in REFUSALS}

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


def _on(allowed: DTypes, condition: Condition = lambda query: True) -> Condition:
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
    return max(*given["dilation"], *given["in_dilations"]) == 1 and not (
        any(given["out_pads"]) or has_empty_window
    )


def _is_gcl_reduction(query: OpQuery) -> bool:
    return (
        query.attributes["group"].group_size > 1
        and query.specs[0].dtype in COLLECTIVES[query.attributes["op"]][1]
    )


_MOVES = """
    copy bitcast iota ipu_copy io_tile_copy host_load host_store call_host remote_load remote_load_ remote_store
    replication_index all_gather_rows extreme_of_numbers multi_slice multi_update_ ascending_order
"""

WHOLE: dict[str, Condition] = {
    **dict.fromkeys((*EXPRESSION_KINDS, *_MOVES.split()), lambda query: True),
    "cast": _is_plain_cast,
    **dict.fromkeys(("sum", "prod"), _on(_FLOATS | _INT, _has_axes)),
    **dict.fromkeys(("max", "min"), _on(BOOL | _INT, _has_axes)),
    **dict.fromkeys(("matmul", "gelu", "gelu_grad", "swish", "softmax", "softmax_grad"), _on(_FLOATS)),
    **dict.fromkeys(("log_softmax", "group_norm", "layer_norm", "group_norm_grad"), _on(_FLOATS)),
    **dict.fromkeys(("conv", "conv_input_grad", "conv_weight_grad"), _on(_FLOATS, _leaves_some_input)),
    **dict.fromkeys(("max_pool", "max_pool_grad"), _on(_FLOATS, _is_plain_pool)),
    **dict.fromkeys(("average_pool", "average_pool_grad"), _on(_FLOATS, _is_plain_pool)),
    **dict.fromkeys(("replicated_all_reduce", "replicated_reduce_scatter"), _on(EVERY, _is_gcl_reduction)),
}


def refusal_of(query: OpQuery) -> Refusal | None:
    """The entry of REFUSALS that covers an op."""
    types = [spec.dtype for spec in query.specs]
    if not _ABSENT.isdisjoint(types):
        return _BY_KIND[None]
    refusal = _BY_KIND.get(query.kind)
    return refusal if refusal is not None and types[0] in refusal.dtypes else None


def cost_of(query: OpQuery) -> float | Unsupported:
    """The number of elements that an op touches, if one call does it."""
    if refusal := refusal_of(query):
        return Unsupported(refusal.reason)
    if query.kind in WHOLE and WHOLE[query.kind](query):
        return query.elements
    return Unsupported("no PopLibs call does just that")
