"""Passes over one function's instructions, and the driver that runs them."""

from __future__ import annotations

from collections.abc import Callable

from popxl.compiler.options import CompilationOptions
from popxl.compiler.passes.copies import coalesce_copies, forward_copies
from popxl.compiler.passes.prune import prune
from popxl.compiler.passes.verify import verify_body
from popxl.compiler.program import Instruction

Pass = Callable[[list[Instruction]], list[Instruction]]


def run_passes(body: list[Instruction], options: CompilationOptions, **passes: Pass) -> list[Instruction]:
    """Run the passes in order, except those whose names are disabled."""
    for name, rewrite in passes.items():
        if options.enables(name):
            body = rewrite(body)
            if options.verify_passes:
                verify_body(body, name)
    return body


def simplify(body: list[Instruction], options: CompilationOptions) -> list[Instruction]:
    """Drop the work whose results are unused, and the copies that no hazard needs."""
    return run_passes(
        body, options, prune=prune, forward_copies=forward_copies, coalesce_copies=coalesce_copies
    )
