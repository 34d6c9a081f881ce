"""Spares the copies around calls. A Poplar function has no parameters, so its caller must copy them in and out.

Where every site passes the same storage, as for weights, the function is built on that storage instead.
"""

from __future__ import annotations

from collections import defaultdict

from popxl._ir import Buffer, View
from popxl.compiler import Function, Instruction
from popxl.compiler.program import functions_under

Places = dict[Buffer, tuple[Buffer, int]]  # for each bound parameter, a buffer and an offset into it


def _moved(view: View, places: Places) -> View:
    if view.buffer not in places:
        return view
    buffer, offset = places[view.buffer]
    return View(buffer, offset + view.offset, view.shape, view.strides)


def _common_places(functions: list[Function]) -> Places:
    given: dict[Buffer, set[tuple[Buffer, int]]] = defaultdict(set)
    places: Places = {}
    for function in reversed(functions):  # callers first
        places.update((p, next(iter(given[p]))) for p in function.parameters if len(given[p]) == 1)
        for site in function.body:
            for callee, arguments in site.calls():
                for parameter, argument in zip(callee.parameters, arguments, strict=True):
                    given[parameter].add(_moved(argument, places)[:2])
    return places


def _rebound(instruction: Instruction, places: Places, new: dict[Function, Function]) -> Instruction:
    parameters = [parameter for callee in instruction.callees for parameter in callee.parameters]
    own = len(instruction.operands) - len(parameters)
    kept = [*range(own), *(own + index for index, p in enumerate(parameters) if p not in places)]
    return instruction._replace(
        operands=tuple([_moved(instruction.operands[index], places) for index in kept]),
        modes="".join([instruction.modes[index] for index in kept]),
        callees=tuple([new[callee] for callee in instruction.callees]),
    )


def bind_common_arguments(main: Function) -> tuple[Function, set[Buffer]]:
    """The functions without the parameters that are always the same, and the buffers that they now share."""
    functions = functions_under(main)
    places = _common_places(functions)
    new: dict[Function, Function] = {}
    for function in functions:
        parameters = {buffer: mode for buffer, mode in function.parameters.items() if buffer not in places}
        new[function] = Function(function.name, parameters, [_rebound(i, places, new) for i in function.body])
    return new[main], {buffer for buffer, _ in places.values()}
