"""Finds the line of a model that made a node or raised an error."""

from __future__ import annotations

import inspect
import linecache
import re
import traceback
from types import FrameType
from typing import Any

from popxl.extending import SourceLine, is_user_module, user_line


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or "torch.fx"  # whose generated code is in no module


def forward_line() -> SourceLine:
    """The innermost line of a `forward` of the model's own, or else of any of the user's code."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "forward" and is_user_module(_module_of(frame)):
            return SourceLine(frame.f_code.co_filename, line)
    return user_line()


def annotate(node: Any, line: SourceLine, note: Any) -> None:
    """Write on a node that is being traced. Export passes these entries on to the nodes that it derives."""
    node.meta.update(stack_trace=str(line), custom={"popxl": note})


def note_of(node: Any) -> Any:
    """The note that `annotate` wrote, or else None."""
    return (node.meta.get("custom") or {}).get("popxl")


def line_of(node: Any) -> SourceLine:
    """The line that `annotate` wrote, or else the importing line."""
    found = re.fullmatch(r"(.*):(\d+)", node.meta.get("stack_trace") or "")
    return SourceLine(found[1], int(found[2])) if found else user_line()


def error_line(error: BaseException) -> SourceLine | None:
    """The innermost line of the user's that an error came through."""
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    own = (
        SourceLine(frame.f_code.co_filename, line)
        for frame, line in frames
        if is_user_module(_module_of(frame))
    )
    return next(own, None)


def summary(error: BaseException) -> str:
    """The first line of an error from tracing, and the model's line, or else that of a torch.nn layer."""
    message = str(error).strip().partition("\n")[0]
    if "DataDependent" in type(error).__name__:
        message = "its control flow or a shape depends on a tensor's values. Use torch.where or torch.cond"
    frames = [
        (_module_of(frame), frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    own = [(code, line) for module, code, line in frames if is_user_module(module)]
    layers = [
        (code, line)
        for module, code, line in frames
        if module.startswith("torch.nn.") and code.co_name == "forward"
    ]
    for code, line in (own or layers)[-1:]:
        text = linecache.getline(code.co_filename, line).strip()
        message += f"\n  in {code.co_name} at {code.co_filename}:{line}: {text}"
    return message
