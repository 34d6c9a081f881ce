"""In-place updates for optimisers. They compute in float32, round once, and never broadcast."""

from popxl.ops.assign import copy_var_update_
from popxl.ops.var_updates.accumulators import (
    accumulate_,
    accumulate_mean_,
    accumulate_moving_average_,
    accumulate_moving_average_square_,
    accumulate_square_,
    accumulator_scale_,
    accumulator_zero_,
)
from popxl.ops.var_updates.adam import adam_updater, adam_var_update, adamax_updater, lamb_updater
from popxl.ops.var_updates.sparse import sparse_accumulate_

__all__ = [
    "accumulate_",
    "accumulate_mean_",
    "accumulate_moving_average_",
    "accumulate_moving_average_square_",
    "accumulate_square_",
    "accumulator_scale_",
    "accumulator_zero_",
    "adam_updater",
    "adam_var_update",
    "adamax_updater",
    "copy_var_update_",
    "lamb_updater",
    "sparse_accumulate_",
]
