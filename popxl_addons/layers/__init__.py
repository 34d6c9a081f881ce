"""Layers. Each learns its input size, and the dtype of its parameters, from the tensor that it is built on."""

from popxl_addons.layers.batch_norm import *
from popxl_addons.layers.conv import *
from popxl_addons.layers.dropout import *
from popxl_addons.layers.embedding import *
from popxl_addons.layers.group_norm import *
from popxl_addons.layers.layer_norm import *
from popxl_addons.layers.layer_norm_distributed import *
from popxl_addons.layers.linear import *
from popxl_addons.layers.linear_fp8 import *
from popxl_addons.layers.linear_gq import *
from popxl_addons.layers.rms_norm import *
