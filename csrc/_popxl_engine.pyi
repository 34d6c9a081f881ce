"""The native engine. `csrc/runtime/plan.h` explains each instruction, and `docs/engine.md` each kernel."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy.typing as npt

# (slot, byte offset, dtype name, shape, strides in elements)
_Operand: TypeAlias = tuple[int, int, str, Sequence[int], Sequence[int]]
# (op, result dtype name, argument values)
_Step: TypeAlias = tuple[str, str, Sequence[int]]
# (inputs, steps, the value of each output, outputs)
_Map: TypeAlias = tuple[Sequence[_Operand], Sequence[_Step], Sequence[int], Sequence[_Operand]]
# (function, (slot, byte offset) per parameter, count)
_Call: TypeAlias = tuple[int, Sequence[tuple[int, int]], int]

INDEX_SLOT: int

def map_steps() -> dict[str, set[str]]:
    """The steps of a map program, each with the dtypes that its last argument may have."""

def step_loop(name: str, dtype: str, result: str, /) -> int:
    """The address of a step's compiled loop, for native code to call. See `csrc/kernels/native.h`."""

def supported_isas() -> list[str]: ...
def active_isa() -> str: ...
def set_active_isa(name: str, /) -> None: ...
def thread_count() -> int: ...
def set_thread_count(count: int, /) -> None: ...

class NativeCode:
    """A function for `native` kernels, which name it by `number`. They keep its owner alive."""

    number: int
    def __init__(self, address: int, owner: object, /) -> None: ...

class Plan:
    def __init__(self, replicas: int, /) -> None: ...
    def add_slot(self, nbytes: int, alignment: int, writable: bool, external: bool) -> int: ...
    def add_input(self, nbytes: int, /) -> int: ...
    def add_output(self, nbytes: int, /) -> int: ...
    def add_grouping(self, groups: Sequence[Sequence[int]], /) -> int:
        """A member of -1 runs in another process, so the host must complete its group's exchanges."""
    def set_undo(
        self, slots: Sequence[int], capacity: int, saves_all: bool, awaits_confirmation: bool
    ) -> None: ...
    def set_scratch(self, slot: int, nbytes: int, /) -> None:
        """Give an external slot its final size, and let replicas that take turns share what is bound to it."""
    def begin_function(self, parameters: Sequence[int], /) -> int: ...
    def kernel(
        self,
        name: str,
        reads: Sequence[_Operand],
        writes: Sequence[_Operand],
        attributes: Mapping[str, int | float | str | Sequence[int]],
        map: _Map | None,
        /,
    ) -> None: ...
    def call(self, call: _Call, /) -> None: ...
    def stepping_call(
        self, function: int, arguments: Sequence[tuple[int, int]], count: int, steps: Sequence[int], /
    ) -> None: ...
    def loop(self, condition: _Operand, call: _Call, /) -> None: ...
    def branch(self, condition: _Operand, then_call: _Call, else_call: _Call, /) -> None: ...
    def host_load(self, stream: int, target: _Operand, borrow: bool, /) -> None: ...
    def host_store(self, stream: int, source: _Operand, /) -> None: ...
    def entry_load(
        self, table: _Operand, sources: _Operand, offset: _Operand, target: _Operand, borrow: bool, /
    ) -> None: ...
    def entry_release(self, slot: int, /) -> None: ...
    def exchange(self, grouping: int, source: _Operand, target: _Operand, tag: int, /) -> None: ...
    def permute(
        self, grouping: int, source: _Operand, target: _Operand, tag: int, senders: Sequence[int], /
    ) -> None: ...
    def suspend(self, condition: _Operand | None, operands: Sequence[_Operand], tag: int, /) -> None: ...

class UndoFile:
    """An empty file for the large entries of undo logs. It keeps a duplicate of the descriptor."""

    def __init__(self, descriptor: int, /) -> None: ...
    def seconds_writing(self) -> float: ...

class Executor:
    def __init__(self, plan: Plan, timed: bool = False) -> None: ...
    def bind(self, slot: int, replica: int, array: npt.NDArray[Any], /) -> None:
        """Give an external slot its memory on one replica. This abandons a suspended run."""
    def lend(
        self, number: int, entries: npt.NDArray[Any], first_entry: int, file: npt.NDArray[Any] | None, /
    ) -> None:
        """Number an array of whole entries, for a table's sources to name. An empty one ends that loan.

        `file` is an unwritten mapping that holds the array. Its pages are given back after each use.
        """
    def forget_copies(self, memory: npt.NDArray[Any], /) -> None:
        """Drop the packed copies of the weights in this contiguous memory, which the host is writing."""
    def run(
        self,
        inputs: Sequence[npt.NDArray[Any]],
        outputs: Sequence[npt.NDArray[Any]],
        transfers: int,
        defers_signal: bool = False,
    ) -> bool:
        """Run from the start. False if replicas are suspended, out of transfers, or wait at exchanges.

        With `defers_signal`, what the first signal handler raises in a committed run waits for the run's end.
        """
    def confirm(self) -> None:
        """Count a run that has reached its end, if the plan awaits confirmation."""
    def recover(self) -> int | None:
        """Undo any run that was not counted, and return how many were. None if that run had committed."""
    def keep_undo_in(self, file: UndoFile | None, /) -> None:
        """Free the undo logs, which use this file from now on, or only memory."""
    def saved_bytes(self) -> int:
        """What the replicas saved in the last run, to be able to undo it."""
    def resume(self) -> bool:
        """Go on with a run that returned False. The result is as for `run`."""
    def suspensions(self) -> list[tuple[int, int, list[bytes]]]:
        """The replica, tag and operand contents of each suspended replica."""
    def call_stack(self, replica: int) -> list[tuple[int, int, int]]:
        """Each function under way, outermost first: its number, its next instruction and its unfinished passes."""
    def pending_exchanges(self) -> list[int | None]:
        """Per replica, the tag of the exchange it waits at."""
    def exchange_memory(self, replica: int, /) -> tuple[npt.NDArray[Any], npt.NDArray[Any]]:
        """The bytes of the source and the target where a replica waits. They are valid until it goes on."""
    def pass_exchange(self, replica: int, /) -> None:
        """Let a replica go on at the next `resume`, once its target is filled."""
    def kernel_seconds(self) -> list[float]:
        """If timed, the time spent so far in each kernel, in the plan's order."""
    def transfer_counts(self) -> list[int]:
        """The most transfers that any replica made, for each input and then each output."""
