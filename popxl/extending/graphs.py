"""Building and examining graphs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from popxl._base.collector import collector_paused
from popxl._base.traversal import post_order, reachable
from popxl._ir.context import get_current_context
from popxl._ir.graph import Graph, has_effects, recording, tagging
from popxl._ir.op import PORTABLE_TAG
from popxl._ir.tensor.relocation import relocate_variable
from popxl._ir.tensor.remote_variables import declared_shard_count, shard_count
from popxl.editing.cloning import clone_graph_body, counterpart
from popxl.editing.stand_ins import rotate_heads
from popxl.transforms.autodiff.remote_paths import check_no_reloads
from popxl.transforms.sharding.costs import op_costs

__all__ = [
    "OpenBlocks",
    "check_no_reloads",
    "clone_graph_body",
    "collector_paused",
    "counterpart",
    "declared_shard_count",
    "has_effects",
    "op_costs",
    "open_blocks",
    "portable",
    "post_order",
    "reachable",
    "recording",
    "relocate_variable",
    "rotate_heads",
    "shard_count",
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
