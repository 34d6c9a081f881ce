"""The two-dimensional convolution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

import popxl
from popxl import ReplicaGrouping, Tensor, ops
from popxl.ops.checks import check_choice, check_convolution_hints
from popxl.ops.conv import PadType
from popxl_addons.initializers import truncated_normal
from popxl_addons.layers._common import add_filled, checked_size, from_torch, input_size
from popxl_addons.module import Module
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.utils import WeightsDict

__all__ = ["Conv2D"]


def _per_axis(value: int | Sequence[int], count: int) -> tuple[int, ...]:
    """An int stands for every entry, and a height and width for both ends of those axes."""
    values = tuple(value) if isinstance(value, Sequence) else (value,) * count
    return values * 2 if 2 * len(values) == count == 4 else values


class Conv2D(Module):
    """`ops.conv` of `(N, C, H, W)`, with a `weight` as PyTorch has it and a `bias` of `(1, out_channels, 1, 1)`.

    `paddings` is `(top, left, bottom, right)`, `(height, width)` or, like the other sizes, one int. It may also
    be a `pad_type` of `ops.conv`, such as `"same_upper"`.
    """

    def __init__(
        self,
        out_channels: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] = (1, 1),
        paddings: int | Sequence[int] | PadType = (0, 0, 0, 0),
        dilations: int | Sequence[int] = (1, 1),
        groups: int = 1,
        bias: bool = True,
        available_memory_proportions: Sequence[float] | None = None,
        partials_types: Sequence[str] | None = None,
        enable_conv_dithering: Sequence[int] | None = None,
        replica_grouping: ReplicaGrouping | None = None,
    ) -> None:
        super().__init__()
        self.out_channels = checked_size(out_channels, "out_channels")
        self.groups = checked_size(groups, "groups")
        self.kernel_size = tuple(checked_size(size, "kernel_size") for size in _per_axis(kernel_size, 2))
        self.strides, self.dilations = _per_axis(strides, 2), _per_axis(dilations, 2)
        self.pad_type: PadType = "not_set"
        if isinstance(paddings, str):
            check_choice(paddings, get_args(PadType), "paddings")
            self.pad_type, paddings = paddings, 0
        self.paddings = _per_axis(paddings, 4)
        self.bias, self.replica_grouping = bias, replica_grouping
        check_convolution_hints(available_memory_proportions, partials_types)
        self.available_memory_proportions = available_memory_proportions
        self.partials_types, self.enable_conv_dithering = partials_types, enable_conv_dithering

    def build(self, x: Tensor) -> Tensor:
        """Apply the layer."""
        channels = input_size(self, x, 1, rank=4)
        if channels % self.groups:
            raise ValueError(f"the {channels} channels of {x.name} do not divide into {self.groups} groups")
        data = truncated_normal((self.out_channels, channels // self.groups, *self.kernel_size), x.dtype)
        y = ops.conv(
            x,
            self.add_variable_input("weight", data, replica_grouping=self.replica_grouping),
            self.strides,
            self.paddings,
            self.dilations,
            self.groups,
            self.pad_type,
            available_memory_proportions=self.available_memory_proportions,
            partials_types=self.partials_types,
            enable_conv_dithering=self.enable_conv_dithering,
        )
        if not self.bias:
            return y
        return y + add_filled(self, "bias", (1, self.out_channels, 1, 1), x.dtype, self.replica_grouping)

    @staticmethod
    def torch_mapping(
        variables: NamedTensors, nn_layer: Any, dtype: popxl.dtype = popxl.float32
    ) -> WeightsDict:
        """The weights of a `torch.nn.Conv2d`."""
        return from_torch(
            variables, nn_layer, dtype, weight=np.asarray, bias=lambda b: b.reshape(1, -1, 1, 1)
        )
