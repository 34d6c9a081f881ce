"""Layer normalisation for tensor parallelism."""

from __future__ import annotations

from popxl import ReplicaGrouping, Tensor
from popxl_addons._shared import group_or_all
from popxl_addons.layers._common import add_affine, input_size
from popxl_addons.module import Module
from popxl_addons.ops.layer_norm_distributed import layer_norm_distributed

__all__ = ["LayerNormDistributed"]


class LayerNormDistributed(Module):
    """`LayerNorm` of rows whose columns are split among the members of each group (by default, all replicas).

    Each member has the `weight` and `bias` of its own columns.
    """

    def __init__(self, replica_grouping: ReplicaGrouping | None = None) -> None:
        super().__init__()
        self.replica_grouping = replica_grouping

    def build(self, x: Tensor, eps: float = 1e-5) -> Tensor:
        """Apply the layer."""
        size, group = input_size(self, x, -1, rank=2), group_or_all(self.replica_grouping)
        return layer_norm_distributed(x, *add_affine(self, size, x.dtype, group.transpose()), eps, group)
