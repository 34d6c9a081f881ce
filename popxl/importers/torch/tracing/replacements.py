"""Stand-ins for the torch functions that cannot be traced, most of them because they read their operands' values."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch

from popxl import dtypes, ops
from popxl.extending import check_indices
from popxl.importers.torch.marker_ops import graph_function
from popxl.tensor import Tensor

NO_GENERATOR = "a graph cannot draw from a torch.Generator. Leave out `generator`"
_bound: Any = functools.cache(functools.partial)  # each trace of a model must find the same function


def _stopped_by_count(t: Tensor, count: Tensor, what: str) -> Tensor:
    return ops.masked_fill(t, ops.cast(check_indices(count, 1, what=what), dtypes.bool), 0)


def _not_negative(t: Any, name: str) -> Any:
    """A copy of a tensor. A run stops if it has a negative element."""
    check = _bound(_stopped_by_count, what=f"a count of negative elements in `{name}`")
    return graph_function(check, [t, (t < 0).sum(dtype=torch.int32)], [t])[0]


def _ctc_loss(
    log_probs: Any,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str | int = "mean",
    zero_infinity: bool = False,
) -> Any:
    kind = reduction if isinstance(reduction, str) else ("none", "mean", "sum")[reduction]
    batch = log_probs if log_probs.dim() == 3 else log_probs.unsqueeze(1)
    lengths = [
        (
            torch.stack(n) if isinstance(n, list | tuple) and torch.is_tensor(n[0]) else torch.as_tensor(n)
        ).flatten()
        for n in (input_lengths, target_lengths)
    ]
    (loss,) = graph_function(
        _bound(ops.ctc_loss, blank=blank, reduction=kind, zero_infinity=zero_infinity),
        [batch, targets.int() if targets.is_floating_point() else targets, *lengths],
        [batch.new_empty(batch.shape[1:2] if kind == "none" else ())],
    )
    return loss if batch is log_probs else loss.reshape(())


def _bincount(input: Any, weights: Any = None, minlength: int = 0) -> Any:
    if minlength <= 0:
        raise NotImplementedError("bincount needs `minlength`, which is then the length of its result")
    if (
        input.dim() != 1
        or input.is_floating_point()
        or (weights is not None and weights.shape != input.shape)
    ):
        raise ValueError("bincount takes a vector of integers, and weights of the same shape")
    advice = "The result of bincount has the length `minlength`"
    (bins,) = graph_function(
        _bound(check_indices, limit=minlength, what="a value", advice=advice), [input], [input]
    )
    if weights is None:
        weights = torch.ones_like(input, dtype=torch.int64)
    elif weights.dtype is not torch.float32:
        weights = weights.double()
    return weights.new_zeros(minlength).scatter_add(0, bins.long(), weights)


def _gaussian_nll_loss(
    input: Any, target: Any, var: Any, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Any:
    var = var if torch.is_tensor(var) else torch.full_like(input, var)
    var = var.unsqueeze(-1) if var.shape == input.shape[:-1] and input.dim() else var
    if var.dim() != input.dim() or torch.broadcast_shapes(var.shape, input.shape) != input.shape:
        raise ValueError(f"var {tuple(var.shape)} does not fit the input {tuple(input.shape)}")
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f'reduction must be "none", "mean" or "sum", not {reduction!r}')
    var = _not_negative(var, "var")
    var = var - var.detach() + var.detach().clamp(min=eps)  # the bound does not stop the gradient
    loss = (var.log() + (input - target) ** 2 / var + math.log(math.tau) * full) / 2
    return loss if reduction == "none" else getattr(loss, reduction)()


def _cov(input: Any, *, correction: int = 1, fweights: Any = None, aweights: Any = None) -> Any:
    rows = torch.atleast_2d(input if input.is_floating_point() else input.float())
    if rows.dim() != 2:
        raise ValueError(f"cov takes at most two axes, not the shape {tuple(input.shape)}")
    weights = torch.ones(rows.shape[1], dtype=torch.promote_types(rows.dtype, torch.float32))
    for name, given in (("fweights", fweights), ("aweights", aweights)):
        weights = weights if given is None else weights * _not_negative(given, name)
    total = weights.sum()
    centred = rows - (rows * weights).sum(1, keepdim=True) / total
    freedom = total - correction * (1 if aweights is None else (weights * aweights).sum() / total)
    dtype = rows.dtype if aweights is None else torch.promote_types(rows.dtype, aweights.dtype)
    return (centred @ (centred * weights).T / freedom.clamp(min=0)).squeeze().to(dtype)


def _corrcoef(input: Any) -> Any:
    covariance = _cov(input.to(torch.promote_types(input.dtype, torch.float32)))
    if covariance.dim():
        deviations = covariance.diagonal().sqrt()
        correlation = (covariance / deviations[:, None] / deviations).clamp(-1, 1)
    else:
        correlation = covariance / covariance
    return correlation.to(input.dtype) if input.is_floating_point() else correlation


def _combinations(input: Any, r: int = 2, with_replacement: bool = False) -> Any:
    if input.dim() != 1:
        raise ValueError(f"combinations takes a vector, not the shape {tuple(input.shape)}")
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    positions = list(choose(range(len(input)), r))
    return (
        input[torch.tensor(positions, dtype=torch.int64).view(len(positions), r)] if r else input.new_empty(0)
    )


def _random_(t: Any, *bounds: int | None, generator: Any = None, **named: int | None) -> Any:
    """PyTorch writes a trace out as Python, in which this op's name, `random_.from`, is a syntax error."""
    if generator is not None:
        raise NotImplementedError(NO_GENERATOR)
    *low, high = [*bounds, *(named[name] for name in ("from", "to") if name in named)] or [None]
    if high is None and t.is_floating_point():
        high = int(2 / torch.finfo(t.dtype).eps) + 1
    elif high is None:
        high = 2 if t.dtype is torch.bool else min(torch.iinfo(t.dtype).max + 1, 2**63 - 1)
    return t.copy_(torch.randint(*low, high, t.shape))


def _linear_cross_entropy(*args: Any, options: Any = None, **kwargs: Any) -> Any:
    """The options choose a kernel that works in chunks, and that holds its own gradient."""
    return torch.nn.functional.linear_cross_entropy(*args, **kwargs)


REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    torch.nn.functional.ctc_loss: _ctc_loss,
    torch.ctc_loss: _ctc_loss,
    torch.nn.functional.gaussian_nll_loss: _gaussian_nll_loss,
    torch.Tensor.random_: _random_,
    torch.combinations: _combinations,
    getattr(torch.nn.functional, "linear_cross_entropy", None): _linear_cross_entropy,
    **{
        getattr(owner, name): function
        for owner in (torch, torch.Tensor)
        for name, function in (("bincount", _bincount), ("cov", _cov), ("corrcoef", _corrcoef))
    },
}
