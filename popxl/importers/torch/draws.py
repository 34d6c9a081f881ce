"""The seeds of a model's random ops."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from popxl import dtypes, ops
from popxl.context import ipu
from popxl.importers.torch.aliasing import by_name, is_aten
from popxl.importers.torch.placing import Placer
from popxl.tensor import Tensor, constant, graph_input


def is_random(op: Any) -> bool:
    """Whether an op may draw numbers."""
    return is_aten(op) and (
        torch.Tag.nondeterministic_seeded in op.tags or (op.namespace == "prims" and op._opname == "normal")
    )


def may_draw(op: Any, args: Any, kwargs: Any) -> bool:
    """As `is_random`, but not if the arguments switch that off."""
    if not is_random(op):
        return False
    given = {a.name: a.default_value for a in op._schema.arguments} | by_name(op, args, kwargs)
    return all(
        given.get(switch) not in (0, False) for switch in ("dropout_p", "dropout", "training", "train")
    )


class Draws:
    """Derives a seed for each draw from one input of the graph, which the first draw adds.

    Attributes:
        seed: That input, if there is one.
    """

    def __init__(self, placer: Placer) -> None:
        self.seed: Tensor | None = None
        self._placer = placer
        self._replica_seed: Tensor | None = None
        self._numbers: dict[Hashable, int] = {}

    def replica_seed(self) -> Tensor:
        """The seed of this replica's call, on the current IPU."""
        if self._replica_seed is None:
            self.seed = graph_input((2,), dtypes.uint32, "random_seed")
            replica = ops.cast(ops.replication_index(), dtypes.uint32)
            self._replica_seed = ops.create_random_seed(self._placer.fetch(self.seed), replica)
        return self._placer.fetch(self._replica_seed)  # type: ignore[no-any-return]

    def seed_for(self, draw: Hashable, replica_seed: Tensor) -> Tensor:
        """The seed of one draw. Backward code that repeats a draw gets the same."""
        number = self._numbers.setdefault(draw, len(self._numbers))
        return ops.create_random_seed(replica_seed, constant(number, dtypes.uint32))

    def next_seed(self) -> Tensor:
        """The seed for the next call of the graph."""
        assert self.seed is not None
        with ipu(self._placer.home(self.seed)):
            return ops.create_random_seed(self.seed, constant(2**32 - 1, dtypes.uint32))
