"""Rearranges the axes of a tensor or an array. Where nothing would change, no op is added."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar, cast

from popxl.tensor import Tensor
from popxl.utils import Array

X = TypeVar("X", bound=Tensor | Array)


def reshaped(x: X, shape: Iterable[int]) -> X:
    """As `np.reshape`."""
    sizes = tuple(shape)
    return x if sizes == x.shape else cast(X, x.reshape(sizes))


def permuted(x: X, order: Iterable[int]) -> X:
    """As `np.transpose`."""
    axes = tuple(order)
    return x if axes == tuple(range(len(x.shape))) else cast(X, x.transpose(axes))


def moved(x: X, source: int, destination: int) -> X:
    """As `np.moveaxis`."""
    order = list(range(len(x.shape)))
    for axis in (source, destination):
        if not -len(order) <= axis < len(order):
            raise ValueError(f"axis {axis} is out of range for rank {len(order)}")
    order.insert(destination % len(order), order.pop(source))
    return permuted(x, order)
