"""Takes large initializers' data out of a serialised model, since protobuf would copy it all as it parses."""

from __future__ import annotations

from collections.abc import Iterator

import onnx

from popxl.extending import release_pages
from popxl.utils import Array

LEAST_APART = 1 << 16  # bytes

_PATH = (
    onnx.ModelProto.GRAPH_FIELD_NUMBER,
    onnx.GraphProto.INITIALIZER_FIELD_NUMBER,
    onnx.TensorProto.RAW_DATA_FIELD_NUMBER,
)
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """The number, and where it ends."""
    number = 0
    for index, byte in enumerate(data[at : at + 10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, at + index + 1
    raise ValueError


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _encoded(number >> 7)


def _fields(data: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Each field's key, its start, that of its contents, and its end."""
    end = 0
    while (start := end) < len(data):
        key, body = _varint(data, start)
        if key & 7 == _VARINT:
            end = _varint(data, body)[1]
        elif key & 7 == _SIZED:
            size, body = _varint(data, body)
            end = body + size
        elif key & 7 in _FIXED_BYTES:
            end = body + _FIXED_BYTES[key & 7]
        else:
            raise ValueError
        if end > len(data):
            raise ValueError
        yield key, start, body, end


def _stripped(message: Array, depth: int, found: list[Array | None]) -> bytes:
    data, kept = message.data, []
    for key, start, body, end in _fields(data):
        if key != _PATH[depth] << 3 | _SIZED:
            kept.append(bytes(data[start:end]))
        elif depth < len(_PATH) - 1:
            found += [None] * (depth == 1)
            inner = _stripped(message[body:end], depth + 1, found)
            kept += [_encoded(key), _encoded(len(inner)), inner]
            release_pages(message[start:end])
        else:  # of several, the last counts
            found[-1] = message[body:end] if end - body >= LEAST_APART else None
            kept += [bytes(data[start:end])] if found[-1] is None else []
    return b"".join(kept)


def split_off(content: Array) -> tuple[bytes, list[Array | None]]:
    """The model without that data, and for each initializer a view of what it lost. ValueError if it is malformed."""
    found: list[Array | None] = []
    return _stripped(content, 0, found), found
