"""The ops that PopTorch adds to PyTorch. Each also works in plain eager PyTorch."""

from poptorch.blocks import BeginBlock, Block, BlockFunction, NameScope, removeBlocks
from poptorch.ops.control_flow import cond, for_loop
from poptorch.ops.hints import Attribute, MultiConv, nop, recomputationCheckpoint, set_available_memory
from poptorch.ops.host import CPU, ipu_print_tensor
from poptorch.ops.overlap import set_overlap_for_input, set_overlap_for_output
from poptorch.ops.products import serializedMatMul
from poptorch.ops.stand_ins import ctc_beam_search_decoder, custom_op
from poptorch.ops.windows import dynamic_slice, dynamic_update
from poptorch.tracing.losses import identity_loss

__all__ = [
    "CPU",
    "Attribute",
    "BeginBlock",
    "Block",
    "BlockFunction",
    "MultiConv",
    "NameScope",
    "cond",
    "ctc_beam_search_decoder",
    "custom_op",
    "dynamic_slice",
    "dynamic_update",
    "for_loop",
    "identity_loss",
    "ipu_print_tensor",
    "nop",
    "recomputationCheckpoint",
    "removeBlocks",
    "serializedMatMul",
    "set_available_memory",
    "set_overlap_for_input",
    "set_overlap_for_output",
]
