"""Every op. Each adds a node to the current graph; a trailing underscore means a view or an in-place write."""

import inspect as _inspect
import typing as _typing

from popxl.ops import collectives, subscript, tiles, utils, var_updates
from popxl.ops.activations import *
from popxl.ops.arithmetic import *
from popxl.ops.assign import *
from popxl.ops.bits import *
from popxl.ops.call import *
from popxl.ops.casts import *
from popxl.ops.collectives.primitives import *
from popxl.ops.conditional import *
from popxl.ops.contraction import *
from popxl.ops.conv import *
from popxl.ops.ctc import *
from popxl.ops.ctc_decoding import *
from popxl.ops.division import *
from popxl.ops.dynamic import *
from popxl.ops.float8 import *
from popxl.ops.gathers import *
from popxl.ops.indexing import *
from popxl.ops.linear_algebra import *
from popxl.ops.logic import *
from popxl.ops.losses import *
from popxl.ops.masks import *
from popxl.ops.norms import *
from popxl.ops.onehot_and_histogram import *
from popxl.ops.packing import *
from popxl.ops.padding import *
from popxl.ops.pooling import *
from popxl.ops.printing import *
from popxl.ops.random import *
from popxl.ops.reductions import *
from popxl.ops.remote import *
from popxl.ops.repeat import *
from popxl.ops.resampling import *
from popxl.ops.rotary import *
from popxl.ops.scale_factors import *
from popxl.ops.scans import *
from popxl.ops.scatters import *
from popxl.ops.shapes import *
from popxl.ops.slices import *
from popxl.ops.sorting import *
from popxl.ops.special import *
from popxl.ops.stacking import *
from popxl.ops.transcendental import *
from popxl.ops.transfers import *
from popxl.ops.trigonometry import *
from popxl.ops.while_loop import *

if not _typing.TYPE_CHECKING:  # a type checker follows the imports above, but cannot evaluate this
    __all__ = ["collectives", "utils", "var_updates"]
    __all__ += [name for name in dir() if name[0] != "_" and not _inspect.ismodule(globals()[name])]
