"""Traces a model once, with the PyTorch importer. `front_end.py` has the entry."""

from poptorch.tracing.front_end import Traced, Tracer
from poptorch.tracing.hooks import registerPostCompileHook, registerPreCompileHook
from poptorch.tracing.losses import identity_loss
from poptorch.tracing.state import isRunningOnIpu
