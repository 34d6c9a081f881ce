"""PyTorch's optimisers, with loss scaling, clipping, accumulation types and the device's state."""

from poptorch.optim.base import Optimizer, VariableAttributes
from poptorch.optim.optimizers import LAMB, SGD, Adam, AdamW, RMSprop

__all__ = ["LAMB", "SGD", "Adam", "AdamW", "Optimizer", "RMSprop", "VariableAttributes"]
