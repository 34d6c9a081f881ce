"""Collectives that send each piece of data to just one replica."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from popxl import dtypes, ops
from popxl._base.arguments import Shape, as_int, is_listed
from popxl._ir import Family, ReplicaGrouping, Tensor, TensorSpec
from popxl._ir.naming import its_operand
from popxl._ir.tensor.base import as_constant
from popxl.ops.checks import check_axis
from popxl.ops.collectives.across_replicas import checked_group, own_part
from popxl.ops.collectives.primitives import all_to_all_rows, receive_from
from popxl.ops.composite import zeros_like
from popxl.ops.define import Result, op
from popxl.ops.indexing import with_size

Pairs = tuple[tuple[int, int], ...]


def _checked_pairs(pairs: Iterable[Iterable[int]], members: int) -> Pairs:
    wanted = "`pairs` must be a list of (source, target) pairs"
    if not isinstance(pairs, Iterable) or isinstance(pairs, str | dict):
        raise TypeError(f"{wanted}, not {pairs!r}")
    sources: dict[int, int] = {}
    for pair in pairs:
        ends = [as_int(end, "a replica in `pairs`") for end in pair] if is_listed(pair) else []
        if len(ends) != 2:
            raise ValueError(f"{wanted}, but holds {pair!r}")
        source, target = ends
        if not (0 <= source < members and 0 <= target < members):
            raise ValueError(
                f"the pair {(source, target)} names a replica outside the group, whose ranks are 0 to {members - 1}"
            )
        if target in sources:
            raise ValueError(
                f"replica {target} is the target of both {sources[target]} and {source}: it can have one"
            )
        sources[target] = source
    return tuple(sorted((source, target) for target, source in sources.items()))


def rounds_of(pairs: Pairs) -> list[Pairs]:
    """Steps in which no replica sends twice. In all but the first, those that have a source's data pass it on."""
    targets: dict[int, list[int]] = {}
    for source, target in pairs:
        targets.setdefault(source, []).append(target)
    rounds, reached = [tuple((source, own[0]) for source, own in targets.items())], 1
    while passed := tuple(
        pair for own in targets.values() for pair in zip(own[:reached], own[reached:], strict=False)
    ):
        rounds.append(passed)
        reached *= 2
    return rounds


@op(family=Family.COLLECTIVE, grouped=True, named_after=its_operand)
def replicated_permute(
    t: Tensor, pairs: Iterable[Iterable[int]], group: ReplicaGrouping | None = None
) -> Result:
    """Send `t` from replica to replica. One that is no target gets zeros. The gradient goes back along the pairs.

    Args:
        t: What this replica sends, if it is a source.
        pairs: Each is (source, target), as ranks in the group. No target may occur twice, but a source may.
        group: By default, all replicas. Every group uses the same pairs, and all its members must reach the op.
    """
    group = checked_group(group)
    return Result(t.spec, pairs=_checked_pairs(pairs, group.group_size), group=group)


@replicated_permute.expansion
def _(t: Tensor, pairs: Pairs, group: ReplicaGrouping) -> Tensor:
    for number, sent in enumerate(rounds_of(pairs)):
        t = _received(t, sent, group, t if number else zeros_like(t))
    return t


def _received(t: Tensor, pairs: Pairs, group: ReplicaGrouping, otherwise: Tensor) -> Tensor:
    targets, sources = dict(pairs), {target: source for source, target in pairs}
    senders = []
    for rank in range(group.group_size):
        last = rank  # back ends move whole permutations, so a chain is closed by data that is then dropped
        while rank not in sources and last in targets:
            last = targets[last]
        senders.append(sources.get(rank, last))
    received = receive_from(t, tuple(senders), group)
    if len(pairs) == group.group_size:
        return received
    is_target = as_constant(np.array([rank in sources for rank in range(group.group_size)]), dtypes.bool)
    return ops.where(own_part(is_target, 0, group), received, otherwise)


@replicated_permute.gradient
def _(g: Tensor, pairs: Pairs, group: ReplicaGrouping) -> Tensor:
    first, *later = ([pair[::-1] for pair in sent] for sent in rounds_of(pairs))
    for back in reversed(later):
        g = g + replicated_permute(g, back, group)
    return replicated_permute(g, first, group)


@op(family=Family.COLLECTIVE, grouped=True, named_after=its_operand)
def replicated_all_to_all(
    t: Tensor, group: ReplicaGrouping | None = None, *, split_axis: int = 0, concat_axis: int = 0
) -> Result:
    """Send part j of `t` to the member of rank j, and join the parts that arrive in rank order.

    Args:
        t: With the default axes and a row per member, row j of the result is this replica's row of member j.
        group: By default, all replicas.
        split_axis: Where `t` is cut into an equal part per member.
        concat_axis: Where the parts are joined.
    """
    group = checked_group(group)
    members, split, concat = group.group_size, check_axis(split_axis, t.rank), check_axis(concat_axis, t.rank)
    if t.shape[split] % members:
        raise ValueError(f"axis {split}, of size {t.shape[split]}, cannot be cut into {members} equal parts")
    part = with_size(t.shape, split, t.shape[split] // members)
    spec = TensorSpec(with_size(part, concat, part[concat] * members), t.dtype)
    return Result(spec, group=group, split_axis=split, concat_axis=concat)


@replicated_all_to_all.expansion
def _(t: Tensor, group: ReplicaGrouping, split_axis: int, concat_axis: int) -> Tensor:
    def around(shape: Shape, axis: int) -> tuple[int, int]:
        return math.prod(shape[:axis]), math.prod(shape[axis:])

    members = group.group_size
    part = with_size(t.shape, split_axis, t.shape[split_axis] // members)
    before, after = around(part, split_axis)
    sent = t.reshape_((before, members, after)).transpose_((1, 0, 2)).reshape_((members, before * after))
    received = all_to_all_rows(sent, group).reshape_((members, *around(part, concat_axis)))
    return received.transpose_((1, 0, 2)).reshape_(with_size(part, concat_axis, part[concat_axis] * members))


replicated_all_to_all.gradient(
    lambda g, group, split_axis, concat_axis: replicated_all_to_all(
        g, group, split_axis=concat_axis, concat_axis=split_axis
    )
)
