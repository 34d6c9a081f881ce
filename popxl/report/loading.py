"""Reads a saved profile. The dataclasses' annotations are its schema, and unknown keys are ignored."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import reprlib
import typing
from pathlib import Path
from typing import Any, Literal, TypeVar

from popxl._base.source import SourceLine
from popxl.model.results import FORMAT_VERSION, ProfileData, verdict_of
from popxl.report.ranges import LineRange, Ranges

P = TypeVar("P", bound=ProfileData)

_LARGEST = 1e100  # so that sums and products of figures stay finite
_WORDS = {str: "text", bool: "true or false", int: "a whole number from 0", float: "a number from 0"}


def read(path: str | os.PathLike[str], profile_type: type[P]) -> tuple[P, Ranges | None]:
    """The profile in a file, and its ranges. Anything wrong with the contents is a ValueError."""
    content, name = Path(path).read_bytes(), repr(os.fspath(path))
    try:
        data = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{name} is not a profile, because it is not JSON ({error}). Profile.save and `popxl profile --json` "
            "write one"
        ) from None
    version = data.get("format_version") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError(
            f"{name} is not a profile, because it has no valid format_version. Profile.save and "
            "`popxl profile --json` write one"
        )
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{name} has the profile format {version}, but this popxl reads up to {FORMAT_VERSION}: upgrade popxl"
        )
    try:
        profile = _completed(profile_type(**_arguments(ProfileData, data, "")), data)
        return profile, _ranges(data["ranges"]) if "ranges" in data else None
    except ValueError as error:
        raise ValueError(f"the profile {name} is damaged: {error}") from None


_hints = functools.cache(typing.get_type_hints)


def _require(holds: bool, where: str, expected: str, value: Any) -> None:
    if not holds:
        raise ValueError(f"{where} must be {expected}, not {reprlib.repr(value)}")


def _arguments(record: Any, data: Any, where: str) -> dict[str, Any]:
    _require(isinstance(data, dict), where, "an object", data)
    found, hints = {}, _hints(record)
    for field in dataclasses.fields(record):
        inner = f"{where}.{field.name}" if where else field.name
        if field.name in data:
            found[field.name] = _decoded(hints[field.name], data[field.name], inner)
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"{inner} is missing")
    return found


def _decoded(hint: Any, value: Any, where: str) -> Any:
    if hint in _WORDS:
        is_right = type(value) is hint or (hint is float and type(value) is int)
        _require(is_right and (hint is str or 0 <= value < _LARGEST), where, _WORDS[hint], value)
        return value
    if dataclasses.is_dataclass(hint):
        return typing.cast(Any, hint)(**_arguments(hint, value, where))
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        _require(value in parts, where, f"one of {parts}", value)
        return value
    if origin is tuple:
        _require(isinstance(value, list), where, "a list", value)
        return tuple(_decoded(parts[0], item, f"{where}[{index}]") for index, item in enumerate(value))
    if origin is dict:
        _require(isinstance(value, dict), where, "an object", value)
        return {key: _decoded(parts[1], item, f"each of {where}") for key, item in value.items()}
    return None if value is None else _decoded(parts[0], value, where)  # `X | None`


def _completed(profile: P, data: dict[str, Any]) -> P:
    """Check how the parts refer to each other, and work out the verdicts that the first files lack."""
    indices, chip = [ipu.index for ipu in profile.ipus], profile.chip
    _require(bool(indices) and indices == list(range(len(indices))), "ipus", "numbered from 0", indices)
    for span in profile.timeline:
        _require(span.ipu < len(indices), "a span's ipu", f"less than {len(indices)}", span.ipu)
    _require(chip.clock_hz >= 1, "chip.clock_hz", "at least 1", chip.clock_hz)
    certain = {finding.ipu for finding in profile.findings if finding.certain}
    ipus = list(profile.ipus)
    for ipu, given in zip(profile.ipus, data["ipus"], strict=True):
        _require(bool(ipu.memory), f"ipus[{ipu.index}].memory", "a list of samples", [])
        if "verdict" not in given:
            ipus[ipu.index] = dataclasses.replace(
                ipu,
                verdict=verdict_of(ipu.max_tile_bytes, chip, ipu.index in certain),
                overshoot_bytes=max(ipu.max_tile_bytes - chip.tile_bytes, 0)
                * (chip.tiles - profile.io_tiles),
            )
    return dataclasses.replace(profile, ipus=tuple(ipus))


@dataclasses.dataclass
class _SavedLine:
    source: str
    op: str
    is_gradient: bool
    zeros: int
    non_finite: int


@dataclasses.dataclass
class _SavedRanges:
    lines: tuple[_SavedLine, ...]
    loss_scale: float | None
    scale_is_float16: bool = False


def _ranges(data: Any) -> Ranges:
    saved, lines = _decoded(_SavedRanges, data, "ranges"), []
    for line, given in zip(saved.lines, data["lines"], strict=True):
        (file, _, number), pairs = line.source.rpartition(":"), given.get("histogram")
        _require(number.isdecimal(), "a source in ranges", "file:line", line.source)
        is_histogram = isinstance(pairs, list) and all(map(_is_bar, pairs))
        _require(is_histogram, "a histogram in ranges", "pairs of an exponent and a count", pairs)
        lines.append(
            LineRange(**vars(line) | {"source": SourceLine(file, int(number))}, histogram=dict(pairs))
        )
    return Ranges(tuple(lines), saved.loss_scale, saved.scale_is_float16)


def _is_bar(pair: Any) -> bool:
    is_pair = isinstance(pair, list) and list(map(type, pair)) == [int, int]
    return is_pair and abs(pair[0]) < 1000 and 0 < pair[1] < _LARGEST
