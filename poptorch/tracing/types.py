"""The dtypes and devices that `forward` may use, though PyTorch on a CPU would refuse them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn import functional

Cast = Callable[[Any], Any]

# These compute in the dtype of their first operand. So do norms, which accept mixed floats anyway.
_LAYERS = {
    *(getattr(torch, f"conv{kind}{rank}d") for kind in ("", "_transpose") for rank in (1, 2, 3)),
    *(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu),
    *(torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell),
    *(torch.convolution, torch.bilinear, torch.prelu),
    *(functional.linear, functional.multi_head_attention_forward, functional.scaled_dot_product_attention),
}
_PRODUCTS = {
    getattr(owner, name)
    for owner in (torch, torch.Tensor)
    for name in ("matmul", "mm", "bmm", "mv", "dot", "addmm", "baddbmm")
} | {torch.Tensor.__matmul__, torch.einsum}
_TAKES_INT32 = (functional.cross_entropy, functional.nll_loss)


def narrowed_dtype(dtype: Any) -> Any:
    """An IPU has no float64."""
    return torch.float32 if dtype is torch.float64 else dtype


def narrowed_setting(value: Any) -> Any:
    """An argument that may name float64 or the IPU, which the trace knows as float32 and the CPU."""
    if isinstance(value, torch.device):
        return torch.device("cpu") if value.type == "ipu" else value
    if isinstance(value, str):
        return "cpu" if value.partition(":")[0] == "ipu" else value
    return narrowed_dtype(value)


def _casting(target: Any, *sources: Any) -> Cast:
    return lambda t: t.to(target) if t.dtype in sources and t.dtype is not target else t


def _float_dtypes(operands: Sequence[Any]) -> list[Any]:
    return list(dict.fromkeys(t.dtype for t in operands if t.is_floating_point()))


def common_float_cast(function: Any, operands: Sequence[Any]) -> Cast | None:
    """What gives mixed floats one dtype: for a layer that of its input, and for a plain product the widest."""
    floats = _float_dtypes(operands) if function in _LAYERS or function in _PRODUCTS else []
    if len(floats) < 2:
        return None
    return _casting(
        floats[0] if function in _LAYERS else functools.reduce(torch.promote_types, floats), *floats
    )


def loss_cast(function: Any, operands: Sequence[Any]) -> Cast:
    """What gives a loss's floats the dtype of its input and target, and its labels one that PyTorch takes."""
    common = functools.reduce(torch.promote_types, _float_dtypes(operands[:2]) or [torch.float32])
    floats = _casting(common, *_float_dtypes(operands))
    labels = _casting(torch.int64, *(() if function in _TAKES_INT32 else (torch.int32,)))
    return lambda t: labels(floats(t))


def mending_casts(operands: Sequence[Any], target: Any) -> Iterator[Cast]:
    """What to try on the operands of a call that PyTorch has refused. It overwrites `target`, unless that is None."""
    floats, dtypes = _float_dtypes(operands), {t.dtype for t in operands}
    if len(floats) > 1:
        common = target.dtype if target is not None else functools.reduce(torch.promote_types, floats)
        yield _casting(common, *floats)
    if torch.int32 in dtypes:
        yield _casting(torch.int64, torch.int32)
        if torch.int64 in dtypes:  # a source for an int32 target
            yield _casting(torch.int32, torch.int64)
