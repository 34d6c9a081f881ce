"""Random state that lasts from run to run."""

from __future__ import annotations

from popxl import dtypes, ops
from popxl._ir import Tensor
from popxl.context import get_main_graph
from popxl.random_seed import create_seeds
from popxl.replica_grouping import ReplicaGrouping
from popxl.tensor import Variable, variable

__all__ = ["create_seed_variable", "next_seed"]


def create_seed_variable(
    seed: int, replica_grouping: ReplicaGrouping | None = None, name: str = "random_seed"
) -> Variable:
    """A variable of the main graph with an unrelated seed for each replica group, by default for each replica."""
    with get_main_graph() as main:
        grouping = replica_grouping or main.ir.replica_grouping(group_size=1)
        seeds = create_seeds(seed, replicas=grouping.num_groups)
        state = variable(seeds, dtypes.uint32, name, replica_grouping=grouping)
    state.holds_seeds = True
    return state


def next_seed(state: Tensor) -> tuple[Tensor, Tensor]:
    """Draw a seed from `state`, and overwrite that. Returns the seed, and the state after the write."""
    seed, following = ops.split_random_seed(state)
    return seed, ops.var_updates.copy_var_update_(state, following)
