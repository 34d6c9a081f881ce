"""Products, convolutions, attention and losses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from popxl import dtypes, ops
from popxl.importers.axes import moved, reshaped
from popxl.importers.partials import has_half_partials, widening
from popxl.importers.torch.converters.reductions import p_norm
from popxl.importers.torch.converters.registry import Call, Unsupported, as_tensor, converts, per_axis
from popxl.tensor import Tensor

Ints = Sequence[int]

_REDUCTIONS = ("none", "mean", "sum")

converts("matmul mm.default bmm.default mv dot")(lambda c, a, b: ops.matmul(*c.promoted(a, b)))


def linear(t: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As `torch.nn.functional.linear`."""
    product = t @ ops.transpose(weight)
    return product if bias is None else product + bias


@converts("linear")
def _linear(c: Call, t: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    bias = None if bias is None else as_tensor(bias, c.dtype)
    return linear(as_tensor(t, c.dtype), as_tensor(weight, c.dtype), bias)


@converts("addmm.default baddbmm.default addmv")
def _add_product(c: Call, t: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    a, b = as_tensor(a, c.dtype), as_tensor(b, c.dtype)
    wide = c.dtype if alpha == 1 and beta in (0, 1) else c.dtype.compute_dtype
    if wide is c.dtype or has_half_partials(a):
        product = as_tensor(a @ b, wide)
    else:
        with widening(a):
            product = ops.matmul(a, b, output_type=wide)
    product, t = product if alpha == 1 else product * alpha, as_tensor(t, wide)
    return product if beta == 0 else product + (t if beta == 1 else t * beta)


@converts("addbmm")
def _add_products(c: Call, t: Tensor, a: Tensor, b: Tensor, *factors: float) -> Tensor:
    depth = b.shape[0] * b.shape[1]
    a, b = reshaped(moved(a, 0, 1), (a.shape[1], depth)), reshaped(b, (depth, b.shape[2]))
    return _add_product(c, t, a, b, *factors)


@converts("_grouped_mm transformers::grouped_mm_fallback")
def _grouped_matmul(c: Call, rows: Tensor, weights: Tensor, ends: Tensor | None, *rest: Any) -> Tensor:
    """The groups are known only at run time, so each row is multiplied by every matrix, and keeps one product."""
    if (rows.rank, weights.rank) != (2, 3) or ends is None or any(option is not None for option in rest):
        raise Unsupported("only groups of rows, with a matrix each, are supported")
    numbers = as_tensor(np.arange(rows.shape[0])[:, None], ends.dtype)
    groups = ops.sum(ops.cast(ops.greater_equal(numbers, ends), dtypes.int32), 1)
    return reshaped(
        ops.take_along_axis(rows @ weights, reshaped(groups, (1, -1, 1)), 0, zero_OOR=True), c.shape
    )


@converts("einsum")
def _einsum(c: Call, equation: str, operands: Sequence[Tensor], _: Any) -> Tensor:
    return ops.einsum(equation, *c.promoted(*operands))


@converts("convolution")
def _convolution(
    c: Call,
    t: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Tensor:
    rank = weight.rank - 2
    t, weight = as_tensor(t, c.dtype), as_tensor(weight, c.dtype)
    t = t if t.rank == weight.rank else ops.unsqueeze(t, 0)
    stride, dilation = per_axis(stride, rank), per_axis(dilation, rank)
    if isinstance(padding, str):
        spans = [(size - 1) * step for size, step in zip(weight.shape[2:], dilation, strict=True)]
        totals = spans if padding == "same" else [0] * rank
        pads = (*(total // 2 for total in totals), *(total - total // 2 for total in totals))
    else:
        pads = per_axis(padding, rank) * 2
    if transposed:
        extra = per_axis(output_padding, rank)
        y = ops.conv_transpose(t, weight, stride, pads, dilation, groups, output_padding=extra)
    else:
        y = ops.conv(t, weight, stride, pads, dilation, groups)
    if bias is not None:
        y = y + reshaped(as_tensor(bias, c.dtype), bias.shape + (1,) * rank)
    return reshaped(y, c.shape)


@converts("conv1d conv2d conv3d")
def _conv(c: Call, *arguments: Any) -> Tensor:
    t, weight, bias, stride, padding, dilation, groups = arguments
    return _convolution(c, t, weight, bias, stride, padding, dilation, False, (0,), groups)


@converts("conv_transpose1d conv_transpose2d conv_transpose3d")
def _conv_transpose(c: Call, *arguments: Any) -> Tensor:
    t, weight, bias, stride, padding, output_padding, groups, dilation = arguments
    return _convolution(c, t, weight, bias, stride, padding, dilation, True, output_padding, groups)


@converts("scaled_dot_product_attention")
def _attention(
    c: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    query, key, value = (as_tensor(t, c.dtype) for t in (query, key, value))
    if enable_gqa:
        key, value = (ops.repeat_interleave(t, query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    wide = c.dtype.compute_dtype
    scores = ops.matmul(query, moved(key, -1, -2), output_type=wide)
    scores = scores * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if is_causal:
        scores = scores + as_tensor(np.triu(np.full(scores.shape[-2:], -np.inf), 1), wide)
    is_fully_masked = None
    if mask is not None:
        # A query whose keys are all masked gives zeros, where softmax would give NaN.
        hidden = as_tensor(-np.inf, wide)
        bias = (
            ops.where(mask, as_tensor(0, wide), hidden)
            if mask.dtype is dtypes.bool
            else as_tensor(mask, wide)
        )
        is_fully_masked = ops.equal(ops.max(bias, -1, keepdims=True), hidden)
        scores = scores + ops.masked_fill(bias, is_fully_masked, 0)
    weights = as_tensor(ops.softmax(scores, -1), c.dtype)
    result = (ops.dropout(weights, c.seed(), dropout) if dropout else weights) @ value
    return result if is_fully_masked is None else ops.masked_fill(result, is_fully_masked, 0)


def _classes_last(scores: Tensor, labels: Tensor, weight: Tensor | None) -> Tensor:
    if weight is not None or not labels.dtype.is_int or labels.rank != scores.rank - 1:
        raise Unsupported
    return moved(scores, min(1, scores.rank - 1), -1)


def _nan_if_all_ignored(loss: Tensor, labels: Tensor, ignored: int, reduction: int) -> Tensor:
    """PyTorch's mean over no labels is NaN, where ours is 0."""
    if _REDUCTIONS[reduction] != "mean":
        return loss
    return ops.masked_fill(loss, ops.min(ops.equal(labels, as_tensor(ignored, labels.dtype))), math.nan)


@converts("cross_entropy_loss")
def _cross_entropy(
    c: Call,
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    smooth: float,
) -> Tensor:
    if smooth:
        raise Unsupported
    loss = ops.cross_entropy(_classes_last(logits, labels, weight), labels, ignored, _REDUCTIONS[reduction])
    return _nan_if_all_ignored(loss, labels, ignored, reduction)


@converts("nll_loss nll_loss_nd")
def _nll_loss(
    c: Call, t: Tensor, labels: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> Tensor:
    loss = ops.nll_loss(
        _classes_last(t, labels, weight), labels, ignored, _REDUCTIONS[reduction], log_prob=True
    )
    return _nan_if_all_ignored(loss, labels, ignored, reduction)


@converts("bilinear")
def _bilinear(c: Call, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = ops.einsum("...i,oij,...j->...o", a, weight, b)
    return product if bias is None else product + bias


@converts("cdist _cdist_forward")
def _distances(c: Call, a: Tensor, b: Tensor, p: float, _: Any) -> Tensor:
    return p_norm(ops.unsqueeze(a, -2) - ops.unsqueeze(b, -3), p)


@converts("pdist _pdist_forward")
def _distances_within(c: Call, t: Tensor, p: float) -> Tensor:
    a, b = (ops.gather(t, as_tensor(rows, dtypes.int32)) for rows in np.triu_indices(t.shape[0], 1))
    return p_norm(a - b, p)
