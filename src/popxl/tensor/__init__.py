"""Tensors, their types and the functions that make them."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from popxl.tensor.base import Constant, Tensor
from popxl.tensor.creation import constant, graph_input, graph_output, variable
from popxl.tensor.deferred import DeferredData
from popxl.tensor.remote_variables import (
    remote_replica_sharded_variable,
    remote_variable,
    replica_sharded_buffer,
    replica_sharded_variable,
)
from popxl.tensor.spec import TensorSpec
from popxl.tensor.variables import Variable

# Arrays, torch tensors and nested sequences are all iterable.
host_tensor_types = (np.ndarray, Iterable)
HostTensor: TypeAlias = np.ndarray[Any, Any] | Iterable[Any]
HostScalarTensor: TypeAlias = HostTensor | int | float | bool
TensorLike: TypeAlias = Tensor | HostScalarTensor


if TYPE_CHECKING:  # any Tensor may be passed
    TensorByRef: TypeAlias = Tensor
else:

    class TensorByRef(Tensor):
        """Annotates a parameter of a traced function whose writes reach the caller's tensor."""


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
