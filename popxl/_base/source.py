"""Finds the line of the user's program that called into popxl, and puts it in errors."""

from __future__ import annotations

import functools
import inspect
import linecache
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

P = ParamSpec("P")
R = TypeVar("R")

_STANDARD_LIBRARY = os.path.dirname(os.__file__)

_libraries = {"popxl"}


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


def add_library(package: str) -> None:
    """Count a package's frames as not the user's."""
    _libraries.add(package)
    is_library.cache_clear()
    is_user_module.cache_clear()


@functools.cache
def is_library(module: str) -> bool:
    """Whether a module is part of popxl or of a library that registered itself. The demo is a user's program."""
    inside = any(f"{module}.".startswith(f"{package}.") for package in _libraries)
    return inside and not module.startswith("popxl.examples")


@functools.cache
def is_user_module(module: str) -> bool:
    """Whether a module's lines are worth naming: it is no library of popxl's, nor NumPy, PyTorch or Python's own."""
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:  # a user's own file may have such a name
        file = getattr(sys.modules.get(package), "__file__", None)
        return file is not None and not file.startswith(_STANDARD_LIBRARY)
    return not is_library(module) and package not in ("numpy", "torch")


def _in_library(frame: FrameType) -> bool:
    return not is_user_module(frame.f_globals.get("__name__") or "")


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
    """The innermost line on the call stack that is not a library's."""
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
    if len(error.args) != 1 or not isinstance(error.args[0], str):
        return
    # A message that has only gained its line so far can still gain the op that it is about.
    message = getattr(error, "_popxl_message", error.args[0])
    if message is not None and (subject or message is error.args[0]):
        vars(error)["_popxl_message"] = None if subject else message
        error.args = (f"{subject}{message}{details}\n  at {user_line()}",)


def names_user_line(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function's errors name the user's line. `register_library` does this for all that a package exports."""

    @functools.wraps(function)
    def located(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            locate(error)
            raise

    @functools.wraps(function)
    def located_generator(*args: Any, **kwargs: Any) -> Any:
        try:
            return (yield from cast(Any, function)(*args, **kwargs))
        except Exception as error:
            locate(error)
            raise

    return located_generator if inspect.isgeneratorfunction(function) else located
