"""The seeds of a model's random ops."""

from __future__ import annotations

from collections.abc import Hashable

from popxl import dtypes, ops
from popxl.tensor import Tensor, constant, graph_input


class Seeds:
    """Derives a seed for each random op from one input of the graph, which the first such op adds.

    Attributes:
        input: That input, if there is one.
        next: Its value for the next call of the graph.
    """

    def __init__(self) -> None:
        self.input: Tensor | None = None
        self._numbers: dict[Hashable, int] = {}

    def for_replica(self) -> Tensor:
        """The seed of this replica's call."""
        if self.input is None:
            self.input = graph_input((2,), dtypes.uint32, "random_seed")
            self.next = ops.create_random_seed(self.input, constant(2**32 - 1, dtypes.uint32))
            replica = ops.cast(ops.replication_index(), dtypes.uint32)
            self._for_replica: Tensor = ops.create_random_seed(self.input, replica)
        return self._for_replica

    def for_op(self, key: Hashable, replica_seed: Tensor) -> Tensor:
        """The seed of one random op. Backward code that repeats the op has the same key, and so the same seed."""
        number = self._numbers.setdefault(key, len(self._numbers))
        return ops.create_random_seed(replica_seed, constant(number, dtypes.uint32))
