"""`Options` and the classes of its groups."""

from poptorch.errors import ConfigFileError
from poptorch.options.groups import (
    TensorLocationSettings,
    _DistributedOptions,
    _JitOptions,
    _PrecisionOptions,
    _TensorLocationOptions,
    _TrainingOptions,
)
from poptorch.options.popart_keys import _PopartOptions
from poptorch.options.top_level import Options
from poptorch.strategies import *
