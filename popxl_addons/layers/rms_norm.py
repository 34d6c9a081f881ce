"""Root-mean-square normalisation."""

from __future__ import annotations

from typing import Any

import numpy as np

import popxl
from popxl import ReplicaGrouping, Tensor, ops
from popxl_addons.layers._common import add_filled, from_torch, input_size
from popxl_addons.module import Module
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.utils import WeightsDict

__all__ = ["RMSNorm"]


class RMSNorm(Module):
    """Divides by the root mean square of the last axis, at any rank, and multiplies by a `weight`."""

    def __init__(self, eps: float = 1e-5, replica_grouping: ReplicaGrouping | None = None) -> None:
        super().__init__()
        self.eps, self.replica_grouping = eps, replica_grouping

    def build(self, x: Tensor) -> Tensor:
        """Apply the layer."""
        weight = add_filled(self, "weight", (input_size(self, x, -1),), x.dtype, self.replica_grouping, 1)
        return ops.rms_norm(x, weight, self.eps)

    @staticmethod
    def torch_mapping(
        variables: NamedTensors, nn_layer: Any, dtype: popxl.dtype = popxl.float32
    ) -> WeightsDict:
        """The weight of a `torch.nn.RMSNorm`."""
        return from_torch(variables, nn_layer, dtype, weight=np.ravel)
