"""Trees of tensors and of host arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from popxl import Tensor
from popxl_addons.dot_tree import DotTree

__all__ = ["NamedTensorData", "NamedTensors"]


class NamedTensors(DotTree[Tensor]):
    """A tree of tensors."""

    _tensor_hint = "Pick one by its name, or go through its `tensors`"

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The leaves, sorted by `Tensor.name` (not by key)."""
        return tuple(sorted(self.values_flat(), key=lambda t: t.name))

    @property
    def named_tensors(self) -> dict[str, Tensor]:
        """The leaves by dotted name."""
        return self.to_dict()

    def remap(self, mapping: Mapping[Tensor, Tensor]) -> NamedTensors:
        """A copy with each leaf replaced by its entry in `mapping`."""
        return self.map(mapping.__getitem__)


class NamedTensorData(DotTree[Any]):
    """A tree of host arrays."""
