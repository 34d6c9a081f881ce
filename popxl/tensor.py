"""Tensors, their types and the functions that make them."""

from popxl._ir.tensor.base import (
    Constant,
    HostScalarTensor,
    HostTensor,
    Tensor,
    TensorByRef,
    TensorLike,
    host_tensor_types,
)
from popxl._ir.tensor.creation import constant, graph_input, graph_output, variable
from popxl._ir.tensor.remote_variables import (
    remote_replica_sharded_variable,
    remote_variable,
    replica_sharded_buffer,
    replica_sharded_variable,
)
from popxl._ir.tensor.spec import TensorSpec
from popxl._ir.tensor.variables import DeferredData, Variable

__all__ = [
    "Constant",
    "DeferredData",
    "HostScalarTensor",
    "HostTensor",
    "Tensor",
    "TensorByRef",
    "TensorLike",
    "TensorSpec",
    "Variable",
    "constant",
    "graph_input",
    "graph_output",
    "host_tensor_types",
    "remote_replica_sharded_variable",
    "remote_variable",
    "replica_sharded_buffer",
    "replica_sharded_variable",
    "variable",
]
