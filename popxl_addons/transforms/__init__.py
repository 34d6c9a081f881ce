"""Transforms of whole graphs."""

from popxl_addons.transforms import repeat_graph
from popxl_addons.transforms.autodiff import *
from popxl_addons.transforms.available_memory_proportion import *
from popxl_addons.transforms.backprop import *
from popxl_addons.transforms.batch_serialisation import *
from popxl_addons.transforms.pipelining import *
from popxl_addons.transforms.recomputation import *
from popxl_addons.transforms.staging import *
from popxl_addons.transforms.use_fc_pass import *
