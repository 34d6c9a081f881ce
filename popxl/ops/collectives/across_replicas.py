"""Collectives among the replicas of each group. A replica's rank is its place in its group."""

from __future__ import annotations

import math
import numbers
from typing import Any, Literal, get_args

from popxl import ops
from popxl._base.arguments import Shape
from popxl._ir import Family, ReplicaGrouping, Tensor, TensorSpec
from popxl._ir.context import get_ir
from popxl._ir.naming import its_operand
from popxl.errors import ShapeError
from popxl.ops.checks import check_axis, check_choice
from popxl.ops.collectives.collectives import CollectiveOps, check_reduction, reduce_rows, reduction_gradient
from popxl.ops.collectives.primitives import all_gather_rows, all_to_all_rows, replication_index
from popxl.ops.composite import overwriting, scalar
from popxl.ops.define import Result, op
from popxl.ops.indexing import iota_along, with_axis, with_size
from popxl.ops.slices import embed
from popxl.ops.utils import cast_if_needed, widened, widened_for_mean

OutputShape = Literal["new_axis", "concat", "meta_shape", "auto"]

# Up to this many elements in a whole group, each member reduces them all, which saves one of two exchanges.
_GATHERED_ELEMENTS = 4096
# An exchange's work grows with the square of its group, so a larger group is reduced in levels.
_LARGEST_FLAT_GROUP, _LEVEL_SIZE = 256, 16


def checked_group(group: Any) -> ReplicaGrouping:
    """A grouping that a collective can use. None stands for all replicas."""
    ir = get_ir()
    if group is None:
        return ir.replica_grouping()
    if not isinstance(group, ReplicaGrouping):
        raise TypeError(f"`group` must be a ReplicaGrouping, as from ir.replica_grouping(), not {group!r}")
    if group.ir is not ir:
        raise ValueError(f"the grouping belongs to {group.ir}, not to {ir}")
    if not group.is_const:
        raise NotImplementedError(f"a collective needs groups with a constant stride, unlike {group}")
    return group


def _check_integer(axis: Any) -> None:
    if not isinstance(axis, numbers.Integral):
        raise ValueError(f"axis must be an integer, not {axis!r}")


def _shard_size(t: Tensor, group: ReplicaGrouping) -> int:
    return -(-t.nelms // group.group_size)


def _resized(t: Tensor, shape: Shape) -> Tensor:
    """`t`'s elements in row-major order, cut short or followed by zeros to fill `shape`."""
    flat, size = t.flatten_(), math.prod(shape)
    if size != t.nelms:
        flat = embed(flat, (size,), (range(t.nelms),)) if size > t.nelms else ops.slice_(flat, 0, size)
    return flat.reshape_(shape)


def _shards(t: Tensor, group: ReplicaGrouping) -> Tensor:
    return _resized(t, (group.group_size, _shard_size(t, group)))


def _rank(group: ReplicaGrouping) -> Tensor:
    return replication_index() / group.stride % group.group_size


def own_part(parts: Tensor, axis: int, group: ReplicaGrouping) -> Tensor:
    """Index an axis with the replica's rank."""
    return ops.gather(parts, _rank(group), axis, zero_OOR=True)


def _product_of_others(t: Tensor, group: ReplicaGrouping) -> Tensor:
    rows = replicated_all_gather(t, 0, group, "new_axis", sum_gradients=True)
    is_own = ops.equal(iota_along(rows.shape, 0), _rank(group))
    return ops.prod(ops.where(is_own, scalar(1, t), rows), 0)


@op(family=Family.COLLECTIVE, grouped=True, named_after=its_operand)
def replicated_all_reduce(
    t: Tensor, op: CollectiveOps = "add", group: ReplicaGrouping | None = None
) -> Result:
    """Reduce `t` elementwise over each group (by default all replicas). Every member gets the same result.

    Sums over up to 256 members add in rank order, and 16-bit floats in float32. The members' gradients are summed.
    """
    # The result's type does not depend on the group, so the default can wait for the final replication factor.
    return Result(t.spec, op=check_reduction(op, t), group=None if group is None else checked_group(group))


@replicated_all_reduce.expansion
def _(t: Tensor, op: CollectiveOps, group: ReplicaGrouping) -> Tensor:
    if run := _run_length(group.group_size):
        return _reduced_in_levels(t, op, group, run)
    if t.nelms * group.group_size <= _GATHERED_ELEMENTS:
        return reduce_rows(all_gather_rows(t, group), op).reshape_(t.shape)
    return _resized(all_gather_rows(replicated_reduce_scatter(t, op, group), group), t.shape)


@replicated_all_reduce.gradient
def _(g: Tensor, y: Tensor, t: Tensor, op: CollectiveOps, group: ReplicaGrouping | None) -> Tensor | None:
    if op in ("add", "mean"):
        return replicated_all_reduce(g, op, group)
    known = checked_group(group)
    reduced = _product_of_others(t, known) if op == "mul" else y
    return reduction_gradient(op, replicated_all_reduce(g, "add", group), t, reduced, known.group_size)


def _run_length(members: int) -> int | None:
    """How many neighbours of a large group to reduce first."""
    if members <= _LARGEST_FLAT_GROUP:
        return None
    lengths = (*range(_LEVEL_SIZE, 1, -1), *range(_LEVEL_SIZE + 1, math.isqrt(members) + 1))
    return next((length for length in lengths if members % length == 0), None)


def _reduced_in_levels(t: Tensor, op: CollectiveOps, group: ReplicaGrouping, run: int) -> Tensor:
    """Reduce each run of neighbours, and then across the runs. Only the end result is rounded to `t`'s dtype."""
    total = widened_for_mean(t) if op == "mean" else widened(t)
    if op == "square_add":
        total = total * total
    for stride, size in ((group.stride, run), (group.stride * run, group.group_size // run)):
        level = group.ir.replica_grouping(stride, size)
        total = replicated_all_reduce(total, "add" if op in ("mean", "square_add") else op, level)
    return cast_if_needed(total / group.group_size if op == "mean" else total, t.dtype)


replicated_all_reduce_ = overwriting(replicated_all_reduce)


@op(family=Family.COLLECTIVE, grouped=True, named_after=its_operand)
def replicated_reduce_scatter(
    t: Tensor,
    op: CollectiveOps = "add",
    group: ReplicaGrouping | None = None,
    configure_output_for_replicated_tensor_sharding: bool = False,
) -> Result:
    """Reduce `t` over each group, and give each member its shard of the result, as `replica_sharded_slice` does.

    The shard has `t`'s shape as its `meta_shape` only if it is configured for sharding.
    """
    op_name, group = check_reduction(op, t), checked_group(group)
    meta_shape = t.shape if configure_output_for_replicated_tensor_sharding else ()
    return Result(TensorSpec((_shard_size(t, group),), t.dtype, meta_shape), op=op_name, group=group)


replicated_reduce_scatter.expansion(
    lambda t, op, group: reduce_rows(all_to_all_rows(_shards(t, group), group), op)
)


@replicated_reduce_scatter.gradient
def _(g: Tensor, y: Tensor, t: Tensor, op: CollectiveOps, group: ReplicaGrouping) -> Tensor | None:
    def whole(shard: Tensor) -> Tensor:
        return _resized(replicated_all_gather(shard, 0, group, "concat", sum_gradients=True), t.shape)

    reduced = _product_of_others(t, group) if op == "mul" else whole(y)
    return reduction_gradient(op, whole(g), t, reduced, group.group_size)


@op(family=Family.COLLECTIVE, grouped=True, named_after=its_operand)
def replica_sharded_slice(t: Tensor, group: ReplicaGrouping | None = None) -> Result:
    """Flatten the replica's own `t`, pad it with zeros, cut it into a shard per member, and keep that of its rank.

    The shard has `t`'s shape as its `meta_shape`. The gradient gathers the members' gradients.
    """
    group = checked_group(group)
    return Result(TensorSpec((_shard_size(t, group),), t.dtype, t.shape), group=group)


replica_sharded_slice.expansion(lambda t, group: own_part(_shards(t, group), 0, group))
replica_sharded_slice.gradient(
    lambda g, t, group: _resized(replicated_all_gather(g, 0, group, "concat"), t.shape)
)


@op(family=Family.COLLECTIVE, grouped=True, named_after=its_operand)
def replicated_slice(t: Tensor, axis: int = 0, group: ReplicaGrouping | None = None) -> Result:
    """Cut the replica's own `t` along `axis` into an equal part per member, and keep that of its rank.

    An axis as long as the group is removed. The gradient gathers the members' gradients.
    """
    _check_integer(axis)
    axis, group = check_axis(axis, t.rank), checked_group(group)
    length, rest = divmod(t.shape[axis], group.group_size)
    if rest:
        raise ValueError(
            f"axis {axis}, of size {t.shape[axis]}, cannot be cut into {group.group_size} equal parts"
        )
    shape = t.shape[:axis] + t.shape[axis + 1 :] if length == 1 else with_size(t.shape, axis, length)
    return Result(TensorSpec(shape, t.dtype), axis=axis, group=group)


@replicated_slice.expansion
def _(t: Tensor, axis: int, group: ReplicaGrouping) -> Tensor:
    length = t.shape[axis] // group.group_size
    split = (group.group_size,) if length == 1 else (group.group_size, length)
    return own_part(t.reshape_((*t.shape[:axis], *split, *t.shape[axis + 1 :])), axis, group)


replicated_slice.gradient(
    lambda g, t, axis, group: replicated_all_gather(
        g, axis, group, "concat" if g.rank == t.rank else "new_axis"
    )
)


@op(family=Family.COLLECTIVE, grouped=True, named_after=its_operand)
def replicated_all_gather(
    t: Tensor,
    axis: int = 0,
    group: ReplicaGrouping | None = None,
    output_shape: OutputShape = "auto",
    *,
    sum_gradients: bool = False,
) -> Result:
    """Every member's `t`, in rank order.

    Args:
        t: This replica's part. A scalar gathers to a vector.
        axis: Where the parts are joined or stacked.
        group: By default, all replicas.
        output_shape: `"concat"` joins the parts along `axis`, and `"new_axis"` stacks them there. `"meta_shape"`
            joins shards into `t.meta_shape` without their padding, or into a vector if there is none. `"auto"` is
            `"meta_shape"` for a shard and `"concat"` for any other tensor.
        sum_gradients: By default the members are taken to get one and the same gradient, as in tensor parallelism,
            and each keeps its part of its own. If they use the result differently, pass True to sum theirs.
    """
    form = check_choice(output_shape, get_args(OutputShape), "output_shape")
    _check_integer(axis)
    group = checked_group(group)
    members = group.group_size
    if form == "meta_shape" or (form == "auto" and t.meta_shape):
        form, axis, shape = "meta_shape", 0, t.meta_shape or (members * t.nelms,)
        if math.prod(shape) > members * t.nelms:
            raise ShapeError(
                f"{members} shards of {t.nelms} elements cannot fill the meta_shape {shape}. "
                "Gather over the group that the tensor is sharded over"
            )
    elif form == "new_axis" or not t.rank:
        form, axis = "new_axis", check_axis(axis, t.rank + 1)
        shape = with_axis(t.shape, axis, members)
    else:
        form, axis = "concat", check_axis(axis, t.rank)
        shape = with_size(t.shape, axis, members * t.shape[axis])
    return Result(
        TensorSpec(shape, t.dtype),
        axis=axis,
        group=group,
        output_shape=form,
        shape=shape,
        sum_gradients=bool(sum_gradients),
    )


@replicated_all_gather.expansion
def _(t: Tensor, axis: int, group: ReplicaGrouping, shape: Shape) -> Tensor:
    split = (group.group_size, math.prod(t.shape[:axis]), math.prod(t.shape[axis:]))
    return _resized(all_gather_rows(t, group).reshape_(split).transpose_((1, 0, 2)), shape)


@replicated_all_gather.gradient
def _(
    g: Tensor, t: Tensor, axis: int, group: ReplicaGrouping, output_shape: str, sum_gradients: bool
) -> Tensor:
    if sum_gradients:
        parts = _resized(g, (math.prod(t.shape[:axis]), group.group_size, math.prod(t.shape[axis:])))
        return replicated_reduce_scatter(parts.transpose_((1, 0, 2)), "add", group).reshape_(t.shape)
    whole = _resized(g, (group.group_size * t.nelms,)) if output_shape == "meta_shape" else g
    return replicated_slice(whole, axis, group).reshape_(t.shape)
