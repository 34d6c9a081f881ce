"""Execution strategies, which give each block a stage and an IPU."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, ClassVar

from poptorch.enums import AutoStage, Liveness
from poptorch.errors import Error, require

__all__ = [
    "ParallelPhasedExecution",
    "Phase",
    "PipelinedExecution",
    "SerialPhasedExecution",
    "ShardedExecution",
    "Stage",
]


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _call_text(callee: object, arguments: Sequence[object]) -> str:
    return f"{type(callee).__name__}({', '.join(map(repr, arguments))})"


class Stage:
    """Blocks that run together on one IPU, given by their `user_id`s."""

    def __init__(self, *block_ids: str) -> None:
        for block_id in block_ids:
            require(isinstance(block_id, str), f"a block's id must be a string, not {block_id!r}")
        self._blocks = block_ids
        self._ipu: int | None = None

    @property
    def blocks(self) -> tuple[str, ...]:
        """The ids of its blocks."""
        return self._blocks

    def ipu(self, ipu: int) -> Stage:
        """Put the stage on this IPU, whatever its blocks ask for."""
        require(isinstance(ipu, numbers.Integral) and ipu >= 0, f"an IPU is a number from 0 up, not {ipu!r}")
        self._ipu = int(ipu)
        return self

    def __repr__(self) -> str:
        return _call_text(self, self._blocks) + ("" if self._ipu is None else f".ipu({self._ipu})")


class Phase:
    """Stages that are on the chips at one time. Block ids in their place form a single stage."""

    def __init__(self, *arg: Stage | str | Sequence[Stage | str]) -> None:
        members = [member for given in arg for member in _listed(given)]
        are_stages = all(isinstance(member, Stage) for member in members)
        self.stages: list[Stage] = members if are_stages else [Stage(*members)]

    def stage(self, idx: int) -> Stage:
        """Its stage at this position."""
        return self.stages[idx]

    def ipus(self, *ipus: int) -> Phase:
        """Give each of its stages an IPU."""
        require(len(ipus) == len(self.stages), f"{len(ipus)} IPUs were given for {len(self.stages)} stages")
        for stage, ipu in zip(self.stages, ipus, strict=True):
            stage.ipu(ipu)
        return self

    def __repr__(self) -> str:
        return _call_text(self, self.stages)


class ExecutionStrategy:
    """What the four strategies share. A strategy holds nothing of any compilation, so it can be reused."""

    is_pipelined: ClassVar[bool] = False
    is_phased: ClassVar[bool] = False

    def __init__(self, stages: Sequence[Stage], auto_stage: AutoStage | None = None) -> None:
        self._stages, self._auto_stage = list(stages), auto_stage
        self._numbers: dict[str, int] = {}
        for number, stage in enumerate(stages):
            for block in stage.blocks:
                require(block not in self._numbers, f"the block {block!r} is listed twice")
                self._numbers[block] = number

    @property
    def lists_stages(self) -> bool:
        """Whether it knows only the blocks that it was given."""
        return self._auto_stage is None

    def stage(self, block_id: str) -> Stage:
        """The stage that lists a block."""
        listed = ", ".join(map(repr, self._numbers)) or "no blocks"
        require(block_id in self._numbers, f"the block {block_id!r} is unknown: the strategy lists {listed}")
        return self._stages[self._numbers[block_id]]

    def place(self, user_id: str, ipu_id: int | None, met: dict[str, tuple[int, int]]) -> tuple[int, int]:
        """The stage and IPU of a block that opens. `met` starts empty at each compilation, and is filled here."""
        if self._auto_stage is None:
            chosen = self.stage(user_id)._ipu
            stage, ipu_id = self._numbers[user_id], ipu_id if chosen is None else chosen
        elif user_id in met:
            stage = met[user_id][0]
        elif self._auto_stage is AutoStage.AutoIncrement:
            stage = len(met) + 1
        elif ipu_id is not None:
            stage = ipu_id
        else:
            raise AssertionError(
                f"the block {user_id!r} has no ipu_id, which AutoStage.SameAsIpu takes for its stage. Give it one, "
                "or give the strategy AutoStage.AutoIncrement or a list of stages"
            )
        first = met.setdefault(user_id, (stage, stage if ipu_id is None else ipu_id))
        return first if ipu_id is None else (stage, ipu_id)

    def backendOptions(self) -> dict[str, Any]:
        """Its entries in `Options.toDict()`."""
        return {"execution_mode": 0 if self.is_pipelined else 2 if self.is_phased else 1}


class PipelinedExecution(ExecutionStrategy):
    """Stages work on different micro-batches at once.

    It takes an `AutoStage`, by default `SameAsIpu`, or for each stage a `Stage`, a block id or a list of ids.
    """

    is_pipelined: ClassVar[bool] = True

    def __init__(self, *args: AutoStage | Stage | str | Sequence[str]) -> None:
        first = args[0] if args else AutoStage.SameAsIpu
        if isinstance(first, AutoStage):
            require(len(args) < 2, "an AutoStage must be a strategy's only argument")
            super().__init__([], first)
        else:
            super().__init__([arg if isinstance(arg, Stage) else Stage(*_listed(arg)) for arg in args])

    def __repr__(self) -> str:
        return _call_text(self, self._stages or [self._auto_stage])


class ShardedExecution(PipelinedExecution):
    """One stage works at a time. It takes the arguments of `PipelinedExecution`."""

    is_pipelined: ClassVar[bool] = False


class _PhasedExecution(ExecutionStrategy):
    """Stages are numbered in order through all the phases."""

    is_phased: ClassVar[bool] = True

    def __init__(self, *phases: Phase | Stage | str | Sequence[Stage | str]) -> None:
        require(phases, f"{type(self).__name__} needs at least one phase")
        self._phases = [phase if isinstance(phase, Phase) else Phase(phase) for phase in phases]
        self.liveness = Liveness.AlwaysLive
        self.separate_backward_phase = False
        super().__init__([stage for phase in self._phases for stage in phase.stages])

    def phase(self, phase: int) -> Phase:
        """The phase with this number."""
        count = len(self._phases)
        require(
            isinstance(phase, int) and 0 <= phase < count,
            f"the phases are 0 to {count - 1}, unlike {phase!r}",
        )
        return self._phases[phase]

    def useSeparateBackwardPhase(self, use: bool = True) -> Any:
        """Keep the last forward phase apart from the first backward one. It changes no result."""
        self.separate_backward_phase = bool(use)
        return self

    def backendOptions(self) -> dict[str, Any]:
        """Its entries in `Options.toDict()`."""
        return super().backendOptions() | {
            "serial_phases_execution": isinstance(self, SerialPhasedExecution),
            "separate_backward_phase": self.separate_backward_phase,
            "tensors_liveness": int(self.liveness),
        }

    def __repr__(self) -> str:
        settings = f"liveness={self.liveness.name}, separate_backward_phase={self.separate_backward_phase}"
        return f"{_call_text(self, self._phases)[:-1]}, {settings})"


class SerialPhasedExecution(_PhasedExecution):
    """Phases take turns on the IPUs. Each argument is a `Phase`, a list of stages, or the block ids of one stage."""

    def setTensorsLiveness(self, liveness: Liveness) -> SerialPhasedExecution:
        """Choose when activations leave the chip. It changes no result."""
        require(isinstance(liveness, Liveness), f"liveness must be a poptorch.Liveness, not {liveness!r}")
        self.liveness = liveness
        return self


class ParallelPhasedExecution(_PhasedExecution):
    """Even phases run on even IPUs and odd phases on odd ones. The arguments are `SerialPhasedExecution`'s."""

    def sendTensorsOffChipAfterFwd(self, off_chip: bool = True) -> ParallelPhasedExecution:
        """Move activations off the chip between the forward and backward passes. It changes no result."""
        self.liveness = Liveness.OffChipAfterFwd if off_chip else Liveness.AlwaysLive
        return self

    def place(self, user_id: str, ipu_id: int | None, met: dict[str, tuple[int, int]]) -> tuple[int, int]:
        """The stage and IPU of a block that opens. `met` starts empty at each compilation, and is filled here."""
        stage, ipu = super().place(user_id, ipu_id, met)
        phase = next(n for n, phase in enumerate(self._phases) if self._stages[stage] in phase.stages)
        if phase % 2 != ipu % 2:
            raise Error(
                f"the block {user_id!r} is in phase {phase} and on IPU {ipu}, but in ParallelPhasedExecution even "
                "phases need even IPUs, and odd phases odd ones"
            )
        return stage, ipu
