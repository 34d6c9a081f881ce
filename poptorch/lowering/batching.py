"""Cuts a call's tensors into micro-batches, and joins the micro-batches' results."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from poptorch.enums import CommGroupType
from poptorch.errors import Error, require
from poptorch.lowering.outputs import Returned
from poptorch.options import Options
from popxl import DeviceToHostStream, HostToDeviceStream
from popxl.extending import plain_array
from popxl.utils import Array, downcast_np_dtypes
from popxl_addons.trainer import OutputStream

_NARROWED = {torch.int64: torch.int32, torch.float64: torch.float32}


def as_tensor(array: Array) -> torch.Tensor:
    """A tensor that shares an array's memory."""
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)  # which `from_numpy` refuses


def converted(array: Array, dtype: np.dtype[Any], what: str, location: str = "") -> Array:
    """A C-ordered copy in a dtype. An integer that does not fit is an error."""
    if dtype.kind not in "iu":
        with np.errstate(over="ignore"):
            return array.astype(dtype, order="C")
    result = array.astype(dtype, order="C")
    if np.count_nonzero(changed := result != array):
        raise Error(f"{what} holds {array[changed][0]}, which does not fit {dtype}", location)
    return result


class Batching:
    """Axis 0 of an argument holds its micro-batches in the order (iterations, accumulation, input groups).

    Attributes:
        micro_batches: How many each replica handles in a call.
        replicas: Those of this process.
    """

    def __init__(self, options: Options) -> None:
        self._iterations = options.device_iterations
        self._accumulation = options.Training.gradient_accumulation
        self.replicas, size = options.replication_factor, options.input_group_size
        self.micro_batches, self._groups = self._iterations * self._accumulation, options.input_groups
        replicas = np.arange(self.replicas)
        is_orthogonal = options.input_cgt == CommGroupType.Orthogonal
        self._group_of = replicas % self._groups if is_orthogonal else replicas // size
        self._first_of = np.unique(self._group_of, return_index=True)[1]

    def example(self, name: str, t: torch.Tensor) -> torch.Tensor:
        """A tensor with the shape and dtype that `forward` sees of an argument."""
        count, length = self.micro_batches * self._groups, len(t) if t.ndim else 1
        require(
            length % count == 0,
            f"axis 0 of {name} has the length {length}, which must be a multiple of {count}: deviceIterations "
            f"({self._iterations}) * gradientAccumulation ({self._accumulation}) * replicationFactor "
            f"({self.replicas}) / the input group size ({self.replicas // self._groups})",
        )
        shape = (length // count, *t.shape[1:]) if t.ndim else ()
        return torch.empty(shape, dtype=_NARROWED.get(t.dtype, t.dtype))

    def splitter(self, name: str, stream: HostToDeviceStream) -> Callable[[torch.Tensor], Array]:
        """A function from an argument to the array for its stream."""
        dtype, what = np.dtype(stream.dtype.as_numpy()), f"the argument {name}"
        shape = self.host_shape(stream)
        by_group = (self.micro_batches, self._groups, *stream.shape) if self._groups < self.replicas else None

        def split(t: torch.Tensor) -> Array:
            array = plain_array(t) if t.dtype is torch.bfloat16 else t.numpy(force=True)
            if array.dtype != dtype:
                array = converted(array, dtype, what)
            elif not ((flags := array.flags).c_contiguous and flags.aligned):
                array = array.copy()
            if by_group:
                array = array.reshape(by_group).take(self._group_of, axis=1)
            return array.reshape(shape)

        return split

    def joiner(self, output: OutputStream, returned: Returned) -> Callable[[Array], torch.Tensor]:
        """A function from the array of an output's stream to a tensor with the micro-batches joined on axis 0."""
        count, own = output.transfers * self.replicas if returned.is_batched else 1, output.spec.shape
        shape = own if count == 1 else (count * own[0], *own[1:]) if own else (count,)
        dtype = np.dtype(output.spec.dtype.as_numpy())
        dtype = np.dtype(downcast_np_dtypes.get(dtype, dtype))
        size, is_whole = math.prod(shape), count == self.micro_batches * self.replicas

        def join(array: Array) -> torch.Tensor:
            array = (array if is_whole else array.reshape(-1)[:size]).reshape(shape)
            if array.dtype != dtype:
                return as_tensor(converted(array, dtype, returned.title, returned.location))
            return as_tensor(array if is_whole else array.copy())  # a view would keep the unused slots alive

        return join

    def host_shape(self, stream: HostToDeviceStream | DeviceToHostStream) -> tuple[int, ...]:
        """That of the array which a session takes for a stream."""
        return (*(size for size in (self.micro_batches, self.replicas) if size > 1), *stream.shape)

    def by_group(self, t: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        """The value of an argument, from each replica's micro-batches of it. A group gives its first replica's."""
        if self._groups < self.replicas:
            rows = t.reshape(
                self.micro_batches, self.replicas, t.numel() // (self.micro_batches * self.replicas)
            )
            t = rows[:, self._first_of]
        return t.reshape(shape)
