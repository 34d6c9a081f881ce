"""Host transfers that make their own streams."""

from __future__ import annotations

from typing import Any

import popxl
from popxl import DeviceToHostStream, HostToDeviceStream, Tensor, ops
from popxl.utils import Array, to_numpy

__all__ = ["host_load", "host_store"]


def host_load(t: Any, dtype: popxl.dtype, name: str) -> tuple[Array, HostToDeviceStream, Tensor]:
    """Load from a new stream shaped like the array `t`. Returns `t` as `dtype`, the stream and the tensor."""
    data = to_numpy(t, dtype)
    stream = popxl.h2d_stream(data.shape, dtype, f"{name}_stream")
    return data, stream, ops.host_load(stream, name)


def host_store(t: Tensor) -> DeviceToHostStream:
    """Send `t` to the host on a new stream, and return the stream."""
    stream = popxl.d2h_stream(t.shape, t.dtype, f"{t.name}_stream")
    ops.host_store(stream, t)
    return stream
