"""The plain Python state of the trace that is running, which blocks, name scopes and loss marks change."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from popxl.extending import SourceLine
from popxl.importers.torch import marker_ops

__all__ = ["isRunningOnIpu"]


class Placement(NamedTuple):
    """A pipeline stage and its IPU."""

    stage: int
    ipu: int


class Scope(NamedTuple):
    """A `NameScope`, and the path of the submodule that opened it."""

    name: str
    module_path: str


class Annotations(NamedTuple):
    """What each traced op carries. It has no placement between blocks."""

    placement: Placement | None = Placement(0, 0)
    scopes: tuple[Scope, ...] = ()


class TraceState:
    """What `forward` has declared so far.

    Attributes:
        editor: The importer's trace.
        annotations: Those of the next op.
        losses: Each marked loss, with its line.
        scratch: For ops that keep state of their own.
        finishers: Functions to call with the `Traced`, once its graph is built.
    """

    def __init__(self, editor: Any, options: Any, training: bool) -> None:
        self.editor, self.annotations = editor, Annotations()
        self.losses: list[tuple[Any, SourceLine]] = []
        self.options, self.training = options, training
        self.scratch: dict[Any, Any] = {}
        self.finishers: list[Callable[[Any], None]] = []
        self._met: dict[str, tuple[int, int]] = {}
        self.restart_block_ids()

    def annotate(self, **changes: Any) -> None:
        """Change the annotations of all later ops."""
        self.annotations = self.annotations._replace(**changes)

    def restart_block_ids(self) -> None:
        """Name the next block that has no id "0"."""
        self._block_ids = itertools.count()

    def open_block(self, user_id: Any, ipu_id: int | None) -> None:
        """Put all later ops in a block."""
        name = str(next(self._block_ids)) if user_id is None else user_id
        self.annotate(placement=Placement(*self.options._execution_strategy.place(name, ipu_id, self._met)))

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """A block in which this is the `current()`."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[TraceState | None] = ContextVar("poptorch trace", default=None)


def current() -> TraceState | None:
    """The state of the trace that this thread is running, if any."""
    return _current.get()


def is_tracing() -> bool:
    """Whether this thread is tracing a model."""
    return _current.get() is not None


def built(build: Callable[..., Any], operands: Sequence[Any], like: Sequence[Any] | None = None) -> list[Any]:
    """Trace an op that `build` makes from the operands' popxl tensors.

    Its results are like the operands, or else like these tensors or pairs of a shape and a dtype.
    """
    examples = [
        t if isinstance(t, torch.Tensor) else torch.empty(tuple(t[0]), dtype=t[1])
        for t in (operands if like is None else like)
    ]
    return marker_ops.graph_function(build, operands, examples)


def isRunningOnIpu() -> bool:
    """True while an executor is tracing `forward`, and False in eager PyTorch."""
    return is_tracing()
