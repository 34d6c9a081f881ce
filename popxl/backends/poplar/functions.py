"""Writes each function of a Program as a Poplar Sequence, with the control flow between them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence

from popxl import ops
from popxl._ir import OpKind, View
from popxl.backends.poplar import cpp
from popxl.backends.poplar.arithmetic import keeping_noise_in_step, write_arithmetic, write_random_codelets
from popxl.backends.poplar.elementwise_calls import write_copy, write_iota, write_map
from popxl.backends.poplar.float8_calls import FLOAT8_CALLS
from popxl.backends.poplar.fusion import MAP
from popxl.backends.poplar.layouts import chosen_layouts
from popxl.backends.poplar.library_calls import LIBRARY_CALLS
from popxl.backends.poplar.lookup_calls import LOOKUP_CALLS, lookup_wishes
from popxl.backends.poplar.product_calls import PRODUCT_CALLS, product_wishes, write_preplanning
from popxl.backends.poplar.random_calls import RANDOM_CALLS
from popxl.backends.poplar.tile_calls import TILE_CALLS, tile_wishes, write_vertex_classes
from popxl.backends.poplar.transfer_calls import TRANSFER_CALLS, while_program, with_exchanges, write_branch
from popxl.backends.poplar.writer import Part, Writer
from popxl.compiler import Function, Instruction
from popxl.compiler.program import COPY, READ, WRITE, functions_under
from popxl.errors import UnsupportedOpError
from popxl.ops.indexing import iota

_INSTRUCTIONS_PER_PART = 64

_CALLS: dict[OpKind, Callable[[Writer, Instruction], None]] = {
    MAP: write_map,
    COPY: write_copy,
    ops.bitcast.kind: write_copy,
    iota.kind: write_iota,
    **FLOAT8_CALLS,
    **LIBRARY_CALLS,
    **LOOKUP_CALLS,
    **PRODUCT_CALLS,
    **RANDOM_CALLS,
    **TILE_CALLS,
    **TRANSFER_CALLS,
}

Names = dict[Function, str]


def write_functions(w: Writer, main: Function) -> list[str]:
    """Write every function after its callees, and return their names in that order."""
    functions = functions_under(main)
    names = {
        function: cpp.identifier(f"g{index}", re.sub(r"_subgraph\(\d+\)", "", function.name))
        for index, function in enumerate(functions)
    }
    instructions = [instruction for function in functions for instruction in function.body]
    call_sites = Counter(callee for instruction in instructions for callee in instruction.callees)
    wishes = [*tile_wishes(w), *product_wishes(w, instructions), *lookup_wishes(w, instructions)]
    w.layouts = chosen_layouts(instructions, wishes, w.placement)
    for function, name in names.items():
        for number, start in enumerate(range(0, len(function.body) or 1, _INSTRUCTIONS_PER_PART)):
            w.parts.append(Part(f"build_{name}_{number}", name))
            if function is functions[0] and not number:
                write_random_codelets(w, instructions)
                write_vertex_classes(w, instructions)
                write_preplanning(w, instructions)
            if function is main and not number:
                write_arithmetic(w)
            _write_instructions(w, function.body[start : start + _INSTRUCTIONS_PER_PART], names)
        if call_sites[function] > 1:
            w.line(f"// Its {call_sites[function]} call sites share one copy of its code.")
            w.line(f"prog = only(Call(m.top().addFunction(prog), {cpp.quoted(function.name)}));")
    return list(names.values())


def _write_instructions(w: Writer, body: Sequence[Instruction], names: Names) -> None:
    comment = ""
    for instruction in with_exchanges(body):
        written = instruction.written
        if written and not instruction.callees and not any(view.size for view in written):
            continue
        w.place, w.debug = (
            w.placement.actual(instruction.placement),
            cpp.quoted(cpp.describe(instruction.origin)),
        )
        origins = instruction.attributes["origins"] if instruction.kind is MAP else [instruction.origin]
        previous, comment = comment, "; ".join(dict.fromkeys(map(cpp.describe, origins)))
        if comment != previous:
            w.line(f"// {comment}")
        if instruction.kind is MAP:
            _place_biases(w, instruction)
        with keeping_noise_in_step(w, instruction):
            if instruction.callees:
                _write_control_flow(w, instruction, names)
            else:
                _CALLS[instruction.kind](w, instruction)


def _place_biases(w: Writer, instruction: Instruction) -> None:
    """Put each new vector that a map broadcasts beside the elements that it meets."""
    *inputs, result = instruction.operands
    full = next(
        (t for t in inputs if w.is_declared(t) and not t.broadcasts and t.shape == result.shape), None
    )
    if full is None or len(full.shape) < 2 or full.buffer.role == "constant":
        return
    for view in map(cpp.without_repeats, inputs):
        if view.size > 1 and view.size in view.shape and view.is_whole and not w.is_declared(view):
            w.broadcast_operand(view, w.tensor(full), view.shape.index(view.size))


def _write_control_flow(w: Writer, instruction: Instruction, names: Names) -> None:
    calls = instruction.calls()
    if len(calls) == 1:
        callee, arguments = calls[0]
        body = f"m.body({names[callee]})"
        if instruction.kind.unbounded:
            return _write_call(w, callee, arguments, "prog", while_program(w, instruction, body))
        count = instruction.attributes.get("count")
        if count is not None and count >= 2**32:
            raise UnsupportedOpError(
                f"the poplar back end cannot run {instruction.origin}: Poplar counts in 32 bits"
            )
        program = body if count is None else f"Repeat({count}, {body}, {w.debug})"
        return _write_call(w, callee, arguments, "prog", program)
    branches = [w.local(hint, "", "Sequence") for hint in ("then", "else")]
    for (callee, arguments), branch in zip(calls, branches, strict=True):
        _write_call(w, callee, arguments, branch, f"m.body({names[callee]})")
    write_branch(w, instruction, branches)


def _write_call(w: Writer, callee: Function, arguments: Sequence[View], sequence: str, program: str) -> None:
    passed = [
        (argument, parameter.whole(), mode)
        for argument, (parameter, mode) in zip(arguments, callee.parameters.items(), strict=True)
        if parameter.size
    ]
    for argument, parameter, mode in passed:
        if mode != WRITE:
            w.place = w.place_of(parameter)
            w.copy(_argument(w, argument, parameter), w.tensor(parameter), sequence)
    w.line(f"{sequence}.add({program});")
    for argument, parameter, mode in passed:
        if mode != READ:
            w.copy(w.tensor(parameter), _argument(w, argument, parameter), sequence)


def _argument(w: Writer, argument: View, parameter: View) -> str:
    """A new argument is laid out as its parameter, so that the copies stay within each tile."""
    place = w.place_of(parameter)
    like = f"{w.graph_at(place)}.clone({w.tensor(parameter)}, {w.debug})"
    return w.tensor(argument, parameter.shape, like if w.place_of(argument) == place else None)
