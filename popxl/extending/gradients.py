"""The ops that autodiff makes for convolutions and norms, to recognise with `op.is_a`."""

from popxl.ops.conv import conv_input_grad, conv_weight_grad
from popxl.ops.norms import batch_norm_training_grad, group_norm_grad, rms_norm_grad

__all__ = [
    "batch_norm_training_grad",
    "conv_input_grad",
    "conv_weight_grad",
    "group_norm_grad",
    "rms_norm_grad",
]
