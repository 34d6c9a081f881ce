"""Moves between the host, IPUs and tile sets."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from popxl import ops
from popxl._ir import (
    DeviceToHostStream,
    Family,
    HostToDeviceStream,
    Op,
    OpKind,
    Placement,
    Stream,
    Tensor,
    TensorSpec,
    get_current_context,
)
from popxl._ir.context import as_ipu, get_ir
from popxl._ir.naming import its_operand
from popxl._ir.op import create_op
from popxl._ir.placement import placement_of
from popxl.dtype_sets import numeric_dtype
from popxl.errors import DeviceApplicationError
from popxl.ops.define import Result, multi_op, op, statement
from popxl.utils import Array

__all__ = ["host_load", "host_store", "io_tile_copy", "ipu_copy"]

_Handler = TypeVar("_Handler", bound=Callable[..., Any])


def _check_stream(stream: Any, kind: type[Stream]) -> None:
    if not isinstance(stream, kind):
        raise TypeError(f"the stream must be a {kind.__name__}, not {stream!r}")
    if stream.ir is not get_ir():
        raise ValueError(f"{stream} belongs to {stream.ir}, not to {get_ir()}")


@op(family=Family.HOST_TRANSFER, effect=True, channel="stream")
def host_load(h2d_stream: HostToDeviceStream, name: str | None = None) -> Result:
    """A new tensor from the stream. Each execution takes the next slot of the host's array."""
    _check_stream(h2d_stream, HostToDeviceStream)
    return Result(h2d_stream.spec, stream=h2d_stream, name=name)


@statement(family=Family.HOST_TRANSFER, effect=True, channel="stream")
def host_store(d2h_stream: DeviceToHostStream, t: Tensor) -> Result:
    """Send `t`'s current contents to the next slot of the host's array."""
    _check_stream(d2h_stream, DeviceToHostStream)
    if (t.shape, t.dtype) != (d2h_stream.shape, d2h_stream.dtype):
        raise ValueError(f"the stream {d2h_stream.tensor_id} carries {d2h_stream.spec}, not {t.spec}")
    return Result(None, stream=d2h_stream)


@statement(effect=True, colocated=False)
def call_host(handler: Callable[..., Any], ts: Iterable[Tensor], when: Tensor | None = None) -> Result:
    """Pause each replica for which the one-element bool `when` holds, and call `handler(replica, *arrays)`.

    Printing and run-time checks are built on it. An exception from the handler ends the run.
    """
    return Result(None, handler=handler, when=when)


def as_check(handler: _Handler) -> _Handler:
    """Mark a handler of `call_host` as one that always raises. A device that cannot pause calls it after the run."""
    vars(handler)["is_check"] = True
    return handler


def is_check(handler: Callable[..., Any]) -> bool:
    """Whether a handler went through `as_check`."""
    return getattr(handler, "is_check", False) is True


class Reply(NamedTuple):
    """What a handler of `call_host` returns for the `host_reply` ops that follow the call to read."""

    data: bytes


@op(effect=True)
def host_reply(spec: TensorSpec, offset: int) -> Result:
    """A tensor from the bytes of this replica's latest `Reply`."""
    return Result(spec, offset=offset)


@multi_op(effect=True)
def host_function(
    function: Callable[..., Sequence[Array]], ts: Iterable[Tensor], specs: Iterable[TensorSpec]
) -> Result:
    """Pause each replica, and compute `function(replica, *arrays)` on the host. It has no gradient.

    The function returns an array of each spec's shape and dtype. An exception from it ends the run.
    """
    specs = tuple(specs)
    return Result(specs, function=function, types=specs)


@host_function.expansion
def _(function: Callable[..., Sequence[Array]], ts: Sequence[Tensor], types: Sequence[TensorSpec]) -> Any:
    expected = [(spec.shape, np.dtype(numeric_dtype(spec.dtype)).name) for spec in types]
    sizes = [-(-math.prod(spec.shape) * spec.dtype.itemsize // 16) * 16 for spec in types]  # aligned

    def handler(replica: int, *arrays: Array) -> Reply:
        results = list(function(replica, *arrays))
        if (found := [(array.shape, array.dtype.name) for array in results]) != expected:
            raise DeviceApplicationError(f"the host's function must return {expected}, not {found}")
        return Reply(b"".join(a.tobytes().ljust(size, b"\0") for a, size in zip(results, sizes, strict=True)))

    call_host(handler, ts)
    return [host_reply(spec, sum(sizes[:index])) for index, spec in enumerate(types)]


def _route(op: Op) -> tuple[list[Placement], list[Placement]]:
    return [op.attributes["source"]], [op.attributes["destination"]]


@op(family=Family.DEVICE_COPY, placements=_route, named_after=its_operand)
def ipu_copy(t: Tensor, destination: int, source: int | None = None) -> Result:
    """A copy of `t` on the IPU `destination`. `source` defaults to `t`'s IPU."""
    known = placement_of(t)
    if source is None and known is None:
        raise ValueError(f"{t.name} has no IPU yet, because no op makes or uses it. Give `source`")
    start = known or get_current_context().placement
    start = start if source is None else start._replace(ipu=as_ipu(source))
    return Result(t.spec, source=start, destination=start._replace(ipu=as_ipu(destination)))


@op(family=Family.DEVICE_COPY, placements=_route, named_after=its_operand)
def io_tile_copy(t: Tensor) -> Result:
    """A copy of `t` on the other tile set of its IPU. An unplaced `t` goes to the context's tile set."""
    known, here = placement_of(t), get_current_context().placement
    start = known or _other_tiles(here)
    return Result(t.spec, source=start, destination=_other_tiles(start))


def _other_tiles(placement: Placement) -> Placement:
    return Placement(placement.ipu, "compute" if placement.tile_set == "io" else "io")


def move(kind: OpKind, t: Tensor, source: Placement, destination: Placement) -> Tensor:
    """An `ipu_copy` or `io_tile_copy` whose route is known, wherever `t` seems to be."""
    route = {"source": source, "destination": destination}
    return create_op(get_current_context(), kind, (["t"], [t]), route, [t.spec]).outputs[0]


ipu_copy.expansion(lambda t: ops.identity(t))
ipu_copy.gradient(lambda g, source, destination: move(ipu_copy.kind, g, destination, source))
io_tile_copy.expansion(lambda t: ops.identity(t))
io_tile_copy.gradient(lambda g, source, destination: move(io_tile_copy.kind, g, destination, source))
