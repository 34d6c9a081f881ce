"""Ordered, named collections of host streams."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar, overload

import popxl
from popxl.streams import Stream

__all__ = ["InputStreams", "OutputStreams"]

S = TypeVar("S", bound=Stream)
C = TypeVar("C", bound="_Streams[Any]")


class _Streams(Generic[S]):
    """Streams of one direction, found by attribute, name, position or slice. Iterating yields the streams."""

    _kind: type[S]
    _create: Callable[..., S]

    def __init__(self, /, **specs: tuple[Iterable[int], popxl.dtype] | popxl.TensorSpec) -> None:
        self._streams: dict[str, S] = {}
        for name, spec in specs.items():
            fields = (spec.shape, spec.dtype) if isinstance(spec, popxl.TensorSpec) else spec
            if not isinstance(fields, tuple | list) or len(fields) != 2:
                raise TypeError(
                    f"the stream {name} needs a (shape, dtype) pair or a TensorSpec, not {spec!r}"
                )
            self._streams[name] = self._create(*fields, name)

    @classmethod
    def from_streams(cls: type[C], streams: Iterable[Stream] | Mapping[str, Stream]) -> C:
        """Collect existing streams, each under its `tensor_id`, or under its key in a dict by name.

        A dict by stream, such as the inputs of a run, stands for its keys.
        """
        collection = cls()
        given: Iterable[tuple[Any, object]] = ((None, stream) for stream in streams)
        if isinstance(streams, Mapping) and all(isinstance(key, str) for key in streams):
            given = streams.items()
        for name, stream in given:
            if not isinstance(stream, cls._kind):
                raise TypeError(f"{cls.__name__} holds only {cls._kind.__name__}s, not {stream!r}")
            collection._streams[name or stream.tensor_id] = stream
        return collection

    def keys(self) -> list[str]:
        """The names, in order."""
        return list(self._streams)

    def values(self) -> list[S]:
        """The streams, in order."""
        return list(self._streams.values())

    def items(self) -> list[tuple[str, S]]:
        """Each name with its stream."""
        return list(self._streams.items())

    def _no_such(self, name: str) -> str:
        return f"there is no stream named {name!r}. The names are: {', '.join(self._streams) or 'none'}"

    @overload
    def __getitem__(self, key: str | int) -> S: ...
    @overload
    def __getitem__(self, key: slice) -> tuple[S, ...]: ...
    def __getitem__(self, key: str | int | slice) -> S | tuple[S, ...]:
        if not isinstance(key, str):
            return tuple(self)[key]
        if key not in self._streams:
            raise KeyError(self._no_such(key))
        return self._streams[key]

    def __getattr__(self, name: str) -> S:
        if name == "_streams":  # `copy` asks for attributes before there are any
            raise AttributeError(name)
        if name not in self._streams:
            raise AttributeError(self._no_such(name))
        return self._streams[name]

    def __contains__(self, name: object) -> bool:
        return name in self._streams

    def __iter__(self) -> Iterator[S]:
        return iter(self._streams.values())

    def __len__(self) -> int:
        return len(self._streams)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}: {s.spec}' for name, s in self.items())})"


class InputStreams(_Streams[popxl.HostToDeviceStream]):
    """Streams from the host: `InputStreams(words=((8, 128), popxl.int32), ...)` makes one per keyword."""

    _kind = popxl.HostToDeviceStream
    _create = staticmethod(popxl.h2d_stream)


class OutputStreams(_Streams[popxl.DeviceToHostStream]):
    """Streams to the host: `OutputStreams(loss=((), popxl.float32), ...)` makes one per keyword."""

    _kind = popxl.DeviceToHostStream
    _create = staticmethod(popxl.d2h_stream)
