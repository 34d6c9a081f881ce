"""Inlines calls, so that copies vanish and kernels fuse across them."""

from __future__ import annotations

from collections import Counter

from popxl.compiler import CompilationOptions, Function, Instruction
from popxl.compiler.inline import inlined
from popxl.compiler.passes import simplify
from popxl.compiler.program import functions_under, redirected
from popxl.ops.call import CALL

# How many instructions the further copies of one function may add to the program.
_GROWTH_LIMIT = 4000


def inline_calls(entry: Function, options: CompilationOptions) -> Function:
    """Inline each function that is called once, or is small for the number of its calls."""
    chosen = _worth_inlining(functions_under(entry))

    def is_inlined(instruction: Instruction) -> bool:
        return instruction.kind is CALL and instruction.callees[0] in chosen

    # Outermost first, so that an instruction is copied once however deeply it is nested.
    def flattened(function: Function) -> list[Instruction]:
        flat, pending = [], list(reversed(function.body))
        while pending:
            instruction = pending.pop()
            if is_inlined(instruction):
                pending += reversed(inlined(instruction))
            else:
                flat.append(instruction)
        return simplify(flat, options) if any(map(is_inlined, function.body)) else flat

    bodies: dict[Function, list[Instruction]] = {}
    remaining = {entry}
    for function in reversed(functions_under(entry)):
        if function in remaining:
            bodies[function] = flattened(function)
            remaining.update([callee for instruction in bodies[function] for callee in instruction.callees])
    new: dict[Function, Function] = {}
    for function, body in reversed(bodies.items()):
        new[function] = Function(function.name, function.parameters, redirected(body, new))
    return new[entry]


def _worth_inlining(functions: list[Function]) -> set[Function]:
    """Each function comes after its callees, and its size counts those of them that are inlined."""
    calls = Counter([callee for f in functions for instruction in f.body for callee in instruction.callees])
    sizes: dict[Function, int] = {}
    for function in functions:
        size = len(function.body) + sum([sizes.get(i.callees[0], 0) for i in function.body if i.kind is CALL])
        if size <= 1 or size * (calls[function] - 1) <= _GROWTH_LIMIT:
            sizes[function] = size
    return set(sizes)
