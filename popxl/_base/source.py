"""Finds the line of the user's program that called into popxl, and puts it in errors."""

from __future__ import annotations

import functools
import linecache
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_LIBRARY_PACKAGES = {"popxl", "popxl_addons", "popart", "popdist", "contextlib"}
_LOCATED = "_popxl_located"


class SourceLine(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def short(self) -> str:
        """The line with the file's name but not its folder."""
        return f"{os.path.basename(self.file)}:{self.line}"


@functools.cache
def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARY_PACKAGES and not module.startswith("popxl.examples")


def _in_library(frame: FrameType) -> bool:
    return _is_library(frame.f_globals.get("__name__") or "")


def _cell_name(frame: FrameType) -> str:
    """A notebook's cell is named as its prompt is, and not by the temporary file that stands for it."""
    file = frame.f_code.co_filename
    try:
        _, cell = frame.f_globals["get_ipython"]().compile.format_code_name(file)
        linecache.cache[cell] = linecache.cache[file]  # so that reports can quote its lines
    except (AttributeError, KeyError, TypeError):  # not a cell, or an IPython that cannot tell
        return file
    return str(cell)


def user_line() -> SourceLine:
    """The innermost line on the call stack that is not popxl's own."""
    frame = sys._getframe(1)
    while _in_library(frame) and frame.f_back is not None:
        frame = frame.f_back
    file = _cell_name(frame) if "get_ipython" in frame.f_globals else frame.f_code.co_filename
    return SourceLine(file, frame.f_lineno)


def locate(error: Exception, subject: str = "", details: str = "") -> None:
    """Add the user's line to an error that popxl raised, once. The user's own errors stay as they are."""
    traceback = error.__traceback__
    while traceback is not None:
        if not _in_library(traceback.tb_frame):
            return
        traceback = traceback.tb_next
    if hasattr(error, _LOCATED) or len(error.args) != 1 or not isinstance(error.args[0], str):
        return
    setattr(error, _LOCATED, True)
    error.args = (f"{subject}{error.args[0]}{details}\n  at {user_line()}",)


def names_user_line(function: Callable[P, R]) -> Callable[P, R]:
    """Make the errors of a public function name the line that called it."""

    @functools.wraps(function)
    def located(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            locate(error)
            raise

    return located
