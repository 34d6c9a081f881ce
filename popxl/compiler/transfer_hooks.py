"""Adds the instructions that hand control to Python around each host transfer."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from popxl.compiler.program import Instruction, Program, rewrite_functions
from popxl.ops.transfers import call_host, host_load, host_store

TransferHook = Callable[[Any, int], None]  # takes the stream and the replica

# The attribute of a load whose slot of the host's array may change during the run, so it cannot be read in place.
REFILLED = "refilled"


def _hooked(instruction: Instruction, hook: TransferHook) -> Iterator[Instruction]:
    if instruction.kind not in (host_load.kind, host_store.kind):
        yield instruction
        return
    handler = functools.partial(hook, instruction.attributes["stream"])
    pause = instruction._replace(
        kind=call_host.kind, operands=(), modes="", names=(), attributes={"handler": handler}
    )
    if instruction.kind is host_load.kind:
        yield from (pause, instruction._replace(attributes={**instruction.attributes, REFILLED: True}))
    else:
        yield from (instruction, pause)


def with_transfer_hook(program: Program, hook: TransferHook | None) -> Program:
    """The Program with a call of `hook` before each host load and after each host store."""
    if hook is None:
        return program
    if not callable(hook):
        raise TypeError(f"on_transfer must be a function of a stream and a replica, not {hook!r}")
    main = rewrite_functions(program.main, lambda body: [h for i in body for h in _hooked(i, hook)])
    return dataclasses.replace(program, main=main)
