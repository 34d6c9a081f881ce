"""Writes each function of a Program as a Poplar Sequence, with the control flow between them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence

from popxl import ops
from popxl._ir import OpKind, View
from popxl.backends.poplar import cpp
from popxl.backends.poplar.arithmetic import write_arithmetic
from popxl.backends.poplar.elementwise_calls import write_copy, write_iota, write_map
from popxl.backends.poplar.fusion import MAP
from popxl.backends.poplar.library_calls import LIBRARY_CALLS
from popxl.backends.poplar.transfer_calls import TRANSFER_CALLS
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
    **LIBRARY_CALLS,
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
    call_sites = Counter(callee for function in functions for i in function.body for callee in i.callees)
    for function, name in names.items():
        for number, start in enumerate(range(0, len(function.body) or 1, _INSTRUCTIONS_PER_PART)):
            w.parts.append(Part(f"build_{name}_{number}", name))
            if function is main and not number:
                write_arithmetic(w)
            _write_instructions(w, function.body[start : start + _INSTRUCTIONS_PER_PART], names)
        if call_sites[function] > 1:
            w.line(f"// Its {call_sites[function]} call sites share one copy of its code.")
            w.line(f"prog = only(Call(m.top().addFunction(prog), {cpp.quoted(function.name)}));")
    return list(names.values())


def _write_instructions(w: Writer, body: Sequence[Instruction], names: Names) -> None:
    comment = ""
    for instruction in body:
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
        if instruction.callees:
            _write_control_flow(w, instruction, names)
        else:
            _CALLS[instruction.kind](w, instruction)


def _write_control_flow(w: Writer, instruction: Instruction, names: Names) -> None:
    calls = instruction.calls()
    if len(calls) == 1:
        callee, arguments = calls[0]
        body = f"m.body({names[callee]})"
        count = instruction.attributes.get("count")
        if count is not None and count >= 2**32:
            raise UnsupportedOpError(
                f"the poplar back end cannot run {instruction.origin}: Poplar counts in 32 bits"
            )
        program = body if count is None else f"Repeat({count}, {body}, {w.debug})"
        return _write_call(w, callee, arguments, "prog", program)
    condition = w.tensor(instruction.operands[0], ())
    branches = [w.local(hint, "", "Sequence") for hint in ("then", "else")]
    for (callee, arguments), branch in zip(calls, branches, strict=True):
        _write_call(w, callee, arguments, branch, f"m.body({names[callee]})")
    w.line(f"prog.add(If({condition}, {', '.join(branches)}, {w.debug}));")


def _write_call(w: Writer, callee: Function, arguments: Sequence[View], sequence: str, program: str) -> None:
    passed = [
        (argument, parameter.whole(), mode)
        for argument, (parameter, mode) in zip(arguments, callee.parameters.items(), strict=True)
        if parameter.size
    ]
    for argument, parameter, mode in passed:
        if mode != WRITE:
            w.place = w.place_of(parameter)
            w.copy(w.tensor(argument, parameter.shape), w.tensor(parameter), sequence)
    w.line(f"{sequence}.add({program});")
    for argument, parameter, mode in passed:
        if mode != READ:
            inner = w.tensor(parameter)
            like = f"{w.graph_at(w.place_of(argument))}.clone({inner}, {w.debug})"
            is_same_place = w.place_of(argument) == w.place_of(parameter)
            w.copy(inner, w.tensor(argument, parameter.shape, like if is_same_place else None), sequence)
