"""Spares the copies around calls. A Poplar function has no parameters, so its caller must copy them in and out.

Where every call site passes the same storage, as for weights, and that is on the parameter's tiles, the function
is built on that storage instead.
"""

from __future__ import annotations

from collections import defaultdict

from popxl._ir import Buffer, View
from popxl.compiler import Function, Instruction
from popxl.compiler.placement import BufferPlacement
from popxl.compiler.program import functions_under

Bindings = dict[Buffer, tuple[Buffer, int]]  # for each bound parameter, a buffer and an offset into it


def _moved(view: View, bound: Bindings) -> View:
    if view.buffer not in bound:
        return view
    buffer, offset = bound[view.buffer]
    return View(buffer, offset + view.offset, view.shape, view.strides)


def _common_arguments(functions: list[Function], placement: BufferPlacement) -> Bindings:
    given: dict[Buffer, set[tuple[Buffer, int]]] = defaultdict(set)
    bound: Bindings = {}
    # A while loop reads its flag and its trips from its callee's first two parameters.
    loops = (i.callees[0] for function in functions for i in function.body if i.kind.unbounded)
    kept = {parameter for callee in loops for parameter in list(callee.parameters)[:2]}
    for function in reversed(functions):  # callers first
        for parameter in (p for p in function.parameters if p not in kept):
            (buffer, offset), *others = given[parameter]
            if not others and placement.get(buffer, placement[parameter]) == placement[parameter]:
                bound[parameter] = buffer, offset
        for instruction in function.body:
            for callee, arguments in instruction.calls():
                for parameter, argument in zip(callee.parameters, arguments, strict=True):
                    given[parameter].add(_moved(argument, bound)[:2])
    return bound


def _rebound(instruction: Instruction, bound: Bindings, new: dict[Function, Function]) -> Instruction:
    parameters = [parameter for callee in instruction.callees for parameter in callee.parameters]
    own = len(instruction.operands) - len(parameters)
    kept = [*range(own), *(own + index for index, p in enumerate(parameters) if p not in bound)]
    return instruction._replace(
        operands=tuple([_moved(instruction.operands[index], bound) for index in kept]),
        modes="".join([instruction.modes[index] for index in kept]),
        callees=tuple([new[callee] for callee in instruction.callees]),
    )


def bind_common_arguments(main: Function, placement: BufferPlacement) -> tuple[Function, set[Buffer]]:
    """The functions without the parameters that are always the same, and the buffers that they now share."""
    functions = functions_under(main)
    bound = _common_arguments(functions, placement)
    new: dict[Function, Function] = {}
    for function in functions:
        parameters = {buffer: mode for buffer, mode in function.parameters.items() if buffer not in bound}
        new[function] = Function(function.name, parameters, [_rebound(i, bound, new) for i in function.body])
    return new[main], {buffer for buffer, _ in bound.values()}
