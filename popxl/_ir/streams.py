"""Streams between the host and the device."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from popxl import dtypes
from popxl._base.arguments import Shape
from popxl._base.handle import Handle
from popxl._base.source import SourceLine, user_line
from popxl._ir.context import get_current_context
from popxl._ir.tensor.spec import TensorSpec

if TYPE_CHECKING:
    from popxl._ir.graph import Graph
    from popxl._ir.ir import Ir

S = TypeVar("S", bound="Stream")


@dataclass(frozen=True, eq=False)
class Stream(Handle):
    """Carries tensors of one spec. Each executed transfer takes the next slot of the host's array.

    Attributes:
        ir: The Ir that the stream is in.
        source: The user's line that made it.
        tensor_id: Its name, unique among the ids of the main graph.
        spec: The shape and dtype together.
    """

    ir: Ir
    source: SourceLine
    tensor_id: str
    spec: TensorSpec
    _number: int

    def __init__(self) -> None:
        raise NotImplementedError("streams come from popxl.h2d_stream and popxl.d2h_stream")

    @classmethod
    def _create(cls: type[S], shape: Iterable[int], dtype: dtypes.DTypeLike, name: str) -> S:
        context = get_current_context()
        main = context.graph.main_graph
        stream = object.__new__(cls)
        vars(stream).update(ir=main.ir, source=user_line(), spec=TensorSpec(shape, dtype))
        tensor_id = main._free_name("/".join((*context.name_scopes, str(name))))
        vars(stream).update(tensor_id=tensor_id, _number=len(main._stream_ids))
        main._stream_ids.add(tensor_id)
        return stream

    @property
    def dtype(self) -> dtypes.dtype:
        """The element type."""
        return self.spec.dtype

    @property
    def shape(self) -> Shape:
        """The shape of one transfer on one replica."""
        return self.spec.shape

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.tensor_id!r} {self.spec}]"


class HostToDeviceStream(Stream):
    """A stream that `ops.host_load` reads."""

    _tensor_hint = "ops.host_load reads one from the stream"


class DeviceToHostStream(Stream):
    """A stream that `ops.host_store` writes."""

    _tensor_hint = "Use the tensor that ops.host_store sent to the stream"


class StreamSet(set[S]):
    """A set that iterates in the order in which its streams were made, so that it can be zipped with data."""

    def __iter__(self) -> Iterator[S]:
        return iter(sorted(super().__iter__(), key=lambda stream: stream._number))


def h2d_stream(shape: Iterable[int], dtype: dtypes.DTypeLike, name: str | None = None) -> HostToDeviceStream:
    """A new stream from the host. `shape` is that of one transfer on one replica."""
    return HostToDeviceStream._create(shape, dtype, name or "h2d_stream")


def d2h_stream(shape: Iterable[int], dtype: dtypes.DTypeLike, name: str | None = None) -> DeviceToHostStream:
    """A new stream to the host. `shape` is that of one transfer on one replica."""
    return DeviceToHostStream._create(shape, dtype, name or "d2h_stream")


def streams_of(graphs: Iterable[Graph], kind: type[S]) -> StreamSet[S]:
    """The streams of one direction that the graphs' own ops use, in creation order."""
    channels = (op.channel for graph in graphs for op in graph.ops)
    return StreamSet(channel for channel in channels if isinstance(channel, kind))
