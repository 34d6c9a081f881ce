"""Decides how each conditional and while loop is written when there are several replicas.

Poplar rejects a branch around a stream, a remote copy or a collective, unless its condition is declared equal on all
replicas. A false declaration may hang the run.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator

from popxl import ops
from popxl._ir import Family
from popxl.backends.poplar.fusion import MAP
from popxl.compiler import Function, Instruction, Program
from popxl.compiler.program import COPY, READ, WRITE, functions_under
from popxl.ops.collectives.primitives import all_gather_rows
from popxl.ops.indexing import iota
from popxl.ops.remote import ENTRY_TRANSFERS
from popxl.ops.transfers import call_host, host_reply, is_check

_KEEP_EQUAL = (MAP, COPY, ops.bitcast.kind, iota.kind)
_MAKE_EQUAL = (ops.collectives.replicated_all_reduce.kind, all_gather_rows.kind)


def _meets(instruction: Instruction) -> bool:
    """Whether all replicas must reach the instruction."""
    kind = instruction.kind
    if kind is call_host.kind:
        return not is_check(instruction.attributes["handler"])
    if kind.family is Family.COLLECTIVE and "group" in instruction.attributes:
        return bool(instruction.attributes["group"].group_size > 1)
    return kind.family is Family.HOST_TRANSFER or kind in ENTRY_TRANSFERS or kind is host_reply.kind


def _may_differ(functions: list[Function], program: Program) -> set[Hashable]:
    """The buffers that may ever differ between replicas. The host can write each replica's variables apart."""
    anything = object()
    flows: dict[Hashable, list[Hashable]] = defaultdict(list)
    flows[anything] += program.variables.values()
    for function in functions:
        for i in function.body:
            written = [view.buffer for view in i.written]
            flows[function] += [*written, *i.callees]  # a function differs if only some replicas run it
            if i.has_condition:
                flows[i.operands[0].buffer] += [*written, *i.callees]
            for callee, arguments in i.calls():
                for argument, (parameter, mode) in zip(arguments, callee.parameters.items(), strict=True):
                    flows[argument.buffer] += [parameter] * (mode != WRITE)
                    flows[parameter] += [argument.buffer] * (mode != READ)
            if i.callees:
                continue
            has_floats = any(view.dtype.is_floating_point for view in i.operands)
            if program.numerics.stochastic_rounding and (has_floats or i.kind is MAP):
                flows[anything] += written
            elif i.kind in _KEEP_EQUAL or i.kind.family is Family.DEVICE_COPY:
                for view, mode in zip(i.operands, i.modes, strict=True):
                    flows[view.buffer] += written * (mode != WRITE)
            elif i.kind not in _MAKE_EQUAL or i.attributes["group"].group_size < program.replicas:
                flows[anything] += written
    reached = [anything]
    for node in reached:
        reached += flows.pop(node, ())
    return set(reached)


class Branches:
    """The conditionals that hold something which all replicas must reach. Instructions are known by their ids.

    Attributes:
        proved: Those whose condition is equal on all replicas, whatever the data.
        deferring: For those that only call the host, as a print does: these calls, which are made after the branch.
        deferred: All such calls.
        checked: For the others, whose condition a collective compares first: what the replicas must all reach.
        apart: The instructions that only some replicas may run.
    """

    def __init__(self, main: Function, program: Program) -> None:
        self.proved: set[int] = set()
        self.deferring: dict[int, list[Instruction]] = {}
        self.deferred: set[int] = set()
        self.checked: dict[int, Instruction] = {}
        functions = functions_under(main) if program.replicas > 1 else []
        instructions = [i for function in functions for i in function.body]
        self._first: dict[Function, Instruction | None] = {}
        for function in functions:
            self._first[function] = next(filter(None, map(self._meeting_in, function.body)), None)
        conditionals = [
            (i, found) for i in instructions if i.has_condition and (found := self._meeting_in(i))
        ]
        self._uses = Counter(id(used) for i in instructions for used in (i, *i.callees))
        differing = _may_differ(functions, program) if conditionals else set()
        for conditional, meeting in reversed(conditionals):  # outer ones first
            if id(meeting) in self.deferred:
                continue
            if conditional.operands[0].buffer not in differing:
                self.proved.add(id(conditional))
            elif all(calls := list(self._plain_calls(conditional))):
                self.deferring[id(conditional)] = list(filter(None, calls))
                self.deferred.update(map(id, calls))
            else:
                self.checked[id(conditional)] = meeting
        equal = self.proved | self.checked.keys()
        parting = [f for i in instructions if i.has_condition and id(i) not in equal for f in i.callees]
        under = {function for branch in set(parting) for function in functions_under(branch)}
        self.apart = {id(i) for function in under for i in function.body}

    def _meeting_in(self, instruction: Instruction) -> Instruction | None:
        inner = (self._first[callee] for callee in instruction.callees)
        return instruction if _meets(instruction) else next(filter(None, inner), None)

    def _plain_calls(self, site: Instruction) -> Iterator[Instruction | None]:
        """The host calls under a call site in order, with None for anything that cannot wait until its end."""
        for callee in filter(self._first.get, site.callees):
            if self._uses[id(callee)] > 1 or site.most_trips != 1:
                yield None
                return
            for i in callee.body:
                if _meets(i):
                    yield i if i.kind is call_host.kind and self._uses[id(i)] == 1 else None
                yield from self._plain_calls(i)
