"""What several layers share."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import popxl
from popxl import ReplicaGrouping, Tensor
from popxl.extending import not_a_tensor, spilled
from popxl.utils import to_numpy
from popxl_addons.initializers import filled
from popxl_addons.module import Module
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.utils import WeightsDict


def checked_size(value: Any, name: str) -> int:
    """A positive int."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return int(value)


def input_size(layer: Module, x: Tensor, axis: int, rank: int | None = None) -> int:
    """The size of one axis of a layer's input, which must hold floats, and have the `rank` if there is one."""
    title = type(layer).__name__
    if not isinstance(x, Tensor):
        raise not_a_tensor(f"{title} needs a tensor", x)
    if not x.dtype.is_floating_point:
        raise TypeError(f"{title} needs floats, but {x.name} is {x.dtype.name}. ops.cast converts it")
    if rank not in (None, x.rank):
        raise ValueError(f"{title} needs an input of rank {rank}, but {x.name} has the shape {x.shape}")
    if not -x.rank <= axis < x.rank:
        raise ValueError(f"{title} needs an input with an axis {axis}, but {x.name} has the shape {x.shape}")
    return x.shape[axis]


def add_filled(
    layer: Module,
    name: str,
    shape: tuple[int, ...],
    dtype: popxl.dtype,
    grouping: ReplicaGrouping | None,
    value: float = 0,
) -> Tensor:
    """A parameter that starts with one value throughout."""
    return layer.add_variable_input(name, filled(shape, dtype, value), replica_grouping=grouping)


def add_affine(
    layer: Module, size: int, dtype: popxl.dtype, grouping: ReplicaGrouping | None = None
) -> tuple[Tensor, Tensor]:
    """A norm's `weight` of ones and `bias` of zeros."""
    weight = add_filled(layer, "weight", (size,), dtype, grouping, 1)
    return weight, add_filled(layer, "bias", (size,), dtype, grouping)


def from_torch(
    variables: NamedTensors, nn_layer: Any, dtype: popxl.dtype, **arrange: Callable[[Any], Any]
) -> WeightsDict:
    """For each name, `arrange` applied to the PyTorch layer's tensor. Both layers must have it, or neither."""
    weights = WeightsDict()
    for name, arranged in arrange.items():
        source = getattr(nn_layer, name, None)
        if (source is None) == (name in variables):
            lacking = "the PyTorch layer" if source is None else "this layer"
            raise ValueError(f"the layers do not match: {lacking} has no {name}")
        if source is not None:
            weights[variables[name]] = spilled(arranged(to_numpy(source.detach(), dtype, copy=False)))
    return weights
