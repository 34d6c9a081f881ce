"""Transforms of whole graphs."""

from popxl_addons.transforms import repeat_graph
from popxl_addons.transforms.autodiff import autodiff, autodiff_with_accumulation
from popxl_addons.transforms.available_memory_proportion import (
    set_available_memory_proportion_by_ipu,
    set_graph_available_memory_proportion_by_ipu,
)
from popxl_addons.transforms.backprop import Backprop, backward
from popxl_addons.transforms.batch_serialisation import (
    BatchSerialResult,
    RemoteHandle,
    batch_serial_buffer,
    batch_serialise,
    batch_serialise_fwd_and_grad,
)
from popxl_addons.transforms.pipelining import StageContext, pipeline_ops, pipelined_execution
from popxl_addons.transforms.recomputation import recompute_graph
from popxl_addons.transforms.staging import stages_by_placement
from popxl_addons.transforms.use_fc_pass import disable_fc_pass, enable_fc_pass

__all__ = [
    "Backprop",
    "BatchSerialResult",
    "RemoteHandle",
    "StageContext",
    "autodiff",
    "autodiff_with_accumulation",
    "backward",
    "batch_serial_buffer",
    "batch_serialise",
    "batch_serialise_fwd_and_grad",
    "disable_fc_pass",
    "enable_fc_pass",
    "pipeline_ops",
    "pipelined_execution",
    "recompute_graph",
    "repeat_graph",
    "set_available_memory_proportion_by_ipu",
    "set_graph_available_memory_proportion_by_ipu",
    "stages_by_placement",
]
