"""Modules, optimisers and execution schemes on top of popxl."""

from popxl import no_backprop
from popxl.extending import register_library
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
from popxl_addons.array_munging import (
    handle_negative_axis,
    pad_axis,
    repeat,
    repeat_axis,
    repeat_shard,
    shard,
    shard2D,
    split2D,
    squeeze_safe,
    tensor_parallel_input,
    tensor_parallel_output,
    unshard,
    unshard2D,
    unshard_arrays,
)
from popxl_addons.graph import BoundGraph, GraphWithNamedArgs
from popxl_addons.graph_cache import GraphCache, function
from popxl_addons.initial_values import deferred_init
from popxl_addons.mode import evaluating, is_training, training
from popxl_addons.module import Module
from popxl_addons.named_replica_grouping import NamedReplicaGrouping
from popxl_addons.named_tensors import NamedTensorData, NamedTensors
from popxl_addons.observations import Observations, observe
from popxl_addons.ops import cross_entropy, cross_entropy_with_grad, fp8_amax_scale, host_load, host_store
from popxl_addons.performance_utils import evaluate_FLOPs, total_FLOPs
from popxl_addons.printing import print_tensor, print_text
from popxl_addons.remote import (
    NamedRemoteBuffers,
    create_remote_buffer,
    load_remote,
    load_remote_graph,
    named_buffers,
    named_variable_buffers,
    store_remote,
    store_remote_graph,
)
from popxl_addons.route_tensor import is_subgraph, route_tensor_into_graph, route_tensors_into_graph
from popxl_addons.seed_variable import seed_variable
from popxl_addons.streams import InputStreams, OutputStreams
from popxl_addons.task_session import (
    CheckpointError,
    TaskSession,
    has_checkpoint,
    initialise_memmap_dir_from_checkpoint,
)
from popxl_addons.transforms.autodiff import autodiff, autodiff_with_accumulation
from popxl_addons.transforms.available_memory_proportion import (
    set_available_memory_proportion_by_ipu,
    set_graph_available_memory_proportion_by_ipu,
)
from popxl_addons.transforms.backprop import Backprop, backward
from popxl_addons.transforms.batch_serialisation import (
    BatchSerialResult,
    RemoteHandle,
    batch_serial_buffer,
    batch_serialise,
    batch_serialise_fwd_and_grad,
)
from popxl_addons.transforms.pipelining import StageContext, pipeline_ops, pipelined_execution
from popxl_addons.transforms.recomputation import recompute_graph
from popxl_addons.transforms.staging import stages_by_placement
from popxl_addons.transforms.use_fc_pass import disable_fc_pass, enable_fc_pass
from popxl_addons.utils import OrderedDict, WeightsDict, timer, write_variables_pb
from popxl_addons.variable_factory import (
    NamedVariableFactories,
    VariableFactory,
    add_replica_sharded_variable_input,
    add_variable_input,
)
from popxl_addons.weights import WeightsError, WeightsReport, load_weights, read_weights, save_weights

GIT_COMMIT: str | None = None  # an installed package has no repository to ask

__all__ = [
    "GIT_COMMIT",
    "Backprop",
    "BatchSerialResult",
    "BoundGraph",
    "CheckpointError",
    "GraphCache",
    "GraphWithNamedArgs",
    "InputStreams",
    "Module",
    "NamedRemoteBuffers",
    "NamedReplicaGrouping",
    "NamedTensorData",
    "NamedTensors",
    "NamedVariableFactories",
    "Observations",
    "OrderedDict",
    "OutputStreams",
    "RemoteHandle",
    "StageContext",
    "TaskSession",
    "VariableFactory",
    "WeightsDict",
    "WeightsError",
    "WeightsReport",
    "add_replica_sharded_variable_input",
    "add_variable_input",
    "autodiff",
    "autodiff_with_accumulation",
    "backward",
    "batch_serial_buffer",
    "batch_serialise",
    "batch_serialise_fwd_and_grad",
    "create_remote_buffer",
    "cross_entropy",
    "cross_entropy_with_grad",
    "deferred_init",
    "disable_fc_pass",
    "dot_tree",
    "enable_fc_pass",
    "evaluate_FLOPs",
    "evaluating",
    "fp8_amax_scale",
    "function",
    "handle_negative_axis",
    "has_checkpoint",
    "host_load",
    "host_store",
    "initialise_memmap_dir_from_checkpoint",
    "initializers",
    "is_subgraph",
    "is_training",
    "layers",
    "load_remote",
    "load_remote_graph",
    "load_weights",
    "module",
    "named_buffers",
    "named_replica_grouping",
    "named_tensors",
    "named_variable_buffers",
    "no_backprop",
    "observe",
    "ops",
    "optimizers",
    "pad_axis",
    "patterns",
    "performance_utils",
    "pipeline_ops",
    "pipelined_execution",
    "print_tensor",
    "print_text",
    "read_weights",
    "recompute_graph",
    "repeat",
    "repeat_axis",
    "repeat_shard",
    "route_tensor_into_graph",
    "route_tensors_into_graph",
    "rts",
    "save_weights",
    "seed_variable",
    "set_available_memory_proportion_by_ipu",
    "set_graph_available_memory_proportion_by_ipu",
    "shard",
    "shard2D",
    "split2D",
    "squeeze_safe",
    "stages_by_placement",
    "store_remote",
    "store_remote_graph",
    "tensor_parallel_input",
    "tensor_parallel_output",
    "testing_utils",
    "timer",
    "total_FLOPs",
    "trainer",
    "training",
    "unshard",
    "unshard2D",
    "unshard_arrays",
    "write_variables_pb",
]

register_library(__name__)
