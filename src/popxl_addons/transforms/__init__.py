"""Transforms of whole graphs."""

from popxl_addons.transforms.available_memory_proportion import (
    set_available_memory_proportion_by_ipu,
    set_graph_available_memory_proportion_by_ipu,
)
from popxl_addons.transforms.use_fc_pass import disable_fc_pass, enable_fc_pass
