"""Copies a function's body into a caller."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from popxl._ir import Buffer, View
from popxl.compiler.program import READ, WRITE, Function, Instruction, Origin, copy_instruction
from popxl.ops.transfers import call_host


def is_located(instruction: Instruction) -> bool:
    """Whether a run can pause in an instruction, so that its origin must say how it was reached."""
    return bool(instruction.callees) or instruction.kind is call_host.kind


def inlined(call: Instruction) -> list[Instruction]:
    """What a call runs. The callee must hold no inlined call, so that each origin gains just one link."""

    def origin_of(inner: Instruction) -> Origin:
        return inner.origin._replace(caller=call.origin) if is_located(inner) else inner.origin

    callee = call.callees[0]
    return instantiate(callee, dict(zip(callee.parameters, call.operands, strict=True)), call, origin_of)


def instantiate(
    function: Function,
    arguments: Mapping[Buffer, View],
    call_site: Instruction,
    origin_of: Callable[[Instruction], Origin],
    keeps_names: bool = True,
) -> list[Instruction]:
    """The body on these arguments, with temporaries of its own, and with the origins that `origin_of` gives.

    An argument whose strides some instruction cannot take goes through a contiguous copy.
    """
    given, where = dict(arguments), (call_site.origin, call_site.placement)
    before, after = [], []
    for parameter in _needing_copies(function, given):
        argument, mode = given[parameter], function.parameters[parameter]
        given[parameter] = staged = Buffer(argument.dtype, argument.shape).whole()
        if mode != WRITE:
            before.append(copy_instruction(staged, argument, *where))
        if mode != READ:
            after.append(copy_instruction(argument, staged, *where))
    fresh: dict[Buffer, Buffer] = {}

    def moved(view: View) -> View:
        buffer = view.buffer
        if buffer.role == "parameter":
            return given[buffer].select(view.offset, view.shape, view.strides) or view
        if buffer.role != "temporary":
            return view
        if buffer not in fresh:
            fresh[buffer] = Buffer(buffer.dtype, buffer.shape, tensor=buffer.tensor if keeps_names else None)
        return View(fresh[buffer], *view[1:])

    body = [
        Instruction(
            i.kind, tuple(map(moved, i.operands)), i.modes, i.names, i.attributes, origin_of(i), *i[6:]
        )
        for i in function.body
    ]
    return before + body + after


def _needing_copies(function: Function, arguments: Mapping[Buffer, View]) -> dict[Buffer, None]:
    strided = {parameter: view for parameter, view in arguments.items() if not view.contiguous}
    return {
        view.buffer: None
        for instruction in (function.body if strided else ())
        for view in instruction.operands
        if view.buffer in strided and instruction.retargeted(view, strided[view.buffer]) is None
    }
