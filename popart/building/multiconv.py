"""Flattens the arguments of `aiGraphcore.multiconv`, which has an entry for each convolution in each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from onnx import AttributeProto

from popxl.errors import CoreError

if TYPE_CHECKING:
    from popart.building.builder import Builder

# How many values each spatial axis has, and their default.
_SPATIAL = {"dilations": (1, 1), "inDilations": (1, 1), "pads": (2, 0), "outPads": (2, 0), "strides": (1, 1)}
_HINTS = {
    "availableMemoryProportions": AttributeProto.FLOATS,
    "partialsTypes": AttributeProto.STRINGS,
    "enableConvDithering": AttributeProto.INTS,
}


def inputs_of(args: Sequence[Sequence[str]]) -> list[str]:
    """Three ids for each convolution."""
    if not args or any(isinstance(each, str) or len(each) not in (2, 3) for each in args):
        raise CoreError(f"multiconv needs a list of [x, w] or [x, w, bias], not {args!r}")
    return [name for each in args for name in (*each, "")[:3]]


def list_attributes(
    builder: Builder, args: Sequence[Sequence[str]], spatial: Sequence[Any], hints: Sequence[Any]
) -> dict[str, tuple[int, Any]]:
    """The type and the value of each list that is not empty. The lists come in the order of the tables above."""
    attributes: dict[str, tuple[int, Any]] = {}
    for name, entries in zip([*_SPATIAL, *_HINTS], [*spatial, *hints], strict=True):
        if len(entries) not in (0, len(args)):
            raise CoreError(f"`{name}` has {len(entries)} entries, but there are {len(args)} convolutions")
        if len(entries) and name in _HINTS:
            attributes[name] = _HINTS[name], list(entries)
        elif len(entries):
            filled = (_filled(builder, name, entry, ids[1]) for entry, ids in zip(entries, args, strict=True))
            attributes[name] = AttributeProto.INTS, [value for entry in filled for value in entry]
    return attributes


def _filled(builder: Builder, name: str, entry: Sequence[int], weight: str) -> list[int]:
    """One convolution's values. An empty entry stands for the defaults."""
    per_axis, default = _SPATIAL[name]
    try:
        count = per_axis * (len(builder.getTensorShape(weight)) - 2)
    except CoreError:  # as in a subgraph with untyped inputs
        return list(entry)
    if len(entry) not in (0, count):
        raise CoreError(f"the convolution with {weight!r} needs {count} `{name}`, not {list(entry)}")
    return list(entry) or [default] * count
