"""Runs PyTorch models through PopTorch's API, on popxl."""

from poptorch import _impl, _poplar_executor, enums, optim, options, poptorch_core, profiling
from poptorch._logging import *
from poptorch.blocks import *
from poptorch.data import *
from poptorch.enums import *
from poptorch.errors import *
from poptorch.executor import *
from poptorch.hardware import *
from poptorch.ops import *
from poptorch.options import Options, TensorLocationSettings
from poptorch.strategies import *
from poptorch.structures import *
from poptorch.tracing import identity_loss, isRunningOnIpu, registerPostCompileHook, registerPreCompileHook
from popxl.extending import register_library as _register_library

_register_library(__name__)
