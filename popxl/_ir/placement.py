"""Works out which IPU and tiles hold a tensor."""

from __future__ import annotations

from typing import TYPE_CHECKING

from popxl._ir.context import Placement
from popxl._ir.op_kind import Family

if TYPE_CHECKING:
    from popxl._ir.op import Op
    from popxl._ir.tensor.base import Tensor


class Usage:
    """What a tensor's consumers say about its place, kept up to date so that asking is cheap."""

    def __init__(self, tensor: Tensor) -> None:
        self.lowest: Placement | None = None
        self.callee_inputs: dict[Tensor, None] = {}
        for op in tensor._consumers:
            self.add(tensor, op)

    def add(self, tensor: Tensor, op: Op) -> None:
        """Count one more consumer."""
        if op.definition.sites:
            self.callee_inputs.update(dict.fromkeys(op.bindings.inputs.get(tensor, ())))
            if op.family is not Family.CONDITIONAL or op.inputs[op.input_names.index("cond")] is not tensor:
                return
        rule = op.definition.placements
        placement = rule(op)[0][op.inputs.index(tensor)] if rule else op.placement
        if self.lowest is None or placement < self.lowest:
            self.lowest = placement


def placement_of(tensor: Tensor) -> Placement | None:
    """The producer's place; for an input, that of an argument; failing that, of the lowest consumer."""
    producer = tensor.producer
    if producer is None or producer.definition.sites:
        return _search_callers(tensor)
    rule = producer.definition.placements
    return rule(producer)[1][producer.outputs.index(tensor)] if rule else producer.placement


def _search_callers(tensor: Tensor) -> Placement | None:
    unproduced: dict[Tensor, None] = {}
    pending = [iter((tensor,))]
    while pending:
        candidate = next(pending[-1], None)
        if candidate is None:
            pending.pop()
            continue
        origin = _behind_calls(candidate)
        if origin.producer is not None:
            return placement_of(origin)
        if origin not in unproduced:
            unproduced[origin] = None
            pending.append(origin.graph._arguments_for(origin))
    return next(filter(None, map(_from_consumers, unproduced)), None)


def _behind_calls(tensor: Tensor) -> Tensor:
    """Follow call results to the tensor that the callee made, or to the argument that it passed through."""
    edits = tensor.graph._names.edits
    origin, sites, seen = tensor, list["Op"](), set()
    while origin not in seen:
        seen.add(origin)
        producer = origin.producer
        if not sites and origin._placed_like and origin._placed_like[0] == edits:
            origin = origin._placed_like[1]
            break
        if producer is not None and producer.definition.sites:
            callee = producer._callees()[0]
            sites.append(producer)
            origin = callee.graph._outputs[callee.outputs[producer.bindings.result_index[origin]]]
        elif producer is None and sites and origin in sites[-1].bindings.arguments[0]:
            origin = sites.pop().bindings.arguments[0][origin]
            seen.clear()
        else:
            break
    tensor._placed_like = edits, origin
    return origin


def _from_consumers(tensor: Tensor) -> Placement | None:
    found, reached = [], [tensor]
    seen = {tensor}
    for user in reached:
        if user._usage is None:
            user._usage = Usage(user)
        if user._usage.lowest == Placement():  # none is lower
            return user._usage.lowest
        if user._usage.lowest is not None:
            found.append(user._usage.lowest)
        reached.extend(inner for inner in user._usage.callee_inputs if inner not in seen)
        seen.update(user._usage.callee_inputs)
    return min(found, default=None)
