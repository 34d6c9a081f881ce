"""Lets any function use a buffer that outlasts the run.

A function takes each such buffer that it reaches as one more parameter. Every pass then sees a use, however deep
in a call, as a read or write of an operand, and keeps it in order like any other.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from popxl._ir import Buffer, View
from popxl.compiler.program import UPDATE, Function, Instruction, functions_under

Use = Callable[[Buffer, str], View]  # gives the current function's view of a buffer, to be used in some mode
Rewrite = Callable[[Instruction, Use], Sequence[Instruction]]


def with_shared_buffers(main: Function, rewrite: Rewrite) -> Function:
    """The entry function, with each instruction at any depth replaced by what `rewrite` gives for it."""
    rewritten: dict[Function, _Rewriter] = {}
    for function in functions_under(main):
        rewritten[function] = _Rewriter(function, function is main, rewrite, rewritten)
    return rewritten[main].function


class _Rewriter:
    """Rewrites one function.

    Attributes:
        function: The result.
        modes: How it uses each shared buffer, in the order of its new parameters.
    """

    def __init__(
        self, old: Function, is_main: bool, rewrite: Rewrite, callees: Mapping[Function, _Rewriter]
    ) -> None:
        self._callees, self._is_main = callees, is_main
        self._own: dict[Buffer, Buffer] = {}
        self.modes: dict[Buffer, str] = {}
        body: list[Instruction] = []
        for instruction in old.body:
            body += rewrite(self._call_site(instruction) if instruction.callees else instruction, self._use)
        added = {} if is_main else {self._own[shared]: mode for shared, mode in self.modes.items()}
        self.function = Function(old.name, {**old.parameters, **added}, body)

    def _use(self, shared: Buffer, mode: str) -> View:
        if shared not in self._own:
            self._own[shared] = shared if self._is_main else Buffer(shared.dtype, shared.shape, "parameter")
        if self.modes.get(shared) != UPDATE:
            self.modes[shared] = mode
        return self._own[shared].whole()

    def _call_site(self, call_site: Instruction) -> Instruction:
        calls = call_site.calls()
        done = len(call_site.operands) - sum(len(arguments) for _, arguments in calls)
        operands, modes = list(call_site.operands[:done]), call_site.modes[:done]
        for callee, arguments in calls:
            added = self._callees[callee].modes
            operands += [*arguments, *(self._use(shared, mode) for shared, mode in added.items())]
            modes += call_site.modes[done : done + len(arguments)] + "".join(added.values())
            done += len(arguments)
        callees = tuple(self._callees[callee].function for callee in call_site.callees)
        return call_site._replace(operands=tuple(operands), modes=modes, callees=callees)
