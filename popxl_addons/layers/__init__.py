"""Layers. Each learns its input size, and the dtype of its parameters, from the tensor that it is built on."""

from popxl_addons.layers.batch_norm import BatchNorm, trainable
from popxl_addons.layers.conv import Conv2D
from popxl_addons.layers.dropout import Dropout
from popxl_addons.layers.embedding import Embedding
from popxl_addons.layers.group_norm import GroupNorm
from popxl_addons.layers.layer_norm import LayerNorm
from popxl_addons.layers.layer_norm_distributed import LayerNormDistributed
from popxl_addons.layers.linear import Linear
from popxl_addons.layers.linear_fp8 import LinearFP8
from popxl_addons.layers.linear_gq import LinearGQ
from popxl_addons.layers.rms_norm import RMSNorm

__all__ = [
    "BatchNorm",
    "Conv2D",
    "Dropout",
    "Embedding",
    "GroupNorm",
    "LayerNorm",
    "LayerNormDistributed",
    "Linear",
    "LinearFP8",
    "LinearGQ",
    "RMSNorm",
    "trainable",
]
