"""The embedding table."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

import popxl
from popxl import ReplicaGrouping, Tensor, ops
from popxl.extending import gather_ids
from popxl.utils import Array
from popxl_addons.initializers import truncated_normal
from popxl_addons.layers._common import checked_size, from_torch
from popxl_addons.module import Module
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.utils import WeightsDict

__all__ = ["Embedding"]

_ROW_MULTIPLE = 16


class Embedding(Module):
    """Looks up rows of a table, whose length is rounded up to a multiple of 16.

    Each group of `replica_grouping` holds one range of the rows. Subtract the group's entry of `offsets` from the
    indices, and sum the results across the groups: an index outside the group's range gives zeros, and no gradient.
    One outside the whole vocabulary stops the run.

    Attributes:
        weight: The table, once the layer is built.
    """

    weight: Tensor

    def __init__(
        self,
        dtype: popxl.dtype,
        vocab_size: int,
        hidden_size: int,
        axis: int = 0,
        replica_grouping: ReplicaGrouping | None = None,
    ) -> None:
        super().__init__()
        self.dtype, self.axis, self.replica_grouping = popxl.dtype.as_dtype(dtype), axis, replica_grouping
        self.vocab_size = checked_size(vocab_size, "vocab_size")
        self.hidden_size = checked_size(hidden_size, "hidden_size")
        self.n_shards = 1 if replica_grouping is None else replica_grouping.num_groups
        self.vocab_shard_size = self.get_vocab_shard_size(vocab_size, self.n_shards)
        self.offsets = self.get_offsets(vocab_size, self.n_shards)

    @staticmethod
    def get_vocab_shard_size(vocab_size: int, n_shards: int) -> int:
        """The number of rows in each shard."""
        return -(-vocab_size // (n_shards * _ROW_MULTIPLE)) * _ROW_MULTIPLE

    @staticmethod
    def get_offsets(vocab_size: int, n_shards: int) -> NDArray[np.int64]:
        """The first row of each shard."""
        return np.arange(n_shards, dtype=np.int64) * Embedding.get_vocab_shard_size(vocab_size, n_shards)

    def build(self, indices: Tensor) -> Tensor:
        """The rows at these indices."""
        data = truncated_normal((self.vocab_shard_size, self.hidden_size), self.dtype)
        self.weight = self.add_variable_input("weight", data, replica_grouping=self.replica_grouping)
        if self.axis not in (0, -2):  # the indices are no ids
            return ops.gather(self.weight, indices, self.axis, zero_OOR=self.n_shards > 1)
        # A bad id is too high for the first shard, or too low for the last.
        return gather_ids(self.weight, indices, self.axis, range(-self.offsets[-1], self.vocab_size))

    @staticmethod
    def torch_mapping(
        variables: NamedTensors, nn_layer: Any, dtype: popxl.dtype = popxl.float32
    ) -> WeightsDict:
        """The table of a `torch.nn.Embedding`, padded with zeros and cut into the shards."""
        shards = variables.weight.replica_grouping.num_groups

        def sharded(table: Array) -> Array:
            rows = Embedding.get_vocab_shard_size(len(table), shards)
            padded = np.pad(table, ((0, rows * shards - len(table)), (0, 0)))
            return padded.reshape(shards, rows, -1) if shards > 1 else padded

        return from_torch(variables, nn_layer, dtype, weight=sharded)
