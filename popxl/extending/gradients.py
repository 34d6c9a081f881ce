"""The ops that autodiff makes for sums, convolutions and norms, to recognise with `op.is_a`."""

from popxl.ops.arithmetic import add_n
from popxl.ops.conv import conv_input_grad, conv_weight_grad
from popxl.ops.norms import batch_norm_training_grad, group_norm_grad, rms_norm_grad

__all__ = [
    "add_n",
    "batch_norm_training_grad",
    "conv_input_grad",
    "conv_weight_grad",
    "group_norm_grad",
    "rms_norm_grad",
]
