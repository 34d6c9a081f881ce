"""Modules, optimisers and execution schemes on top of popxl."""

from popxl_addons import (
    dot_tree,
    initializers,
    module,
    named_replica_grouping,
    named_tensors,
    ops,
    optimizers,
    performance_utils,
)
from popxl_addons.graph import BoundGraph, GraphWithNamedArgs
from popxl_addons.graph_cache import GraphCache, function
from popxl_addons.initial_values import deferred_init
from popxl_addons.mode import evaluating, is_training, training
from popxl_addons.module import Module
from popxl_addons.named_replica_grouping import NamedReplicaGrouping
from popxl_addons.named_tensors import NamedTensorData, NamedTensors
from popxl_addons.ops import cross_entropy, cross_entropy_with_grad, fp8_amax_scale, host_load, host_store
from popxl_addons.performance_utils import evaluate_FLOPs, total_FLOPs
from popxl_addons.variable_factory import (
    NamedVariableFactories,
    VariableFactory,
    add_replica_sharded_variable_input,
    add_variable_input,
)

GIT_COMMIT: str | None = None  # an installed package has no repository to ask
