"""One parameter, as hooks and update rules see it during a step."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import popxl
from popxl import ReplicaGrouping, Tensor, ops
from popxl.ops import collectives
from popxl.ops.collectives import CollectiveOps, replicated_all_reduce
from popxl.ops.utils import cast_if_needed, widened_to_float
from popxl_addons._shared import abridged, place_of
from popxl_addons.dot_tree import Named, flattened
from popxl_addons.initializers import filled
from popxl_addons.optimizers.chunks import Chunk, chunk_size, for_each_chunk
from popxl_addons.optimizers.layout import Layout
from popxl_addons.optimizers.settings import Number, times
from popxl_addons.optimizers.storage import Storage, padded
from popxl_addons.variable_factory import VariableFactory


def storages_of(named: Named, names: Collection[str], what: str) -> dict[str, Storage]:
    """Where the tensors of these names are. Those on the chip must be in the current graph."""
    flat = flattened(named, what)
    if missing := [name for name in names if name not in flat]:
        raise ValueError(f"`{what}` lacks {abridged(missing)}. It has {abridged(flat) or 'nothing'}")
    found = {}
    for name in names:
        if not isinstance(t := flat[name], Tensor | Storage):
            raise TypeError(f"`{what}` must hold tensors, but {name} is a {type(t).__name__}")
        storage = found[name] = Storage(t) if isinstance(t, Tensor) else t
        if isinstance(storage.held, Tensor) and storage.held.graph is not popxl.gcg():
            raise ValueError(
                f"{name} is not in the current graph. Pass `{what}` to the step as tensors of this graph"
            )
    return found


def scalar_factory(name: str, value: float, dtype: popxl.dtype = popxl.float32) -> VariableFactory:
    """A number that every replica holds."""
    return VariableFactory(filled((), dtype, value), dtype, name, True)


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
        ipu: The IPU that holds it.
        cut: The replicas that each update a shard of it, if the optimiser arranges that.
        bound: If it is offloaded, how many elements to work on at a time.
    """

    def __init__(
        self,
        name: str,
        weight: Storage,
        grad: Storage,
        layout: Layout,
        ipu: int,
        scalars: Callable[..., Tensor],
        cut: ReplicaGrouping | None = None,
        bound: int | None = None,
    ) -> None:
        self.name, self.ipu, self.cut, self.bound = name, ipu, cut, bound
        self._weight, self._grad, self._layout = weight, grad, layout
        self._scalars = scalars  # `scalar_on`, cached for all parameters of the step
        self._dtype = weight.spec.dtype.compute_dtype
        self._factor: Number = 1.0
        # What `map_elements` has put off, each with the factor that comes before it.
        self._pending: tuple[tuple[Number, Callable[[Parameter], Tensor]], ...] = ()
        self._norms: Callable[[Tensor], Tensor] | None = None
        if grad.is_at_hand:
            self.grad = on_ipu(grad.read(), ipu)

    @property
    def layout(self) -> Layout:
        """How `weight` and `grad` are spread over the replicas."""
        return self._layout._replace(shards=shards.group_size) if (shards := self._shards) else self._layout

    @property
    def weight(self) -> Tensor:
        """The weight, or its shard once the gradient is one. For an update rule, it is the master if there is one."""
        with popxl.ipu(self.ipu):
            return self._weight.read(self._shards)

    @weight.setter
    def weight(self, value: Tensor) -> None:
        self._weight = Storage(value, self._shards)

    @property
    def grad(self) -> Tensor:
        """The gradient so far, free of loss scaling, in at least float32. A hook may assign to it."""
        with popxl.ipu(self.ipu):
            self._catch_up()
            self.grad = value = times(cast_if_needed(self._unscaled(), self._dtype), self._factor)
        return value

    @grad.setter
    def grad(self, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            raise TypeError(f"the gradient of {self.name} must be a tensor, not {value!r}")
        is_shard = value.nelms < math.prod(self._layout.shape)
        self._grad, self._factor, self._pending = Storage(value, self.cut if is_shard else None), 1.0, ()

    @property
    def storages(self) -> tuple[Storage, Storage]:
        """Where the weight is, and the gradient without the changes that wait until it is read."""
        return self._weight, self._grad

    def scale_grad(self, factor: Number) -> None:
        """Multiply the gradient when it is next read, so that no float32 copy waits in memory till then."""
        with popxl.ipu(self.ipu):
            factor = self.local(factor)
            if isinstance(factor, Tensor):
                self._factor = times(factor, self._factor)
            elif factor != 1:
                self._factor = self._factor * factor

    def map_elements(self, function: Callable[[Parameter], Tensor]) -> None:
        """Replace the gradient with an elementwise function. If offloaded, each chunk gets it when it is read."""
        self._pending, self._factor = (*self._pending, (self._factor, function)), 1.0
        if self.bound is None:
            self._catch_up()

    def reduce_grad(self, op: CollectiveOps) -> None:
        """Reduce the gradient over the replicas that hold the same weight. With shards, each keeps its own."""
        layout, spec = self._layout, self._grad.spec
        if spec.shape != layout.shape:
            raise ValueError(
                f"reducing {self.name} needs its whole gradient, {layout.shape}, not {spec.shape}"
            )
        group, shards = layout.replica_grouping, self.cut.group_size if self.cut else layout.shards
        if group.group_size == 1:
            return

        def reduced(p: Parameter) -> Tensor:
            if shards == group.group_size:
                return collectives.replicated_reduce_scatter(p.grad, op, group, True)
            whole = replicated_all_reduce(p.grad, op, group)
            if shards == 1:
                return whole
            return collectives.replica_sharded_slice(whole, self.cut or layout.shard_grouping)

        length = math.ceil(math.prod(layout.shape) / shards)
        size = chunk_size(length, shards, self.bound) if self.bound else length
        with popxl.ipu(self.ipu):
            if shards == 1 and (size < length or spec.dtype is not self._dtype or not self._grad.is_at_hand):
                self.map_elements(reduced)  # the result would be a whole float32 copy
            elif size == length:
                self.grad = reduced(self)
            else:
                self._catch_up()
                rows = padded(self._unscaled(), shards * length)
                own = ops.init((length,), self._dtype, f"{self.name}_grad", "undef", layout.shape)
                for_each_chunk(
                    length, size, lambda chunk: chunk.put(own, reduced(self._alone(chunk.take(rows, shards))))
                )
                self.grad = popxl.editing.set_role(own, "gradients")

    def local(self, setting: Any) -> Any:
        """A setting, fit to combine with `grad`: a tensor comes back as a scalar of its dtype, on its IPU."""
        return self._scalars(setting, self.ipu, self._dtype) if isinstance(setting, Tensor) else setting

    def local_grad_square(self) -> Tensor:
        """The float32 sum of the squares of this replica's part of the gradient."""
        with popxl.ipu(self.ipu):
            total = self._total(lambda t: ops.sumsquare(cast_if_needed(t, self._dtype)), self._dtype)
            return cast_if_needed(times(total, self._factor * self._factor), popxl.float32)

    def local_overflows(self) -> Tensor:
        """The float32 count of the infinities and NaNs in this replica's part of the gradient, as it was given."""
        with popxl.ipu(self.ipu):
            return self._total(
                lambda t: ops.sum(ops.cast(ops.logical_not(ops.isfinite(t)), popxl.float32)), popxl.float32
            )

    def squared_norm(self, t: Tensor) -> Tensor:
        """The sum of the squares of a tensor that is spread as the weight is, over all of its parts."""
        if self._norms is not None:
            return self._norms(t)
        return summed_over(ops.sumsquare(widened_to_float(t)), self.layout.spread)

    @property
    def update_layout(self) -> Layout:
        """The layout that the update rule sees."""
        return self._layout._replace(shards=self.cut.group_size) if self.cut else self._layout

    def part(
        self, weight: Tensor, grad: Tensor, norms: Callable[[Tensor], Tensor] | None = None
    ) -> Parameter:
        """The parameter for the same elements of both `storages`. `norms` replaces its `squared_norm`."""
        part = copy.copy(self)
        part._weight, part._grad, part._norms = Storage(weight), Storage(grad), norms
        part._layout, part.cut, part.bound = self.update_layout, None, None
        if self.bound is not None:
            part._scalars = scalar_on  # what a loop makes is gone after it, so it must not be cached
        part._catch_up()
        return part

    @property
    def _shards(self) -> ReplicaGrouping | None:
        return self.cut if self._grad.shards else None

    def _unscaled(self) -> Tensor:
        return self._grad.read(self._shards)

    def _alone(self, grad: Tensor) -> Parameter:
        """A part whose weight is not read."""
        return self.part(grad, grad)

    def _catch_up(self) -> None:
        """Apply the functions that were put off."""
        pending, last, self._pending = self._pending, self._factor, ()
        for self._factor, function in pending:
            with popxl.ipu(self.ipu):
                self.grad = function(self)
        self._factor = last

    def _total(self, term: Callable[[Tensor], Tensor], dtype: popxl.dtype) -> Tensor:
        """The sum of a scalar over the chunks of the gradient, without its last factor."""
        grad = self._unscaled()
        weight = self.weight if self._pending else grad
        size = chunk_size(grad.nelms, 1, self.bound) if self.bound else grad.nelms
        if size == grad.nelms:
            return term(self.part(weight, grad)._unscaled())
        total = ops.init((), dtype)

        def add(chunk: Chunk) -> None:
            own = chunk.take(grad)
            ops.add_(total, term(self.part(chunk.take(weight) if self._pending else own, own)._unscaled()))

        for_each_chunk(grad.nelms, size, add)
        return total


# Runs once in each step, before any update. It changes the parameters' `grad`.
Hook: TypeAlias = Callable[[Sequence[Parameter]], None]
