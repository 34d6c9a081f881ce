"""A dense layer whose weight takes four bits an element."""

from __future__ import annotations

from typing import Any

import numpy as np

import popxl
from popxl import ReplicaGrouping, Tensor
from popxl.ops.utils import cast_if_needed
from popxl.utils import to_numpy
from popxl_addons.layers._common import add_filled, from_torch, input_size
from popxl_addons.layers.linear import Linear
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.ops.group_quantize_decompress import (
    group_quantize_compress_numpy,
    group_quantize_decompress,
    packed_shape,
)
from popxl_addons.utils import WeightsDict

__all__ = ["LinearGQ", "group_quantize_compress_numpy"]

_CODES, _SCALE, _OFFSET = "weight_compressed", "weight_decompression_scale", "weight_decompression_bias"


class LinearGQ(Linear):
    """`Linear` for inference, with a weight from `group_quantize_compress_numpy`.

    Groups of `group_size`, a multiple of 4, run along the outputs if `dim` is -1 or 1, and along the inputs if it is 0.
    """

    def __init__(
        self,
        out_features: int,
        bias: bool = True,
        replica_grouping: ReplicaGrouping | None = None,
        group_size: int = 0,
        dim: int = -1,
    ) -> None:
        super().__init__(out_features, bias, replica_grouping)
        if dim not in range(-2, 2):
            raise ValueError(f"dim must be an axis of the (in, out) weight, not {dim}")
        self.group_size, self.dim = group_size, dim

    def _add_weight(self, x: Tensor) -> Tensor:
        sizes = input_size(self, x, -1), self.out_features
        rows, (groups, words) = sizes[1 - self.dim % 2], packed_shape(sizes[self.dim], self.group_size)
        codes = add_filled(self, _CODES, (rows, groups, words), popxl.uint16, self.replica_grouping)
        scale, offset = (
            add_filled(self, name, (rows, groups, 1), x.dtype, self.replica_grouping)
            for name in (_SCALE, _OFFSET)
        )
        return cast_if_needed(
            group_quantize_decompress(codes, scale.detach_(), offset.detach_(), self.dim), x.dtype
        )

    @staticmethod
    def torch_mapping(
        variables: NamedTensors,
        nn_layer: Any,
        dtype: popxl.dtype = popxl.float32,
        group_size: int = 64,
        dim: int = -1,
    ) -> WeightsDict:
        """The weights of a `torch.nn.Linear`, compressed. `group_size` and `dim` must be the layer's."""
        codes, scale, offset = group_quantize_compress_numpy(nn_layer.weight.detach().T, group_size, dim)
        weights = from_torch(variables, nn_layer, dtype, bias=np.ravel)
        weights[variables[_CODES]] = codes
        weights[variables[_SCALE]] = to_numpy(scale, dtype)
        weights[variables[_OFFSET]] = to_numpy(offset, dtype)
        return weights
