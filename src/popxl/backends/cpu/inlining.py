"""Inlines calls, so that copies vanish and kernels fuse across them."""

from __future__ import annotations

from collections import Counter

from popxl.compiler import CompilationOptions, Function, Instruction
from popxl.compiler.inline import instantiate
from popxl.compiler.passes import simplify
from popxl.compiler.program import functions_under, rewrite_functions

# How many instructions the further copies of one function may add to the program.
_GROWTH_LIMIT = 4000


def inline_calls(entry: Function, options: CompilationOptions) -> Function:
    """Inline each function that is called once, or is small for the number of its calls."""
    sites = Counter(callee.name for f in functions_under(entry) for i in f.body for callee in i.callees)

    def pays(instruction: Instruction) -> bool:
        if instruction.kind.name != "call":
            return False
        callee = instruction.callees[0]
        return len(callee.body) <= 1 or len(callee.body) * (sites[callee.name] - 1) <= _GROWTH_LIMIT

    def rewrite(body: list[Instruction]) -> list[Instruction]:
        if not any(map(pays, body)):
            return body
        flat = []
        for instruction in body:
            if pays(instruction):
                callee = instruction.callees[0]
                flat += instantiate(
                    callee, dict(zip(callee.parameters, instruction.operands, strict=True)), instruction
                )
            else:
                flat.append(instruction)
        return simplify(flat, options)

    return rewrite_functions(entry, rewrite)
