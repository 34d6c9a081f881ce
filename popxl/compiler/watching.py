"""Adds the instructions that hand chosen tensors to the host, each time that they get a value.

Lowering puts a probe after the op, before any pass can remove or fuse its result. A graph is lowered once, so each
scope that calls it then gets a copy of the function, whose probes report under that scope's names.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from popxl._base.traversal import post_order
from popxl._ir import OpKind, Tensor
from popxl.compiler.program import Function, Instruction, Program
from popxl.compiler.tensor_paths import Scopes, TensorPath, TensorPaths
from popxl.ops.repeat import REPEAT
from popxl.ops.transfers import call_host
from popxl.ops.while_loop import WHILE
from popxl.utils import Array

# Takes the path, the global index of the replica, and a value that it must copy if it keeps it.
Listener = Callable[[TensorPath, int, Array], None]

PROBE = OpKind("probe", effect=True)  # reads one view, which holds the value of its attribute `tensor`


class _Use(NamedTuple):
    """A function under some scopes. A loop's iteration is a function that calls the body for the same op, `loop`."""

    function: Function
    scopes: Scopes = ()
    loop: int | None = None


class Watch:
    """Some of an Ir's tensors, and who is told of their values.

    Attributes:
        tensors: What `compile` must add a probe for.
    """

    def __init__(self, paths: TensorPaths) -> None:
        self._callee_scopes = paths.callee_scopes
        self._handlers: dict[tuple[Tensor, Scopes], list[Callable[[int, Array], None]]] = {}
        self.tensors: set[Tensor] = set()

    def add(self, paths: Iterable[TensorPath], listener: Listener) -> None:
        """Have a listener called with each value of these."""
        for path in paths:
            self.tensors.add(path.tensor)
            self._handlers.setdefault((path.tensor, path.callers), []).append(
                functools.partial(listener, path)
            )

    def connect(self, program: Program) -> Program:
        """The Program with calls to the host in place of its probes."""
        probed = set[Function]()
        for function in program.functions:
            if any(i.kind is PROBE for i in function.body) or not probed.isdisjoint(function.callees):
                probed.add(function)

        def callees(site: Instruction, caller: _Use) -> list[_Use]:
            op_id, scopes, loop = site.origin.op_id, caller.scopes, None
            if site.callees and op_id != caller.loop:
                scopes = self._callee_scopes[op_id, scopes]
                loop = op_id if site.origin.kind in (REPEAT.name, WHILE.name) else None
            return [_Use(f, scopes, loop) if f in probed else _Use(f) for f in site.callees]

        new: dict[_Use, Function] = {}
        for use in post_order(
            _Use(program.main),
            lambda use: [c for i in use.function.body if use.function in probed for c in callees(i, use)],
        ):
            function = use.function
            if function not in probed:
                new[use] = function
                continue
            body: list[Instruction] = []
            for instruction in function.body:
                if instruction.kind is PROBE:
                    self._report(instruction, use.scopes, body)
                else:
                    body.append(
                        instruction._replace(callees=tuple(map(new.__getitem__, callees(instruction, use))))
                    )
            new[use] = Function(function.name, function.parameters, body)
        return dataclasses.replace(program, main=new[_Use(program.main)])

    def _report(self, probe: Instruction, callers: Scopes, body: list[Instruction]) -> None:
        """Go ahead of the checks of the op's results, so that the value that stops a run is recorded."""
        position = len(body)
        while position and _is_check_of(body[position - 1], probe):
            position -= 1
        body[position:position] = [
            probe._replace(kind=call_host.kind, names=("ts",), attributes={"handler": handler})
            for handler in self._handlers.get((probe.attributes["tensor"], callers), ())
        ]


def _is_check_of(instruction: Instruction, probe: Instruction) -> bool:
    only_reads = instruction.kind.effect and not instruction.written
    return only_reads and instruction.kind is not call_host.kind and instruction.origin == probe.origin
