"""onnxruntime's attention operators and its rotary embedding, as its CPU kernels compute them."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl.extending import check_indices
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.operators.activations import attention_weights
from popxl.importers.onnx.operators.contrib_layers import biased
from popxl.importers.onnx.operators.indexing import in_range
from popxl.importers.onnx.operators.products import product_of
from popxl.importers.onnx.registry import operator
from popxl.importers.onnx.values import Operand, Value, along, cast, filled, picked, sliced
from popxl.ops.composite import scalar
from popxl.ops.utils import widened


class Heads(NamedTuple):
    """The attributes that Attention, QAttention and MultiHeadAttention share."""

    num_heads: int
    mask_filter_value: float = -10000.0
    scale: float = 0.0
    unidirectional: int = 0


def _split_heads(x: Tensor, heads: int) -> Tensor:
    """From (batch, sequence, features) to (batch, heads, sequence, features of a head)."""
    if x.rank != 3 or heads < 1 or x.shape[2] % heads:
        raise ValueError(f"the shape {x.shape} is not (batch, sequence, features of {heads} heads)")
    return x.reshape((*x.shape[:2], heads, x.shape[2] // heads)).transpose((0, 2, 1, 3))


def _joined_heads(x: Tensor) -> Tensor:
    batch, heads, length, size = x.shape
    return x.transpose((0, 2, 1, 3)).reshape((batch, length, heads * size))


def _by_groups(node: Node, a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in float32, where each of `b`'s heads serves several of `a`'s. They are not copied."""
    batch, heads, length, size = a.shape
    rows = a.reshape((batch, b.shape[1], heads // b.shape[1] * length, size))
    return product_of(node, rows, b, rounds=False).reshape((batch, heads, length, b.shape[3]))


def _scores(node: Node, query: Tensor, key: Tensor, scale: float) -> Tensor:
    return _by_groups(node, query, key.transpose((0, 1, 3, 2))) * (scale or query.shape[3] ** -0.5)


def _is_padding(mask: Tensor, batch: int, length: int, total: int) -> Tensor:
    """Which keys a mask hides. It has a flag for each, or each sequence's end and then perhaps its start."""
    if mask.shape in ((batch,), (2 * batch,)):
        keys, limits = ops.arange(total, dtype=mask.dtype), mask.reshape((-1, batch, 1, 1, 1))
        is_after = ops.greater_equal(keys, picked(limits, 0, 0))
        return is_after if len(limits) == 1 else is_after | ops.less(keys, picked(limits, 0, 1))
    if mask.shape not in ((batch, total), (batch, length, total), (batch, 1), (1, 1), (1, total)):
        raise ValueError(
            f"a mask of the shape {mask.shape} is not supported for {batch} sequences of {total} keys"
        )
    return ops.less_equal(mask, scalar(0, mask)).reshape((len(mask), 1, -1, mask.shape[-1]))


def _attended(
    node: Node, qkv: list[Tensor], past: list[Tensor], mask: Tensor | None, bias: Tensor | None, heads: Heads
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result, all the keys and values, and the scores."""
    query, key, value = qkv
    if past:
        key, value = ops.concat([past[0], key], 2), ops.concat([past[1], value], 2)
    (batch, _, length, _), total = query.shape, key.shape[2]
    scores = biased(_scores(node, widened(query), widened(key), heads.scale), bias)
    if mask is not None:
        is_padding = _is_padding(mask, batch, length, total)
        scores = scores + ops.where(is_padding, scalar(heads.mask_filter_value, scores), scalar(0, scores))
    if heads.unidirectional and length > 1:
        places = np.arange(length, dtype=np.int32) + (past[0].shape[2] if past else 0)
        places[-1] = total  # the last query sees every key, even if there are more of those
        is_later = ops.greater(ops.arange(total), along(popxl.constant(places), 0, 2))
        scores = ops.masked_fill(scores, is_later, float(np.finfo(np.float32).min))
    y = _joined_heads(_by_groups(node, ops.softmax(scores, -1), widened(value)))
    return cast(y, query.dtype), key, value, cast(scores, query.dtype)


def self_attention(
    node: Node,
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    heads: Heads,
    sizes: list[int] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The result and the next cache, from the queries, keys and values side by side."""
    qkv = [_split_heads(t, heads.num_heads) for t in ops.split(projected, sizes or 3, 2)]
    cached = [] if past is None else [picked(past, 0, 0), picked(past, 0, 1)]
    y, key, value, _ = _attended(node, qkv, cached, mask, bias, heads)
    return y, ops.stack([key, value], 0) if node.wants(1) else None


@operator("com.microsoft.Attention", in_float32=True)
def _attention(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    heads: Heads,
    qkv_hidden_sizes: list[int] | None = None,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
) -> Value:
    return self_attention(
        node, biased(x @ weights, bias), mask, past, attention_bias, heads, qkv_hidden_sizes
    )


@operator("com.microsoft.MultiHeadAttention")
def _multi_head_attention(
    node: Node,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    heads: Heads,
) -> Value:
    qkv: list[Tensor] = []
    for t in (query, key, value):
        if t is not None and t.rank == 5:  # several, packed as (batch, sequence, heads, which, features)
            qkv += [picked(t, 3, index).reshape((*t.shape[:2], -1)) for index in range(t.shape[3])]
        elif t is not None:
            qkv.append(t)
    past = [t for t in (past_key, past_value) if t is not None]
    if len(qkv) != 3 or len(past) == 1:
        raise ValueError("it needs a query, keys and values, and past keys only with past values")
    width = qkv[0].shape[-1]
    biases = [None] * 3 if bias is None else ops.split(bias, [width, width, bias.nelms - 2 * width], 0)
    # Keys and values that come in heads are a cache, and have had their bias.
    qkv = [
        t if t.rank == 4 else _split_heads(biased(t, b), heads.num_heads)
        for t, b in zip(qkv, biases, strict=True)
    ]
    return _attended(node, qkv, past, mask, attention_bias, heads)


def _rotated(node: Node, x: Tensor, places: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Heads, turned by the angles of their tokens' positions. Those are (batch or 1, sequence)."""
    at = ops.unsqueeze(in_range(node, places, len(cos), what="a position"), 1)
    cos, sin = (ops.gather(t, at, zero_OOR=True) for t in (cos, sin))
    return ops.rotary_embedding(x, cos, sin, bool(interleaved))


@operator("com.microsoft.RotaryEmbedding")
def _rotary_embedding(
    node: Node,
    x: Tensor,
    places: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: Literal[0] = 0,
) -> Tensor:
    width = 2 * cos.shape[1]
    if scale != 1:
        raise ValueError(f"`scale` is {scale}, but can be only 1")
    if rotary_embedding_dim not in (0, width):
        raise ValueError(f"it turns {rotary_embedding_dim} features, but its tables are for {width}")
    t = x if x.rank == 4 else _split_heads(x, num_heads if rotary_embedding_dim else x.shape[-1] // width)
    if places.rank < 2:  # the first token's
        places = places.reshape((1, 1)) + ops.arange(t.shape[2], dtype=places.dtype)
    y = _rotated(node, t, places, cos, sin, interleaved)
    return y if x.rank == 4 else _joined_heads(y)


def _appended(past: Tensor | None, new: Tensor, start: Tensor, capacity: int) -> Tensor:
    """A cache that has each sequence's past up to its `start`, then the new tokens, and then zeros."""
    kept, length = 0 if past is None else past.shape[2], new.shape[2]
    slots = along(ops.arange(capacity), 2, 4)
    rows = ops.where(ops.less(slots, start), slots, slots - start + kept)
    if not kept and capacity == length:
        return new
    return ops.take_along_axis(new if past is None else ops.concat([past, new], 2), rows, 2, zero_OOR=True)


def _resized(t: Tensor, length: int) -> Tensor:
    """Cut, or padded with zeros, to a length of the last axis."""
    if t.shape[-1] >= length:
        return ops.slice(t, 0, length, 1, -1)
    return ops.pad(t, [(0, 0)] * (t.rank - 1) + [(0, length - t.shape[-1])])


@operator("com.microsoft.GroupQueryAttention")
def _group_query_attention(
    node: Node,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_places: Tensor,
    total_length: Operand,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: Literal[0, 1] = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: Literal[0] = 0,
    sliding_window_cache: Literal[0] = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    v_quant_type: Literal["NONE"] = "NONE",
) -> Value:
    if (key is None) != (value is None) or (past_key is None) != (past_value is None):
        raise ValueError("its keys and values must be given together, and so must the past ones")
    if kv_num_heads < 1 or num_heads % kv_num_heads:
        raise ValueError(f"{num_heads} heads cannot share {kv_num_heads} of keys and values")
    if not causal and local_window_size >= 0:
        raise ValueError("a local window needs `causal`")
    counts = [num_heads, kv_num_heads, kv_num_heads]
    if key is None or value is None:
        query, key, value = ops.split(_split_heads(query, sum(counts)), counts, 1)
    else:
        query, key, value = map(_split_heads, (query, key, value), counts)
    (batch, _, length, _), kept = query.shape, 0 if past_key is None else past_key.shape[2]
    if key.shape[2] != length:
        raise ValueError(f"it has {length} queries, but {key.shape[2]} new keys")

    total: Any = total_length.reshape(())
    capacity = kept + length if isinstance(total, Tensor) else max(kept, int(total))
    if isinstance(total, Tensor) and (node.wants(1) or node.wants(2)):
        advice = f"It decides the shape of the cache of {node.title}, so give any other in `constants`"
        total = check_indices(total, capacity + 1, low=capacity, what="a total length", advice=advice)
    total = cast(node.tensor(total), popxl.int32)
    last = in_range(node, cast(last_places, popxl.int32), capacity, what="a sequence's last position")
    ends = last.reshape((batch, 1, 1, 1)) + 1
    # A first prompt is padded on the right. Any later tokens are the last of their sequence.
    is_first = ops.equal(total, scalar(length, total))
    start = in_range(node, ops.masked_fill(ends - length, is_first, 0), kept + 1, what="a past length")
    places = start + along(ops.arange(length), 2, 4)

    if do_rotary:
        if cos is None or sin is None:
            raise ValueError("`do_rotary` needs the tables of cosines and sines")
        at = places.reshape((batch, length))
        if position_ids is not None:
            given = cast(position_ids, popxl.int32)
            at = ops.where(is_first, at + picked(given.flatten(), 0, 0), given)
        query, key = (_rotated(node, t, at, cos, sin, rotary_interleaved) for t in (query, key))
    key, value = _appended(past_key, key, start, capacity), _appended(past_value, value, start, capacity)

    scores = _scores(node, widened(query), widened(key), scale)
    scores = ops.tanh(scores / softcap) * softcap if softcap > 0 else scores
    bias = None if attention_bias is None else _resized(attention_bias, capacity)
    scores = biased(scores, bias)
    slots = ops.arange(capacity)
    reach = ops.minimum(places + 1, ends) if causal else ends
    is_hidden = ops.greater_equal(slots, reach)
    if local_window_size >= 0:
        is_hidden = is_hidden | ops.less(slots, reach - local_window_size)
    scores = ops.masked_fill(scores, is_hidden, -math.inf)
    if head_sink is not None or smooth_softmax == 1:  # one more score, for a key that has no value
        sink = biased(
            filled((*scores.shape[:3], 1), 0, scores), None if head_sink is None else along(head_sink, 1, 4)
        )
        weights = sliced(ops.softmax(ops.concat([scores, sink], 3), -1), 3, 0, capacity)
    else:
        mask = ops.where(is_hidden, scalar(-math.inf, scores), biased(scalar(0, scores), bias))
        weights = attention_weights(scores, mask)
    return cast(_joined_heads(_by_groups(node, weights, widened(value))), query.dtype), key, value
