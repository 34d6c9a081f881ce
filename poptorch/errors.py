"""PopTorch's exceptions, and how popxl's become them."""

from __future__ import annotations

import contextlib
import re
from types import TracebackType

from popxl import errors
from popxl.extending import user_line

__all__ = ["ConfigFileError", "Error", "RecoverableError", "UnrecoverableError"]

_LAST_LINE = re.compile(r"\n  at (.+:\d+)$")  # how popxl ends a message


class Error(Exception):
    """A model cannot be compiled or run as asked.

    Attributes:
        message: What is wrong.
        location: The user's `file:line` at fault. By default it is the line that is running.
        type: `"poptorch_py_error"`, or the name of the popxl exception behind this one.
    """

    def __init__(self, message: str = "", location: object = None, type: str = "poptorch_py_error") -> None:
        super().__init__(message)
        self.message, self.location, self.type = message, str(location or user_line()), type

    def __str__(self) -> str:
        return self.message if self.location in self.message else f"{self.message}\n  at {self.location}"


class RecoverableError(Error):
    """A fault of the hardware that `recovery_action` mends. The simulator has none."""

    recovery_action = ""


class UnrecoverableError(Error):
    """A fault of the hardware that no reset mends. The simulator has none."""


class ConfigFileError(Exception):
    """A file of options has a line that is not Python."""


def require(condition: object, message: str) -> None:
    """An assertion that `python -O` keeps."""
    if not condition:
        raise AssertionError(message)


def to_poptorch_error(error: BaseException) -> Error:
    """An `Error` that says the same, located at the op at fault if there is one."""
    message = str(error)
    location = getattr(error, "source", None)
    if ending := _LAST_LINE.search(message):
        message, location = message[: ending.start()], location or ending[1]
    return Error(message, location, type(error).__name__)


class as_poptorch_errors(contextlib.ContextDecorator):
    """A context manager and decorator that raises popxl's exceptions, and those of the types given, as `Error`."""

    def __init__(self, *more: type[Exception]) -> None:
        self._types: tuple[type[Exception], ...] = (
            errors.CoreError,
            errors.DeviceError,
            errors.UndefinedValue,
            *more,
        )

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, self._types):
            raise to_poptorch_error(error) from error
