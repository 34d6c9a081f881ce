"""Optimisers for a tree of parameters, their hooks, and the Adam step for a single variable."""

from popxl_addons.optimizers.adam import LAMB, Adam, AdaMax, AdamOptimizerStep, AdamW
from popxl_addons.optimizers.adaptive import AdaDelta, AdaGrad, RMSprop
from popxl_addons.optimizers.hooks import (
    clip_global_norm,
    clip_values,
    global_norm,
    l1_decay,
    l2_decay,
    map_gradients,
    reduce_over_replicas,
)
from popxl_addons.optimizers.location import Location
from popxl_addons.optimizers.loss_scaling import AutomaticLossScaling, DynamicLossScaling
from popxl_addons.optimizers.optimizer import Optimizer
from popxl_addons.optimizers.parameter import Hook, Parameter
from popxl_addons.optimizers.sgd import SGD

__all__ = [
    "LAMB",
    "SGD",
    "AdaDelta",
    "AdaGrad",
    "AdaMax",
    "Adam",
    "AdamOptimizerStep",
    "AdamW",
    "AutomaticLossScaling",
    "DynamicLossScaling",
    "Hook",
    "Location",
    "Optimizer",
    "Parameter",
    "RMSprop",
    "clip_global_norm",
    "clip_values",
    "global_norm",
    "l1_decay",
    "l2_decay",
    "map_gradients",
    "reduce_over_replicas",
]
