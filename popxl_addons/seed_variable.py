"""A random seed that lasts from run to run."""

from __future__ import annotations

import popxl
from popxl.extending import create_seed_variable
from popxl.tensor import Variable

__all__ = ["seed_variable"]


def seed_variable(
    seed: int, replica_grouping: popxl.ReplicaGrouping | None = None
) -> tuple[Variable, popxl.Tensor]:
    """A variable with an unrelated seed for each replica group, and the `(2,)` uint32 tensor that ops use.

    By default each replica is its own group. The tensor is in the main graph and shares the variable's
    storage, so after `tensor += 1` the next run gets new random numbers. Put the variable in a TaskSession's
    state, and a resumed run continues the sequence. Under another number of groups, the first ones do, and any
    new ones get seeds of their own.
    """
    variable = create_seed_variable(seed, replica_grouping)
    with popxl.get_main_graph():
        # Unlike the variable, a view has an IPU at once, so `copy_to_ipu` needs no source.
        return variable, variable.reshape_(variable.shape)
