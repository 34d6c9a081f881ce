"""Tensors with an axis whose length depends on data, such as `x[mask]`. They are held at their greatest length."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl.extending import check_indices
from popxl.importers.onnx.problems import UnsupportedNode
from popxl.importers.onnx.values import Value, along, sliced
from popxl.ops.composite import scalar

if TYPE_CHECKING:
    from popxl.importers.onnx.node import Node


@dataclasses.dataclass(frozen=True, eq=False)
class Padded:
    """The first `length` positions along an axis of `data`. What follows them is arbitrary.

    Attributes:
        length: An int32 scalar.
        origin: The node that made the length depend on data. It is at fault if that is never undone.
    """

    data: Tensor
    axis: int
    length: Tensor
    origin: UnsupportedNode

    @property
    def shape(self) -> tuple[int, ...]:
        """The greatest shape."""
        return self.data.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the elements."""
        return self.data.dtype.as_numpy()

    @property
    def bound(self) -> int:
        """The greatest length."""
        return self.shape[self.axis]

    def holding(self, data: Tensor, axis: int | None = None) -> Padded:
        """Other data with this length."""
        return dataclasses.replace(self, data=data, axis=self.axis if axis is None else axis)

    def filled(self, value: Any) -> Tensor:
        """The data, with one value for padding. No gradient reaches the padding, not even a NaN."""
        is_real = ops.less(along(ops.arange(self.bound), self.axis, self.data.rank), self.length)
        return ops.where(is_real, self.data, scalar(value, self.data))

    def refusal(self, reader: str) -> UnsupportedNode:
        """The fault, for when something needs a fixed shape."""
        return self.origin._replace(
            reason=f"{self.origin.reason}. Its length depends on data as far as {reader}"
        )


def checked_zero(node: Node, difference: Tensor) -> Tensor:
    """Zero. A run that uses it stops unless two lengths agree."""
    advice = f"The operands of {node.title} have lengths that depend on data, and must agree"
    return check_indices(difference, 1, what="a difference of lengths", advice=advice)


def pinned(node: Node, x: Padded, length: int) -> Tensor:
    """A tensor of a fixed shape. A run stops unless the data gives this length."""
    at = ops.arange(length) + checked_zero(node, x.length - length)
    return ops.gather(x.data, at, x.axis, zero_OOR=True)


def aligned(
    node: Node, operands: Sequence[Value], axes: Sequence[int | None]
) -> tuple[list[Value], Padded | None]:
    """Operands whose lengths agree along these axes, and one of them that is still padded, if any is.

    An operand of a fixed length settles it for the others. One whose axis is None takes no part.
    """
    pairs = [(x, axis) for x, axis in zip(operands, axes, strict=True) if axis is not None]
    padded = [x for x, _ in pairs if isinstance(x, Padded)]
    if fixed := [x.shape[axis] for x, axis in pairs if not isinstance(x, Padded)]:
        return [pinned(node, x, fixed[0]) if isinstance(x, Padded) else x for x in operands], None
    length, bound = padded[0].length, min(x.bound for x in padded)
    for other in padded:
        if other.length is not padded[0].length:
            length = length + checked_zero(node, other.length - length)

    def cut(x: Padded) -> Padded:
        return dataclasses.replace(
            x, data=x.data if x.bound == bound else sliced(x.data, x.axis, 0, bound), length=length
        )

    results = [cut(x) if isinstance(x, Padded) else x for x in operands]
    return results, next(x for x in results if isinstance(x, Padded))


def true_places(flags: Tensor) -> tuple[Tensor, Tensor]:
    """The positions of a vector's true elements, followed by zeros, and how many they are."""
    ones = ops.cast(flags, popxl.int32)
    ranks = ops.where(flags, ops.cumsum(ones, 0) - 1, scalar(-1, ones))
    zeros = ops.broadcast_to(scalar(0, ones), flags.shape)
    return ops.scatter_reduce(ops.arange(flags.nelms), ranks, "none", zeros, 0), ops.sum(ones)
