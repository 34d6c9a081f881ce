"""The work for one micro-batch, before it is spread over IPUs and put in loops."""

from __future__ import annotations

from dataclasses import dataclass, field

import popxl
from popxl import Op, Tensor, TensorSpec, editing


@dataclass
class MicroBatch:
    """A graph with no transfers, copies or writes, which the program clones op by op.

    Each op is in a *stage*, and each stage on one IPU. Without pipelining, a stage is just an IPU.

    Attributes:
        graph: The forward ops and, in training, then the backward ones.
        seed: The graph's input for this micro-batch's random numbers.
        is_pipelined: Whether values flow only to later stages, and the backward ops have stages of their own.
        inputs: The graph's input for each of the model's.
        weights: The same for each initializer that is not a constant.
        results: The anchors, the loss and the gradients, by id.
        statistics: The next value of each weight that is a running statistic.
        specs: The type that the user sees for every tensor that is computed, by id.
        ipus: The IPU of each stage.
        stages: The stage of each op.
        loss_scaling: The graph's input for it, if it can change.
        has_own_seeds: Whether a node that draws random numbers has the attribute `seed`.
    """

    graph: popxl.Graph
    seed: Tensor
    is_pipelined: bool
    inputs: dict[str, Tensor] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    results: dict[str, Tensor] = field(default_factory=dict)
    statistics: dict[str, Tensor] = field(default_factory=dict)
    specs: dict[str, TensorSpec] = field(default_factory=dict)
    ipus: list[int] = field(default_factory=lambda: [0])
    stages: dict[Op, int] = field(default_factory=dict)
    loss_scaling: Tensor | None = None
    has_own_seeds: bool = False

    def home(self, t: Tensor) -> int:
        """The stage that makes a tensor or, for an input of the graph, the first that reads it."""
        if t.producer is not None:
            return self.stages[t.producer]
        return min((self.stages[op] for op in t.consumers), default=0)

    def mirror(self, stage: int) -> int:
        """The backward stage of a forward one. The last forward stage is its own."""
        return len(self.ipus) - 1 - stage if self.is_pipelined else stage

    def assign(self, op: Op, stage: int) -> None:
        """Put an op in a stage or, in a pipeline, in a later one if its operands are not ready before."""
        ready = (self.stages[t.producer] for t in op.inputs if t.producer and self.is_pipelined)
        self.stages[op] = max([stage, *ready])

    def gather_statistics(self) -> None:
        """In a pipeline, read each statistic in the stage that writes it, or a micro-batch would get an old value."""
        while self.is_pipelined and (late := self._early_readers()):
            for op, stage in list(self.stages.items()):
                self.assign(op, late.get(op, stage))

    def _early_readers(self) -> dict[Op, int]:
        """The ops that read a statistic before the stage that writes it, each with that stage."""
        return {
            op: self.home(value)
            for name, value in self.statistics.items()
            for op in self.weights[name].consumers
            if self.stages[op] < self.home(value)
        }

    def move_ops(self, ipus: list[int]) -> None:
        """Put each op on the IPU that this list gives for its stage."""
        moved: dict[int, list[Op]] = {}
        for op, stage in self.stages.items():
            if op.ipu != ipus[stage]:
                moved.setdefault(ipus[stage], []).append(op)
        for ipu, group in moved.items():
            editing.set_ipu(group, ipu)
