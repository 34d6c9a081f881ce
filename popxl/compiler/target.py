"""What the compiler and a Session ask of a back end."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from popxl._ir import Buffer, OpKind, Rule, TensorSpec
from popxl.utils import Array

if TYPE_CHECKING:
    from popxl.compiler.options import CompilationOptions
    from popxl.compiler.program import Program


class OpQuery:
    """An op that may or may not exist yet.

    Attributes:
        kind: The op's name, such as `"matmul"`.
        definition: The op's traits. It is what `ops.matmul.kind` holds, and may be given in place of the name.
        attributes: The arguments that are not tensors.
        operands: The type of each operand by name. A list of tensors is a tuple of them.
        results: The types of the results.
    """

    def __init__(
        self,
        kind: str | OpKind,
        attributes: Mapping[str, Any],
        operands: Mapping[str, Any],
        results: tuple[TensorSpec, ...],
    ) -> None:
        self.definition = OpKind.named(kind) if isinstance(kind, str) else kind
        self.kind = self.definition.name
        self.attributes, self.operands, self.results = attributes, operands, results

    def __repr__(self) -> str:
        return f"OpQuery({self.kind!r}, {self.attributes}, {self.operands}, {self.results})"

    @property
    def specs(self) -> list[TensorSpec]:
        """The types of all operands, then of the results."""
        operands = [value if isinstance(value, tuple) else (value,) for value in self.operands.values()]
        return [*(spec for group in operands for spec in group), *self.results]

    @property
    def elements(self) -> int:
        """The number of elements in all operands and results."""
        return sum(math.prod(spec.shape) for spec in self.specs)


class Unsupported(NamedTuple):
    """A back end's refusal of an op. A composite is then decomposed, and a primitive is an error."""

    reason: str


class Executable(ABC):
    """A loaded Program, with the device's state: the variables of each replica.

    Attributes:
        outlives_detach: Whether `read` and `write` still reach the same values after `detach` and `unload`.
        spares_host_memory: Whether its memory is this process's, so that the host copies of what it writes had
            better wait on disk.
        defers_interrupts: Set before each run. If True, the first Ctrl-C should wait for the end of a run that
            can no longer be undone.
    """

    outlives_detach = False
    spares_host_memory = False
    defers_interrupts = False

    @abstractmethod
    def write(self, buffer: Buffer, replica: int, start: int, data: Array) -> None:
        """Overwrite a persistent buffer, from element `start`, with a flat array."""

    def write_shared(self, buffer: Buffer, replicas: Sequence[int], start: int, data: Array) -> None:
        """As `write`, to each of several replicas. A back end may hold and send the data once."""
        for replica in replicas:
            self.write(buffer, replica, start, data)

    def borrows(self, buffer: Buffer) -> bool:
        """Whether a Session should `lend` it the data of a buffer, where it can."""
        return False

    def lend(self, buffer: Buffer, replicas: Sequence[int], start: int, data: Array) -> None:
        """As `write_shared`, but it may keep `data`, which it never writes. That changes only before another `lend`."""
        self.write_shared(buffer, replicas, start, data)

    def holds(self, buffer: Buffer, replica: int, start: int, data: Array) -> bool:
        """Whether it still has the very memory of `data` there, so that reading into that would change nothing."""
        return False

    def forget_variables(self) -> None:  # noqa: B027
        """The variables will all be sent again before they are next used, so it may give up their memory."""

    @abstractmethod
    def read(self, buffer: Buffer, replica: int, start: int, out: Array) -> None:
        """Fill a flat array from a persistent buffer, from element `start`."""

    @abstractmethod
    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], transfers: int) -> Sequence[int]:
        """Run once, and return the most transfers that a replica made on each input and then each output.

        There is a contiguous array for each of the Program's streams, laid out as (transfer, replica, data).
        A stream that runs out is an error.
        """

    def recover(self) -> int | None:
        """After `run` has raised, undo that run unless it had finished, and return how many runs have finished.

        None means that the variables may hold half an update. Asking again gives the same answer.
        """
        return None

    def attach(self) -> None:  # noqa: B027
        """Take the hardware, unless it is held already. A Session calls it before it sends its weights."""

    def detach(self) -> None:  # noqa: B027
        """Let others use the hardware. Variables are sent again after the next `attach`."""

    def unload(self) -> None:  # noqa: B027
        """Free the device's memory at once, on eviction. An executable that is just dropped gets no call."""


class Backend(ABC):
    """Turns Programs into something that runs."""

    name: str
    has_chip_arithmetic = False  # True if it applies `Program.numerics` itself. For others the compiler does
    runs_while_loops = False  # True if it repeats the callee of a `while_loop` while its first operand holds
    kernel_backend: Backend | None = (
        None  # what says which ops a `tiles.map` kernel may keep, if not this one
    )
    borrows_entries = False  # True if it runs the instructions for lent tables in `remote_memory.py`
    expanded_kinds: frozenset[OpKind | str] = frozenset()  # the ops that `expansion` is asked about

    @abstractmethod
    def cost(self, query: OpQuery) -> float | Unsupported:
        """What running the op whole costs, in the back end's own unit, or why it cannot."""

    def expansion(self, query: OpQuery) -> Rule | None:
        """The back end's own decomposition of an op that it declines, which may be a primitive."""
        return None

    def group_cost(self, queries: Sequence[OpQuery]) -> float | Unsupported:
        """The cost of consecutive ops, each of which feeds the next. Fusion may make it less than their sum."""
        total = 0.0
        for query in queries:
            cost = self.cost(query)
            if isinstance(cost, Unsupported):
                return cost
            total += cost
        return total

    def open_device(self) -> None:  # noqa: B027
        """Start the device, before the first `load`."""

    def close_device(self) -> None:  # noqa: B027
        """Stop the device, after the last Program was unloaded."""

    @abstractmethod
    def load(self, program: Program, options: CompilationOptions) -> Executable:
        """Prepare a Program in which it accepts every instruction."""
