"""One parameter, as hooks and update rules see it during a step."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import popxl
from popxl import ReplicaGrouping, Tensor, ops
from popxl.extending import declared_shard_count
from popxl.ops.collectives import replicated_all_reduce
from popxl.ops.utils import cast_if_needed, widened_to_float
from popxl_addons._shared import abridged, place_of
from popxl_addons.dot_tree import Named, flattened
from popxl_addons.initial_values import deferred_init
from popxl_addons.initializers import filled
from popxl_addons.optimizers.settings import Number, Shape, times
from popxl_addons.variable_factory import VariableFactory


def tensors_of(named: Named, names: Collection[str], what: str) -> dict[str, Tensor]:
    """The tensors of these names, which must be in the current graph."""
    flat = flattened(named, what)
    if missing := [name for name in names if name not in flat]:
        raise ValueError(f"`{what}` lacks {abridged(missing)}. It has {abridged(flat) or 'nothing'}")
    tensors = {name: flat[name] for name in names}
    for name, t in tensors.items():
        if not isinstance(t, Tensor):
            raise TypeError(f"`{what}` must hold tensors, but {name} is a {type(t).__name__}")
        if t.graph is not popxl.gcg():
            raise ValueError(
                f"{name} is not in the current graph. Pass `{what}` to the step as tensors of this graph"
            )
    return tensors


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

    def held_in(self, weight: Tensor) -> Layout:
        """The layout of a stand-in. A whole variable that is loaded from a sharded buffer arrives as a shard."""
        size, members = math.prod(self.shape), self.replica_grouping.group_size
        if weight.meta_shape and self.shards == 1:
            enough = [n for n in _divisors(members) if n * weight.nelms >= size] or [members]
            return self._replace(shards=enough[0])
        if self.shards > 1 and not weight.meta_shape and weight.nelms == size > 1:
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


def scalar_factory(name: str, value: float, dtype: popxl.dtype = popxl.float32) -> VariableFactory:
    """A number that every replica holds."""
    return VariableFactory(filled((), dtype, value), dtype, name, True)


def sharded_state(factory: VariableFactory, name: str, value: float) -> tuple[Tensor, Tensor]:
    """A variable for a sharded factory of `Layout.filled` that stays on the chip, and this replica's shard of it."""
    grouping, shape = factory.replica_grouping, factory.meta_shape or ()
    data = filled((grouping.num_groups, *shape) if grouping.num_groups > 1 else shape, factory.dtype, value)
    return popxl.replica_sharded_variable(
        data, factory.dtype, name, replica_grouping=grouping, shard_over=factory.shard_over
    )


def summed_over(t: Tensor, groupings: Sequence[ReplicaGrouping]) -> Tensor:
    """The sum over each grouping in turn."""
    for grouping in groupings:
        t = replicated_all_reduce(t, "add", grouping)
    return t


def on_ipu(t: Tensor, ipu: int) -> Tensor:
    """`t`, or a copy if it is on another IPU."""
    with popxl.ipu(ipu):
        return t if place_of(t)[0] == ipu else ops.ipu_copy(t, ipu)


def total_on(ipu: int, terms: Sequence[tuple[Tensor, int]]) -> Tensor:
    """The sum of scalars, each given with its IPU. Only one number leaves each of the other IPUs."""

    def total(scalars: list[Tensor], where: int) -> Tensor:
        with popxl.ipu(where):
            return on_ipu(scalars[0] if len(scalars) == 1 else ops.sum(ops.stack(scalars)), ipu)

    by_ipu: dict[int, list[Tensor]] = {}
    for t, where in terms:
        by_ipu.setdefault(where, []).append(t)
    return total([total(scalars, where) for where, scalars in by_ipu.items()], ipu)


def scalar_on(t: Tensor, ipu: int, dtype: popxl.dtype) -> Tensor:
    """A tensor of one element, as a scalar of this dtype on this IPU."""
    with popxl.ipu(ipu):  # an op here also fixes the IPU of a tensor that has none
        return ops.cast(on_ipu(t, ipu), dtype).reshape_(())


class Parameter:
    """A weight and its gradient. Ops on them belong inside `with popxl.ipu(parameter.ipu):`.

    Attributes:
        name: The dotted name.
        weight: The tensor that the step overwrites. For an update rule, that is the master if there is one.
        layout: How it is spread over the replicas.
        ipu: The IPU that holds it.
    """

    def __init__(
        self,
        name: str,
        weight: Tensor,
        grad: Tensor,
        layout: Layout,
        ipu: int,
        scalars: Callable[..., Tensor],
    ) -> None:
        self.name, self.weight, self.layout, self.ipu = name, weight, layout, ipu
        self._scalars = scalars  # `scalar_on`, cached for all parameters of the step
        self._dtype = weight.dtype.compute_dtype
        self.grad = on_ipu(grad, ipu)

    @property
    def grad(self) -> Tensor:
        """The gradient so far, free of loss scaling, in at least float32. A hook may assign to it."""
        with popxl.ipu(self.ipu):
            self.grad = times(cast_if_needed(self._grad, self._dtype), self._factor)
        return self._grad

    @grad.setter
    def grad(self, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            raise TypeError(f"the gradient of {self.name} must be a tensor, not {value!r}")
        self._grad = value
        self._factor: Number = 1.0

    def scale_grad(self, factor: Number) -> None:
        """Multiply the gradient when it is next read, so that no float32 copy waits in memory till then."""
        with popxl.ipu(self.ipu):
            factor = self.local(factor)
            if isinstance(factor, Tensor):
                self._factor = times(factor, self._factor)
            elif factor != 1:
                self._factor = self._factor * factor

    def local(self, setting: Any) -> Any:
        """A setting, fit to combine with `grad`: a tensor comes back as a scalar of its dtype, on its IPU."""
        return self._scalars(setting, self.ipu, self._dtype) if isinstance(setting, Tensor) else setting

    def local_grad_square(self) -> Tensor:
        """The float32 sum of the squares of this replica's part of the gradient."""
        with popxl.ipu(self.ipu):
            total = ops.sumsquare(cast_if_needed(self._grad, self._dtype))
            return cast_if_needed(times(total, self._factor * self._factor), popxl.float32)

    def local_overflows(self) -> Tensor:
        """The float32 count of the infinities and NaNs in this replica's part of the gradient, as it was given."""
        with popxl.ipu(self.ipu):
            return ops.sum(ops.cast(ops.logical_not(ops.isfinite(self._grad)), popxl.float32))

    def squared_norm(self, t: Tensor) -> Tensor:
        """The sum of the squares of a tensor that is spread as the weight is, over all of its parts."""
        return summed_over(ops.sumsquare(widened_to_float(t)), self.layout.spread)


# Runs once in each step, before any update. It changes the parameters' `grad`.
Hook: TypeAlias = Callable[[Sequence[Parameter]], None]
