"""An independent implementation of PopXL: build IPU programs in Python, and run them on this machine."""

from popxl import (
    _compat,  # importing it installs the private names
    backends,
    dtypes,
    editing,
    errors,
    extending,
    fp8_utils,
    ops,
    random_seed,
    tensor,
    testing,
    tiles,
    transforms,
    utils,
)
from popxl._base.log import configure_from_environment as _configure_logging
from popxl._base.public import wrap_public_modules as _wrap_public_modules
from popxl._base.version import __version__ as __version__
from popxl._ir.op import Op
from popxl.compiler import CompilationOptions
from popxl.context import (
    gcg,
    get_current_graph,
    get_ir,
    get_main_graph,
    gir,
    gmg,
    in_sequence,
    io_tiles,
    ipu,
    name_scope,
    no_backprop,
)
from popxl.dtypes import (
    bfloat16,
    bool,
    complex64,
    complex128,
    double,
    dtype,
    float,
    float8_143,
    float8_152,
    float16,
    float32,
    float64,
    half,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from popxl.editing.custom import custom_op
from popxl.editing.stand_ins import stand_in
from popxl.errors import OutOfMemoryError
from popxl.graph import Graph
from popxl.importers.onnx_entry import from_onnx
from popxl.importers.torch import from_torch
from popxl.ir import Ir
from popxl.linting import lint
from popxl.model import Chip
from popxl.module import Module
from popxl.ops.transfers import call_host
from popxl.random_seed import create_seeds
from popxl.remote_buffer import RemoteBuffer, remote_buffer  # the function then hides its module
from popxl.replica_grouping import ReplicaGrouping
from popxl.report.profile import Profile, estimate
from popxl.session import Session
from popxl.session.poplar_export import export_poplar
from popxl.streams import DeviceToHostStream, HostToDeviceStream, d2h_stream, h2d_stream
from popxl.tensor import (
    DeferredData,
    Tensor,
    TensorByRef,
    TensorSpec,
    constant,
    graph_input,
    graph_output,
    remote_replica_sharded_variable,
    remote_variable,
    replica_sharded_buffer,
    replica_sharded_variable,
    variable,
)
from popxl.tensorlocation import (
    ExecutionContext,
    ReplicatedTensorSharding,
    TensorLocation,
    TensorStorage,
    TileSet,
)
from popxl.transforms import io_tile_exchange, merge_exchange
from popxl.tuning import Split, tune

__all__ = [
    "Chip",
    "CompilationOptions",
    "DeferredData",
    "DeviceToHostStream",
    "ExecutionContext",
    "Graph",
    "HostToDeviceStream",
    "Ir",
    "Module",
    "Op",
    "OutOfMemoryError",
    "Profile",
    "RemoteBuffer",
    "ReplicaGrouping",
    "ReplicatedTensorSharding",
    "Session",
    "Split",
    "Tensor",
    "TensorByRef",
    "TensorLocation",
    "TensorSpec",
    "TensorStorage",
    "TileSet",
    "backends",
    "bfloat16",
    "bool",
    "call_host",
    "complex64",
    "complex128",
    "constant",
    "create_seeds",
    "custom_op",
    "d2h_stream",
    "double",
    "dtype",
    "dtypes",
    "editing",
    "errors",
    "estimate",
    "export_poplar",
    "extending",
    "float",
    "float8_143",
    "float8_152",
    "float16",
    "float32",
    "float64",
    "fp8_utils",
    "from_onnx",
    "from_torch",
    "gcg",
    "get_current_graph",
    "get_ir",
    "get_main_graph",
    "gir",
    "gmg",
    "graph_input",
    "graph_output",
    "h2d_stream",
    "half",
    "in_sequence",
    "int8",
    "int16",
    "int32",
    "int64",
    "io_tile_exchange",
    "io_tiles",
    "ipu",
    "lint",
    "merge_exchange",
    "name_scope",
    "no_backprop",
    "ops",
    "random_seed",
    "remote_buffer",
    "remote_replica_sharded_variable",
    "remote_variable",
    "replica_sharded_buffer",
    "replica_sharded_variable",
    "stand_in",
    "tensor",
    "testing",
    "tiles",
    "transforms",
    "tune",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "utils",
    "variable",
]

_configure_logging()
_wrap_public_modules()
