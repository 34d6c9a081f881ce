"""Modules, optimisers and execution schemes on top of popxl."""

from popxl import no_backprop as no_backprop
from popxl.extending import register_library as _register_library
from popxl_addons import (
    dot_tree,
    initializers,
    layers,
    module,
    named_replica_grouping,
    named_tensors,
    ops,
    optimizers,
    patterns,
    performance_utils,
    rts,
    testing_utils,
    trainer,
)
from popxl_addons.array_munging import *
from popxl_addons.debugging import *
from popxl_addons.graph import *
from popxl_addons.graph_cache import *
from popxl_addons.initial_values import *
from popxl_addons.mode import *
from popxl_addons.module import *
from popxl_addons.named_replica_grouping import NamedReplicaGrouping as NamedReplicaGrouping
from popxl_addons.named_tensors import *
from popxl_addons.observations import *
from popxl_addons.ops.cross_entropy import *
from popxl_addons.ops.fp8_amax_scale import *
from popxl_addons.ops.streams import *
from popxl_addons.performance_utils import *
from popxl_addons.remote import *
from popxl_addons.route_tensor import *
from popxl_addons.seed_variable import *
from popxl_addons.streams import *
from popxl_addons.task_session import *
from popxl_addons.transforms.autodiff import *
from popxl_addons.transforms.available_memory_proportion import *
from popxl_addons.transforms.backprop import *
from popxl_addons.transforms.batch_serialisation import *
from popxl_addons.transforms.pipelining import *
from popxl_addons.transforms.recomputation import *
from popxl_addons.transforms.staging import *
from popxl_addons.transforms.use_fc_pass import *
from popxl_addons.utils import *
from popxl_addons.variable_factory import *
from popxl_addons.weights import *

GIT_COMMIT: str | None = None  # an installed package has no repository to ask

_register_library(__name__)
