"""Passes over one function's instructions, and the driver that runs them."""

from __future__ import annotations

import operator
from collections.abc import Callable

from popxl.compiler.options import CompilationOptions
from popxl.compiler.passes.copies import coalesce_copies, forward_copies
from popxl.compiler.passes.prune import prune
from popxl.compiler.passes.verify import verify_body
from popxl.compiler.program import Instruction

Pass = Callable[[list[Instruction]], list[Instruction]]


def is_same_body(body: list[Instruction], other: list[Instruction]) -> bool:
    """Whether both hold the very same instructions, as after a pass that found nothing to do."""
    return len(body) == len(other) and all(map(operator.is_, body, other))


def run_passes(body: list[Instruction], options: CompilationOptions, **passes: Pass) -> list[Instruction]:
    """Run the passes in order, except those whose names are disabled."""
    verified: list[Instruction] = []
    for name, rewrite in passes.items():
        if options.enables(name):
            body = rewrite(body)
            if options.verify_passes and not is_same_body(body, verified):
                verify_body(body, name)
                verified = list(body)
    return body


def simplify(body: list[Instruction], options: CompilationOptions) -> list[Instruction]:
    """Drop the work whose results are unused, and the copies that no hazard needs."""
    return run_passes(
        body, options, prune=prune, forward_copies=forward_copies, coalesce_copies=coalesce_copies
    )
