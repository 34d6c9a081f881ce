"""Run-time checks of indices and labels, for layers."""

from popxl.ops.gathers import gather_ids
from popxl.ops.index_checks import check_indices, checked_cast
from popxl.ops.losses import IGNORE_INDEX_ADVICE

__all__ = ["IGNORE_INDEX_ADVICE", "check_indices", "checked_cast", "gather_ids"]
