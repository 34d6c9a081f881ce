"""Group normalisation."""

from __future__ import annotations

from popxl import ReplicaGrouping, Tensor, ops
from popxl_addons.layers._common import add_affine, checked_size, input_size
from popxl_addons.layers.layer_norm import LayerNorm
from popxl_addons.module import Module

__all__ = ["GroupNorm"]


class GroupNorm(Module):
    """Normalises each sample of `(N, C, ...)` within groups of channels, with a `weight` and `bias` per channel."""

    def __init__(
        self,
        num_groups: int,
        replica_grouping: ReplicaGrouping | None = None,
        eps: float = 1e-5,
        cache: bool = False,
    ) -> None:
        super().__init__(cache)
        self.num_groups = checked_size(num_groups, "num_groups")
        self.replica_grouping, self.eps = replica_grouping, eps

    def build(self, x: Tensor) -> Tensor:
        """Apply the layer."""
        weight, bias = add_affine(self, input_size(self, x, 1), x.dtype, self.replica_grouping)
        return ops.group_norm(x, weight, bias, self.num_groups, self.eps)

    torch_mapping = staticmethod(LayerNorm.torch_mapping)
