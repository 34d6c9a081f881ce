"""Applies options that are written in a file or in JSON."""

from __future__ import annotations

import ast
import functools
import json
import os
import sys
from pathlib import Path
from typing import Any

import torch

from poptorch import enums
from poptorch.errors import ConfigFileError


def apply_file(options: object, path: str | os.PathLike[str]) -> None:
    """Run each line as a call on the options. A line with bad syntax stops them all."""
    name, calls = os.fspath(path), []
    for number, line in enumerate(map(str.strip, Path(path).read_text("utf-8-sig").splitlines()), 1):
        if line and not line.startswith("#"):
            try:
                tree = ast.parse(f"options.{line}")
                calls.append(compile(ast.increment_lineno(tree, number - 1), name, "exec"))
            except (SyntaxError, ValueError) as error:
                cause = getattr(error, "msg", error)
                raise ConfigFileError(
                    f"{name}, line {number}, has a syntax error ({cause}): {line}"
                ) from None
    scope = {
        "__name__": "__options__",
        "options": options,
        "poptorch": sys.modules["poptorch"],
        "torch": torch,
    }
    for call in calls:
        exec(call, scope)


def _argument(value: Any) -> Any:
    """An enum's member or a dtype for a string that spells one, and otherwise the value itself."""
    if not isinstance(value, str):
        return value
    owner, _, member = value.removeprefix("poptorch.").partition(".")
    if owner in enums.__all__ and member:
        members = getattr(enums, owner).__members__
        if member not in members:
            raise ValueError(f"{owner} has no member {member!r}, only {', '.join(members)}")
        return members[member]
    dtype = vars(torch).get(member) if owner == "torch" else None
    return dtype if isinstance(dtype, torch.dtype) else value


def apply_json(options: object, text: str) -> None:
    """Call the setter that each key names, with its value or its list of values."""
    settings = json.loads(text)
    if not isinstance(settings, dict):
        raise ValueError(f'options in JSON must be an object such as {{"deviceIterations": 2}}, not {text!r}')
    for path, given in settings.items():
        setter: Any = functools.reduce(getattr, path.split("."), options)
        if not callable(setter):
            raise ValueError(f"{path!r} is no setter of the options, such as 'Training.gradientAccumulation'")
        setter(*map(_argument, given if isinstance(given, list) else [given]))
