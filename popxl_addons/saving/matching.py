"""Matches saved keys and values to the variables of a session."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Literal, get_args

import numpy as np

from popxl.tensor import Variable
from popxl.utils import Array
from popxl_addons._shared import abridged, have_same_bytes, logger
from popxl_addons.saving.directory import CheckpointError

ReportMissing = Literal["none", "warn", "error"]

ONE_INSTANCES_ROWS = (
    "has values for the replicas of one instance only, and every instance was given the same ones. "
    "Give each instance the file that it saved"
)


def check_keys(mode: ReportMissing, source: str, own: Collection[str], theirs: Collection[str]) -> None:
    """Deal with the keys that only one side has. Having none in common is always an error."""
    if mode not in get_args(ReportMissing):
        raise ValueError(f'report_missing must be "none", "warn" or "error", not {mode!r}')
    missing = [key for key in own if key not in theirs]
    one_sided = {"missing": missing, "unexpected": [key for key in theirs if key not in own]}
    lines = "".join(f"\n  {what}: {abridged(keys)}" for what, keys in one_sided.items() if keys)
    if own and len(missing) == len(own):
        raise CheckpointError(f"{source} has none of this session's keys, so nothing was loaded:{lines}")
    if lines and mode == "error":
        raise CheckpointError(f"{source} does not match this session, so nothing was loaded:{lines}")
    if lines and mode == "warn":
        logger.warning("%s does not match this session:%s", source, lines)


def fitted(variable: Variable, saved: Array) -> Array:
    """What this process writes to a variable for a value that any number of replicas and instances saved."""
    own, total = variable.ir.instance_replicas, variable.ir.replication_factor
    if variable.holds_seeds and saved.dtype == np.uint32 and saved.shape[-1:] == (2,) and saved.size:
        # The first groups carry on with their own seeds. Any others get unrelated ones, derived from those.
        own_seeds, size = saved.reshape(-1), 2 * variable.replica_grouping.num_groups
        derived = np.random.SeedSequence(own_seeds.tolist()).generate_state(size)
        return np.concatenate([own_seeds, derived])[:size].reshape(variable.shape_on_host)
    if (
        variable.retrieval_mode == "all_replicas"
        and len(own) < total
        and saved.shape == (total, *variable.shape)
    ):
        return saved[own.start : own.stop].reshape(variable.shape_retrieved)
    return saved


def _holds(variable: Variable, array: Array) -> bool:
    """Whether the variable's file has these values already, which may be a row for each replica."""
    mapped = variable.host_copy.array
    if variable.retrieval_mode == "all_replicas" and array.shape == variable.shape_retrieved:
        grouping, own = variable.replica_grouping, variable.ir.instance_replicas
        groups = mapped.reshape(grouping.num_groups, *variable.shape)
        mapped = groups[list(grouping.assignment[own.start : own.stop])].reshape(array.shape)
    is_alike = (mapped.dtype, mapped.shape) == (array.dtype, array.shape)
    return is_alike and have_same_bytes(mapped, array)


def writable(data: Mapping[Variable, Array]) -> dict[Variable, Array]:
    """Leave out the read-only files that hold their data already. Any other read-only file is an error."""
    for variable, array in data.items():
        if variable.host_copy.is_read_only and not _holds(variable, array):
            raise ValueError(
                f"{variable.name} is a read-only np.memmap that holds other values, so nothing was loaded. "
                "Open it with mode='r+' or mode='c'"
            )
    return {variable: array for variable, array in data.items() if not variable.host_copy.is_read_only}
