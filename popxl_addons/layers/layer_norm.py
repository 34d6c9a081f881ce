"""Layer normalisation."""

from __future__ import annotations

from typing import Any

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl_addons.layers._common import add_affine, from_torch, input_size
from popxl_addons.module import Module
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.utils import WeightsDict

__all__ = ["LayerNorm"]


class LayerNorm(Module):
    """Normalises each row of a matrix, then applies a `weight` and a `bias` per column."""

    def build(self, x: Tensor, eps: float = 1e-5) -> Tensor:
        """Apply the layer."""
        size = input_size(self, x, -1, rank=2)
        return ops.layer_norm(x, *add_affine(self, size, x.dtype), eps)

    @staticmethod
    def torch_mapping(
        variables: NamedTensors, nn_layer: Any, dtype: popxl.dtype = popxl.float32
    ) -> WeightsDict:
        """The weights of a `torch.nn.LayerNorm` or `GroupNorm`, flattened."""
        return from_torch(variables, nn_layer, dtype, weight=np.ravel, bias=np.ravel)
