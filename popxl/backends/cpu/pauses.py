"""Finds where a replica may wait for others, since only what is live there needs memory of the replica's own."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from popxl._ir import Buffer
from popxl.backends.collectives import EXCHANGES
from popxl.compiler import Function, Instruction
from popxl.compiler.memory import lifetimes
from popxl.ops.transfers import call_host


def pauses_of(functions: Sequence[Function]) -> dict[Function, list[int]]:
    """The positions in each function at which a replica may wait, there or in a callee. Callees come first.

    It waits at an exchange, for the host, and before the write that commits a run, which may be any lasting one.
    """
    given_persistent: set[Buffer] = set()

    def is_persistent(buffer: Buffer) -> bool:
        return buffer.role in ("variable", "remote") or buffer in given_persistent

    for function in reversed(functions):
        for callee, arguments in (call for i in function.body if i.callees for call in i.calls()):
            given = zip(callee.parameters, arguments, strict=True)
            given_persistent.update(parameter for parameter, view in given if is_persistent(view.buffer))
    pauses: dict[Function, list[int]] = {}
    for function in functions:
        pauses[function] = [
            position
            for position, i in enumerate(function.body)
            if i.kind in EXCHANGES
            or i.kind is call_host.kind
            or any(pauses[callee] for callee in i.callees)
            or any(is_persistent(view.buffer) for view in i.written)
        ]
    return pauses


def between_pauses(body: Sequence[Instruction], pauses: Sequence[int]) -> set[Buffer]:
    """The temporaries that are live at none of these positions."""
    return {
        buffer
        for buffer, (first, last) in lifetimes(body).items()
        if bisect.bisect_left(pauses, first) == bisect.bisect_right(pauses, last)
    }
