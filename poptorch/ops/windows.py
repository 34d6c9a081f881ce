"""Slices whose start is known only at run time."""

from __future__ import annotations

from typing import Any

import torch

from poptorch.errors import Error
from poptorch.ops.checks import check_integers, check_tensors, device_dtype
from poptorch.tracing import state
from popxl import Tensor, ops


def _checked_axis(op: str, t: Any, dim: int, start: Any, size: int) -> int:
    check_integers(op, None, dim=dim)
    check_integers(op, 1, size=size)
    if not -t.dim() <= dim < t.dim():
        raise Error(f"poptorch.{op} is given dim {dim} of a tensor of the shape {list(t.shape)}")
    if start.numel() != 1 or start.is_floating_point() or start.dtype is torch.bool:
        raise Error(f"`start` of poptorch.{op} must be one integer, not {start.dtype}{list(start.shape)}")
    return int(dim % t.dim())


def _window_shape(t: Any, axis: int, size: int) -> list[int]:
    return [*t.shape[:axis], size, *t.shape[axis + 1 :]]


def dynamic_slice(tensor: Any, dim: int, start: Any, size: int, step: int) -> Any:
    """Every `step`-th of the `size` elements of `dim` from `start` on, which is a tensor of one integer.

    Compiled, a window that overruns the axis wraps around, and one that starts outside it stops the call. In
    eager PyTorch it is a plain slice.
    """
    check_tensors("dynamic_slice", tensor=tensor, start=start)
    axis = _checked_axis("dynamic_slice", tensor, dim, start, size)
    check_integers("dynamic_slice", 1, step=step)
    leading = (slice(None),) * axis
    if not state.is_tracing():
        return tensor[(*leading, slice(int(start), int(start) + size, step))]

    def build(t: Tensor, index: Tensor) -> Tensor:
        return ops.dynamic_slice(t, index, [axis], [size], no_overlap=False)

    (window,) = state.built(build, [tensor, start], [(_window_shape(tensor, axis, size), tensor.dtype)])
    return window if step == 1 else window[(*leading, slice(None, None, step))]


def dynamic_update(input: Any, src: Any, dim: int, start: Any, size: int) -> Any:
    """A copy of `input` in which `src` replaces the `size` elements of `dim` from `start` on, wrapping around."""
    check_tensors("dynamic_update", input=input, src=src, start=start)
    if input.dim() != src.dim() or device_dtype(input) != device_dtype(src):
        raise Error(
            "`input` and `src` of poptorch.dynamic_update must have one rank and dtype, but are "
            f"{input.dtype}{list(input.shape)} and {src.dtype}{list(src.shape)}"
        )
    axis = _checked_axis("dynamic_update", input, dim, start, size)
    window, length = _window_shape(input, axis, size), input.shape[axis]
    if list(src.shape) != window or size > length:
        raise Error(
            f"poptorch.dynamic_update cannot put {list(src.shape)} in {size} elements of dim {dim} of "
            f"{list(input.shape)}"
        )
    if not state.is_tracing():
        if not 0 <= int(start) < length:
            raise Error(
                f"`start` of poptorch.dynamic_update must be from 0 to {length - 1}, not {int(start)}"
            )
        positions = (int(start) + torch.arange(size, device=input.device)) % length
        return input.index_copy(axis, positions, src.to(input.dtype))

    def build(t: Tensor, values: Tensor, index: Tensor) -> Tensor:
        return ops.dynamic_update(t, index, values, [axis], [size], no_overlap=False)

    return state.built(build, [input, src.to(input.dtype), start], [input])[0]
