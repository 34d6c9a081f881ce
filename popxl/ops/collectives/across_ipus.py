"""Collectives among the IPUs of one replica."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from popxl import ops
from popxl._base.arguments import as_ints
from popxl._ir import Family, Op, Placement, Tensor
from popxl._ir.context import as_ipu, ipu
from popxl._ir.naming import its_operand
from popxl._ir.placement import placement_of
from popxl.dtype_sets import EVERY
from popxl.errors import ShapeError
from popxl.ops.checks import at_least_one, common_dtype
from popxl.ops.collectives.collectives import CollectiveOps, check_reduction, reduce_rows, reduction_gradient
from popxl.ops.composite import zeros_like
from popxl.ops.define import OpFunction, Result, multi_op, typed_like


def _one_per_ipu(op: Op) -> tuple[list[Placement], list[Placement]]:
    places = [op.placement._replace(ipu=index) for index in op.attributes["ipus"]]
    return places, places


def _ipu_of(t: Tensor) -> int:
    placement = placement_of(t)
    if placement is None:
        raise ValueError(f"{t.name} has no IPU yet, because no op makes or uses it. Give `ipus`")
    return placement.ipu


@multi_op(family=Family.COLLECTIVE, colocated=False, placements=_one_per_ipu, named_after=its_operand)
def all_reduce(ts: Iterable[Tensor], ipus: Iterable[int] | None = None, op: CollectiveOps = "add") -> Result:
    """Reduce equally shaped tensors elementwise, and return a list with a copy of the result on each of `ipus`.

    `ipus` defaults to the tensors' own. The results' gradients are summed.
    """
    parts = at_least_one(ts)
    check_reduction(op, parts[0])
    chosen = tuple(map(_ipu_of, parts) if ipus is None else map(as_ipu, as_ints(ipus, "ipus")))
    if len(chosen) != len(parts):
        raise ValueError(f"there are {len(parts)} tensors but {len(chosen)} IPUs")
    common_dtype(parts, EVERY)
    for part in parts:
        if (part.shape, part.meta_shape) != (parts[0].shape, parts[0].meta_shape):
            raise ShapeError(f"the tensors must have one spec, but {parts[0].spec} != {part.spec}")
    return Result([part.spec for part in parts], ipus=chosen, op=op)


all_reduce_identical_inputs = typed_like(
    all_reduce,
    "all_reduce_identical_inputs",
    "Copies of tensors that hold one value on several IPUs. Only their gradients are summed.",
)
all_reduce_identical_grad_inputs = typed_like(
    all_reduce,
    "all_reduce_identical_grad_inputs",
    "As `all_reduce`, where every result will get the same gradient, which therefore passes through unsummed.",
)


@all_reduce.expansion
@all_reduce_identical_grad_inputs.expansion
def _(ts: Sequence[Tensor], op: str) -> list[Tensor]:
    rows = ops.concat_([t.reshape_((1, t.nelms)) for t in ts])
    return [reduce_rows(rows, op).reshape_(ts[0].shape)] * len(ts)


all_reduce_identical_inputs.expansion(lambda ts: list(ts))


def _gradient(
    backward: OpFunction[Any, Sequence[Tensor]],
    g: Sequence[Tensor],
    y: Sequence[Tensor],
    ts: Sequence[Tensor],
    ipus: Sequence[int],
    op: str,
) -> dict[str, list[Tensor | None]]:
    gradients = []
    for i, (total, t) in enumerate(zip(backward(g, ipus), ts, strict=True)):
        with ipu(ipus[i]):
            reduced = y[i]
            if op == "mul":
                one = zeros_like(t) + 1
                reduced = all_reduce([*ts[:i], one, *ts[i + 1 :]], ipus, "mul")[i]
            gradients.append(reduction_gradient(op, total, t, reduced, len(ts)))
    return {"ts": gradients}


all_reduce.gradient(functools.partial(_gradient, all_reduce))
all_reduce_identical_grad_inputs.gradient(functools.partial(_gradient, all_reduce_identical_inputs))
all_reduce_identical_inputs.gradient(
    lambda g, ipus, op: {"ts": all_reduce_identical_grad_inputs(g, ipus)} if op == "add" else {}
)
