"""Batch normalisation, and its running statistics."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np

import popxl
from popxl import ReplicaGrouping, Tensor, ops
from popxl.ops.utils import cast_if_needed, widened
from popxl.ops.var_updates import accumulate_moving_average_
from popxl_addons.dot_tree import DotTree
from popxl_addons.initializers import filled
from popxl_addons.layers._common import add_affine, from_torch, input_size
from popxl_addons.mode import is_training
from popxl_addons.module import Module
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.utils import WeightsDict

__all__ = ["BatchNorm", "trainable"]

Tree = TypeVar("Tree", bound="DotTree[Any]")

_STATISTICS = {"running_mean": 0, "running_var": 1}


def trainable(tree: Tree) -> Tree:
    """A tree of inputs, variables or factories without the running statistics, which have no gradient."""
    kept = {key: leaf for key, leaf in tree.to_dict().items() if key.rpartition(".")[2] not in _STATISTICS}
    return type(tree).from_dict(kept)


class BatchNorm(Module):
    """PyTorch's batch norm of `(N, C, ...)`, with float32 `running_mean` and `running_var`.

    In training it uses the batch's statistics, and each forward call moves the running ones towards them by
    `momentum`. Under `evaluating()` it uses the running ones. Each replica sees only its own batches.
    """

    def __init__(
        self, eps: float = 1e-5, momentum: float = 0.1, replica_grouping: ReplicaGrouping | None = None
    ) -> None:
        super().__init__()
        if not 0 <= momentum <= 1:
            raise ValueError(f"momentum must lie in [0, 1], but is {momentum}")
        self.eps, self.momentum, self.replica_grouping = eps, momentum, replica_grouping

    def build(self, x: Tensor) -> Tensor:
        """Apply the layer."""
        channels = input_size(self, x, 1)
        # The statistics take the parameters' dtype, and a variance soon overflows float16.
        weight, bias = map(widened, add_affine(self, channels, x.dtype, self.replica_grouping))
        running = [
            self.add_variable_input(
                name, filled((channels,), popxl.float32, value), None, is_training(), self.replica_grouping
            )
            for name, value in _STATISTICS.items()
        ]
        if not is_training():
            mean, var = (cast_if_needed(t.detach_(), weight.dtype) for t in running)
            return ops.batch_norm_inference(x, weight, bias, mean, var, self.eps)
        count = x.nelms // max(channels, 1)
        if count < 2:
            raise ValueError(
                f"BatchNorm needs several values per channel to train, but {x.name} is {x.shape}"
            )
        y, mean, var = ops.batch_norm_training(x, weight, bias, self.eps)
        with popxl.transforms.bookkeeping():
            unbiased = cast_if_needed(var, popxl.float32) * (count / (count - 1))
            for average, sample in zip(running, (mean, unbiased), strict=True):
                accumulate_moving_average_(average, sample, 1 - self.momentum)
        return y

    @staticmethod
    def torch_mapping(
        variables: NamedTensors, nn_layer: Any, dtype: popxl.dtype = popxl.float32
    ) -> WeightsDict:
        """The weights and statistics of a `torch.nn.BatchNorm1d`, `2d` or `3d`."""
        weights = from_torch(variables, nn_layer, dtype, weight=np.ravel, bias=np.ravel)
        weights.update(from_torch(variables, nn_layer, popxl.float32, **dict.fromkeys(_STATISTICS, np.ravel)))
        return weights
