"""Finds the line of a model that made a node or raised an error."""

from __future__ import annotations

import os
import re
import traceback
from typing import Any

import torch

from popxl.extending import SourceLine, user_line

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in ', re.MULTILINE)


def own_path(path: str) -> str:
    """The path of a submodule or weight within the user's module, given that within the traced one."""
    return path.partition(".")[2]


def is_torch_file(file: str) -> bool:
    """Whether a source file is part of PyTorch or of the tracing, rather than of a model."""
    return file.startswith(("<", torch.__path__[0] + os.sep, os.path.dirname(__file__) + os.sep))


def line_of(node: Any) -> SourceLine:
    """The innermost line of a `forward` of the model's own that made a node, or else the importing line."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [SourceLine(file, int(line)) for file, line in frames if not is_torch_file(file)]
    return own[-1] if own else user_line()


def summary(error: BaseException) -> str:
    """The gist of an error from tracing, and the model's line."""
    gist = str(error).strip().partition("\n")[0]
    if "DataDependent" in type(error).__name__:
        gist = "its control flow or a shape depends on a tensor's values. Use torch.where or torch.cond"
    frames = traceback.extract_tb(error.__traceback__)
    layers = os.path.dirname(torch.nn.modules.__file__)
    own = [f for f in frames if not is_torch_file(f.filename)]
    in_layers = [f for f in frames if f.filename.startswith(layers) and f.name == "forward"]
    shown = sorted(own[-1:] + in_layers[-1:], key=frames.index)
    return gist + "".join(f"\n  in {f.name} at {f.filename}:{f.lineno}: {f.line}" for f in shown)
