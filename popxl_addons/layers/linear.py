"""The dense layer."""

from __future__ import annotations

from typing import Any

import numpy as np

import popxl
from popxl import ReplicaGrouping, Tensor
from popxl_addons.initializers import truncated_normal
from popxl_addons.layers._common import add_filled, checked_size, from_torch, input_size
from popxl_addons.module import Module
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.utils import WeightsDict

__all__ = ["Linear"]


class Linear(Module):
    """`x @ weight + bias` over the last axis. The weight is `(in, out)`, the transpose of PyTorch's."""

    def __init__(
        self, out_features: int, bias: bool = True, replica_grouping: ReplicaGrouping | None = None
    ) -> None:
        super().__init__()
        self.out_features = checked_size(out_features, "out_features")
        self.bias, self.replica_grouping = bias, replica_grouping

    def build(self, x: Tensor) -> Tensor:
        """Apply the layer."""
        return self._biased(x @ self._add_weight(x))

    def _add_weight(self, x: Tensor) -> Tensor:
        data = truncated_normal((input_size(self, x, -1), self.out_features), x.dtype)
        return self.add_variable_input("weight", data, replica_grouping=self.replica_grouping)

    def _biased(self, y: Tensor) -> Tensor:
        if not self.bias:
            return y
        return y + add_filled(self, "bias", (self.out_features,), y.dtype, self.replica_grouping)

    @staticmethod
    def torch_mapping(
        variables: NamedTensors, nn_layer: Any, dtype: popxl.dtype = popxl.float32
    ) -> WeightsDict:
        """The weights of a `torch.nn.Linear`, for `Session.write_variables_data`."""
        return from_torch(variables, nn_layer, dtype, weight=np.transpose, bias=np.ravel)
