"""Clones a micro-batch into the program, with the copies between IPUs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import popxl
from popart.lowering.micro_batch import MicroBatch
from popxl import Op, Tensor, editing, ops
from popxl.extending import recording
from popxl.tensor import Constant


class StageWriter:
    """Adds a micro-batch's ops to the current graph, and records the stage of every op that is added.

    Attributes:
        stages: The stage of each op that was added in an `at` block.
    """

    def __init__(self, batch: MicroBatch) -> None:
        self.stages: dict[Op, int] = {}
        self._batch = batch
        # By IPU, and then by the batch's tensor.
        self._values: dict[int, dict[Tensor, Tensor]] = defaultdict(dict)
        self._readers: dict[Tensor, list[Callable[[], object]]] = defaultdict(list)
        self._homes: dict[Tensor, int] = {}

    @contextmanager
    def at(self, stage: int) -> Iterator[None]:
        """Put the block's ops in a stage, and on its IPU. An inner block wins."""
        with popxl.ipu(self._batch.ipus[stage]), recording(popxl.gcg()) as created:
            yield
        for op in created:
            self.stages.setdefault(op, stage)

    def bind(self, t: Tensor, value: Tensor, stage: int | None = None) -> None:
        """Give one of the batch's inputs the value that it has in a stage, by default its home."""
        self._homes[t] = self._batch.home(t) if stage is None else stage
        self._values[self._batch.ipus[self._homes[t]]][t] = value

    def spread(self, t: Tensor) -> None:
        """Copy an input to each other IPU that reads it now, in no stage, and so once for a whole pipeline."""
        source = self._batch.ipus[self._homes[t]]
        for ipu in sorted({op.ipu for op in t.consumers} - {source}):
            with popxl.ipu(source):
                self._values[ipu][t] = ops.ipu_copy(self._values[source][t], ipu, source)

    def when_ready(self, t: Tensor, reader: Callable[[], object]) -> None:
        """Have `write` call a function as soon as a tensor has its value."""
        self._readers[t].append(reader)

    def value(self, t: Tensor, stage: int) -> Tensor:
        """One of the batch's tensors, on a stage's IPU."""
        ipus = self._batch.ipus
        here = self._values[ipus[stage]]
        if t not in here and isinstance(t, Constant):
            here[t] = popxl.constant(t.data, t.dtype, t.name)
        previous = self._homes.get(t, stage)
        # In a pipeline a value goes from stage to stage, so that no stage has to touch two IPUs.
        for following in range(previous + 1, stage + 1) if self._batch.is_pipelined else [stage]:
            source, target = ipus[previous], ipus[following]
            if t not in here and t not in self._values[target]:
                with self.at(previous):
                    self._values[target][t] = ops.ipu_copy(self._values[source][t], target, source)
            previous = following
        return here[t]

    def write(self) -> None:
        """Add the batch's ops."""
        for t in [t for t in self._readers if t.producer is None]:
            self._announce(t)
        for op, stage in self._batch.stages.items():
            for t in op.inputs:
                if not isinstance(t, Constant):
                    self.value(t, stage)
            with self.at(stage):
                editing.clone_ops(op, self._values[op.ipu])
            self._homes.update(dict.fromkeys(op.outputs, stage))
            for t in op.outputs:
                self._announce(t)

    def _announce(self, t: Tensor) -> None:
        for reader in self._readers.pop(t, ()):
            reader()
