"""Runs PyTorch models through PopTorch's API, on popxl."""

from poptorch import enums, optim, options, profiling
from poptorch._logging import *
from poptorch.enums import *
from poptorch.errors import *
from poptorch.hardware import *
from poptorch.options import Options, TensorLocationSettings
from poptorch.strategies import *
from popxl.extending import register_library as _register_library

_register_library(__name__)
