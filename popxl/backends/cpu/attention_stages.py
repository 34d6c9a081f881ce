"""The elementwise steps between attention's products, and whether they let it skip masked keys."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from popxl import dtypes, ops
from popxl._base.arguments import Shape
from popxl._ir import Buffer, Constant, View
from popxl.backends.cpu.dataflow import Access, Dataflow
from popxl.backends.cpu.kernel_call import VECTOR_FLOATS
from popxl.backends.cpu.map_steps import STEPS, MapProgram, Step
from popxl.compiler.program import COPY
from popxl.dtype_sets import largest_finite
from popxl.ops.indexing import iota

_MAX_STEPS = 32
# The steps that are monotonic in an argument, whatever the others are, with those arguments.
_MONOTONIC = {
    **dict.fromkeys(("cast", "negate", "tanh", "div"), (0,)),
    **dict.fromkeys(("add", "sub", "mul", "maximum", "minimum"), (0, 1)),
    "where": (1, 2),
}


class Stage(NamedTuple):
    """The elementwise instructions that depend on one value, and the other instructions that read any of them."""

    source: int
    members: list[int]
    exits: list[int]


def stage_from(flow: Dataflow, source: int) -> Stage | None:
    """None if one of the values outlives the function, or a member reads one in another order."""
    size, values, exits = flow.body[source].operands[-1].size, [source], set()
    for value in values:
        users, buffer = flow.users(value), flow.body[value].operands[-1].buffer
        if users is None or len(values) > _MAX_STEPS:
            return None
        for position in users:
            user = flow.body[position]
            if user.kind not in STEPS and user.kind is not COPY:
                exits.add(position)
            elif (
                not all(v.is_whole for v in user.operands if v.buffer is buffer)
                or user.operands[-1].size != size
            ):
                return None
            elif position not in values:
                values.append(position)
    return Stage(source, sorted(values[1:]), sorted(exits))


def stage_program(
    flow: Dataflow, stages: Sequence[tuple[Stage, int] | None], shape: Shape, dtype: dtypes.dtype
) -> tuple[MapProgram, list[dtypes.dtype], list[Access]] | None:
    """One program for the stages, each given with its result. Also its placeholders' dtypes, and its other inputs."""
    present = [stage for stage, _ in filter(None, stages)]
    members = sorted(position for stage in present for position in stage.members)
    inside = {*members, *(stage.source for stage in present)}
    inputs: dict[Access, int] = {}
    arguments: dict[int, list[Access | int]] = {position: [] for position in members}
    for position in members:
        for view in flow.body[position].operands[:-1]:
            definer = flow.definer(view, position)
            if definer is not None and definer in inside:
                arguments[position].append(definer)
                continue
            if definer is not None and flow.body[definer].kind is iota.kind:
                view = view._replace(buffer=Buffer(view.dtype, view.buffer.shape, "positions"))
            if (shaped := view.strided_reshape(shape)) is None:
                return None
            arguments[position].append(Access(shaped, position))
            inputs.setdefault(Access(shaped, position), len(stages) + len(inputs))
    numbers = {entry[0].source: index for index, entry in enumerate(stages) if entry}
    steps: list[Step] = []
    for position in members:
        member = flow.body[position]
        own = tuple(inputs[a] if isinstance(a, Access) else numbers[a] for a in arguments[position])
        is_copy = member.kind is COPY or (member.kind is ops.mul.kind and _constant(member.operands[1]) == 1)
        if not is_copy:
            steps.append((STEPS[member.kind], member.operands[-1].dtype.name, own))
        numbers[position] = own[0] if is_copy else len(stages) + len(inputs) + len(steps) - 1
    results = tuple(numbers[entry[1]] if entry else index for index, entry in enumerate(stages))
    sources = [flow.body[entry[0].source].operands[-1].dtype if entry else dtype for entry in stages]
    return MapProgram(len(stages) + len(inputs), tuple(steps), results), sources, list(inputs)


def _links(flow: Dataflow, stage: Stage) -> list[tuple[str, dtypes.dtype, list[View]]] | None:
    """If the stage is a chain of monotonic steps: each one's name, dtype and other arguments."""
    links, previous = [], stage.source
    for position in stage.members:
        *arguments, result = (member := flow.body[position]).operands
        step = STEPS.get(member.kind, "cast")
        definers = [flow.definer(view, position) for view in arguments]
        chained = [index for index, d in enumerate(definers) if d == stage.source or d in stage.members]
        if (
            len(chained) != 1
            or definers[chained[0]] != previous
            or chained[0] not in _MONOTONIC.get(step, ())
        ):
            return None
        if result.dtype not in VECTOR_FLOATS:
            return None
        links.append((step, result.dtype, arguments[: chained[0]] + arguments[chained[0] + 1 :]))
        previous = position
    return links


def _constant(view: View) -> float:
    """The value of a constant scalar, or else NaN."""
    tensor = view.buffer.tensor
    if view.buffer.role != "constant" or not isinstance(tensor, Constant) or any(view.strides):
        return math.nan
    return float(tensor.data.flat[view.offset].real)


def _safe_size(flow: Dataflow, stage: Stage) -> float:
    """How large a value may be and stay finite through a stage that keeps zeros. 0 for any other stage."""
    links = _links(flow, stage)
    if links is None:
        return 0
    gain, size = 1.0, largest_finite(flow.body[stage.source].operands[-1].dtype)
    for step, dtype, others in links:
        value = abs(_constant(others[-1])) if others else 1
        if step in ("mul", "div") and 0 < value < math.inf:
            gain *= max(1, value if step == "mul" else 1 / value)
        elif step not in ("cast", "negate") and (step, value) != ("where", 0):
            return 0
        size = min(size, largest_finite(dtype) / gain)
    return size


def masks_of(flow: Dataflow, scores: Stage) -> list[View]:
    """The operands with which a monotonic stage may hide keys."""
    links = _links(flow, scores) or ()
    return [view for _, _, others in links for view in others if any(view.strides)]


def gradient_bound(flow: Dataflow, scores: Stage, later: Sequence[Stage]) -> float:
    """The kernel's attribute: 0 unless a probability of 0 adds nothing to any product."""
    if not any(view.strides[-1] for view in masks_of(flow, scores)):
        return 0.0
    return min(_safe_size(flow, stage) for stage in later) / 4
