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
    return lambda t: t.to(target) if t.dtype in sources else t


def _float_dtypes(operands: Sequence[Any]) -> list[Any]:
    return list(dict.fromkeys(t.dtype for t in operands if t.is_floating_point()))


def layer_cast(function: Any, operands: Sequence[Any]) -> Cast | None:
    """What gives a layer's operands the dtype of its input, if they are mixed."""
    floats = _float_dtypes(operands) if function in _LAYERS else []
    return _casting(floats[0], *floats[1:]) if len(floats) > 1 else None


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
