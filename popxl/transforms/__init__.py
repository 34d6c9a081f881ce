"""Transforms from graphs to graphs."""

from popxl.transforms.autodiff import ExpectedConnection, ExpectedConnectionType, GradGraphInfo, autodiff
from popxl.transforms.autodiff.replay import without_effects
from popxl.transforms.autodiff.writes import bookkeeping
from popxl.transforms.exchange import io_tile_exchange, merge_exchange
from popxl.transforms.ipu_copies import insert_ipu_copies, remove_ipu_copies
from popxl.transforms.sharding import auto_shard
from popxl.transforms.sums import decompose_sum

__all__ = [
    "ExpectedConnection",
    "ExpectedConnectionType",
    "GradGraphInfo",
    "auto_shard",
    "autodiff",
    "bookkeeping",
    "decompose_sum",
    "insert_ipu_copies",
    "io_tile_exchange",
    "merge_exchange",
    "remove_ipu_copies",
    "without_effects",
]
