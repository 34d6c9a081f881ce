"""How a parameter is spread over the replicas."""

from __future__ import annotations

import math
from typing import NamedTuple

import popxl
from popxl import ReplicaGrouping, Tensor
from popxl.extending import declared_shard_count
from popxl_addons.initial_values import deferred_init
from popxl_addons.initializers import filled
from popxl_addons.optimizers.settings import Shape
from popxl_addons.variable_factory import VariableFactory


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


class Layout(NamedTuple):
    """How a parameter is spread over the replicas.

    Attributes:
        shape: The shape of one group's value.
        dtype: Its dtype.
        replica_grouping: Each group holds its own part of the model's parameter, as in tensor parallelism.
        shards: Into how many flat runs a group's value is cut among its members.
        independent: Each group's value is a parameter of its own instead, so norms do not span the groups.
    """

    shape: Shape
    dtype: popxl.dtype
    replica_grouping: ReplicaGrouping
    shards: int
    independent: bool = False

    @classmethod
    def of(cls, source: Tensor | VariableFactory, grouping: ReplicaGrouping | None) -> Layout:
        """The layout of a tensor, or of the variables that a factory makes."""
        grouping = grouping or getattr(source, "replica_grouping", None)
        if grouping is None:
            grouping = (source.ir if isinstance(source, Tensor) else popxl.gir()).replica_grouping()
        if not source.meta_shape:
            return cls(tuple(source.shape), source.dtype, grouping, 1)
        if isinstance(source, VariableFactory):
            return cls(source.meta_shape, source.dtype, grouping, source.shard_over)
        size, members = math.prod(source.meta_shape), grouping.group_size
        fitting = [n for n in _divisors(members) if (-(-size // n),) == tuple(source.shape)]
        if not fitting:
            raise ValueError(
                f"groups of {members} replicas cannot hold {source.meta_shape} in shards of {source.shape}. "
                "Give the grouping that it is sharded over"
            )
        shards = declared_shard_count(source) if len(fitting) > 1 else fitting[0]
        if shards is None or shards not in fitting:
            raise ValueError(
                f"{source.name} may be one of {' or '.join(map(str, fitting))} shards of {source.meta_shape}. "
                "Make the optimiser from the shard that replica_sharded_variable or remote_load gave, or from a "
                "VariableFactory with its shard_over, and give this tensor to `step` in `parameters`"
            )
        return cls(tuple(source.meta_shape), source.dtype, grouping, shards)

    def held_in(self, weight: popxl.TensorSpec) -> Layout:
        """The layout of a stand-in. A whole variable that is loaded from a sharded buffer arrives as a shard."""
        size, members = math.prod(self.shape), self.replica_grouping.group_size
        length = math.prod(weight.shape)
        if weight.meta_shape and self.shards == 1:
            enough = [n for n in _divisors(members) if n * length >= size] or [members]
            return self._replace(shards=enough[0])
        if self.shards > 1 and not weight.meta_shape and length == size > 1:
            return self._replace(shards=1)
        return self

    def filled(self, name: str, dtype: popxl.dtype, value: float = 0) -> VariableFactory:
        """State that is spread as the parameter is. It takes no memory until a session needs it."""
        with deferred_init():
            return VariableFactory(
                filled(self.shape, dtype, value), dtype, name, True, self.replica_grouping, self.shards
            )

    @property
    def shard_grouping(self) -> ReplicaGrouping:
        """The replicas that hold one group's value between them."""
        return popxl.gir().replica_grouping(self.replica_grouping.const_rg.stride, self.shards)

    @property
    def spread(self) -> tuple[ReplicaGrouping, ...]:
        """Summing over each of these in turn counts every element of the model's parameter once."""
        groupings = [self.shard_grouping] if self.shards > 1 else []
        if self.replica_grouping.num_groups > 1 and not self.independent:
            groupings += _across(self.replica_grouping)
        return tuple(groupings)


def _across(grouping: ReplicaGrouping) -> list[ReplicaGrouping]:
    """Summing over each of these in turn takes one member of every group."""
    if (transposed := grouping.transpose()).is_const or not grouping.is_const:
        return [transposed]
    ir, stride = popxl.gir(), grouping.const_rg.stride  # a collective needs a constant stride
    return [ir.replica_grouping(1, stride), ir.replica_grouping(stride * grouping.group_size)]
