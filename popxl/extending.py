"""For libraries that are built on popxl, such as transforms and front ends. `popxl.editing` has the graph edits."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from popxl._base.arguments import as_int, signature_of
from popxl._base.collector import collector_paused
from popxl._base.durable import (
    PathLike,
    duplicate,
    locked,
    replace_file,
    replacing_file,
    replacing_files,
    staging,
    sync,
)
from popxl._base.enums import PascalCaseEnum
from popxl._base.hints import not_a_tensor
from popxl._base.host_data import plain_array
from popxl._base.interrupts import interrupts_held
from popxl._base.log import set_level as set_log_level
from popxl._base.public import register_library
from popxl._base.source import SourceLine, names_user_line, user_line
from popxl._compat import refuse
from popxl._ir.context import as_ipu, get_current_context
from popxl._ir.graph import Graph, has_effects, recording, tagging
from popxl._ir.op import PORTABLE_TAG
from popxl._ir.session_options import SessionOptions, VirtualGraphMode
from popxl._ir.tensor.remote_variables import declared_shard_count
from popxl.backends.cpu.addresses import sparse_zeros
from popxl.distributed.job import has_joined as has_joined_job
from popxl.distributed.job import join as join_job
from popxl.distributed.job import join_early as join_job_early
from popxl.distributed.job import leave as leave_job
from popxl.distributed.job import synchronize as synchronize_job
from popxl.distributed.launch import Launch, current_launch
from popxl.ops.gathers import gather_ids
from popxl.ops.index_checks import check_indices, checked_cast
from popxl.ops.losses import IGNORE_INDEX_ADVICE
from popxl.session.devices import DeviceInfo, DeviceType, chip_of_system, hardware_device
from popxl.session.replica_rows import gather_replicas, is_one_instances_rows
from popxl.session.session import progress_of
from popxl.transforms.autodiff.reloads import check_no_reloads

__all__ = [
    "IGNORE_INDEX_ADVICE",
    "DeviceInfo",
    "DeviceType",
    "Launch",
    "OpenBlocks",
    "PascalCaseEnum",
    "PathLike",
    "SessionOptions",
    "SourceLine",
    "VirtualGraphMode",
    "as_int",
    "as_ipu",
    "check_indices",
    "check_no_reloads",
    "checked_cast",
    "chip_of_system",
    "collector_paused",
    "current_launch",
    "declared_shard_count",
    "duplicate",
    "gather_ids",
    "gather_replicas",
    "hardware_device",
    "has_effects",
    "has_joined_job",
    "interrupts_held",
    "is_one_instances_rows",
    "join_job",
    "join_job_early",
    "leave_job",
    "locked",
    "names_user_line",
    "not_a_tensor",
    "open_blocks",
    "plain_array",
    "portable",
    "progress_of",
    "recording",
    "refuse",
    "register_library",
    "replace_file",
    "replacing_file",
    "replacing_files",
    "set_log_level",
    "signature_of",
    "sparse_zeros",
    "staging",
    "sync",
    "synchronize_job",
    "user_line",
]


class OpenBlocks(NamedTuple):
    """What the open with-blocks say about the next op.

    Attributes:
        graphs: The graphs that have been entered, with the current one last. There may be none.
        ipu: The current IPU.
        tile_set: `"compute"` or `"io"`.
        name_scopes: The open name scopes, outermost first.
        backprop: False under `no_backprop`.
    """

    graphs: tuple[Graph, ...]
    ipu: int
    tile_set: str
    name_scopes: tuple[str, ...]
    backprop: bool


def open_blocks() -> OpenBlocks:
    """Where this thread's next op would go."""
    context = get_current_context()
    return OpenBlocks(context.graphs, *context.placement, context.name_scopes, context.backprop)


@contextmanager
def portable() -> Iterator[None]:
    """A block or decorator for what Graphcore's libraries also have: `lint` calls none of its ops an extension."""
    with tagging(PORTABLE_TAG):
        yield
