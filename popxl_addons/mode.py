"""Whether the layers that are being built train or evaluate. Each thread has its own mode."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from popxl_addons._shared import assigned

__all__ = ["evaluating", "is_training", "training"]

_is_training = ContextVar("popxl_addons_training", default=True)


def is_training() -> bool:
    """Whether layers built now should train. It is true unless a block says otherwise."""
    return _is_training.get()


@contextmanager
def training(mode: bool = True) -> Iterator[None]:
    """Build the layers of the block for training or, if not `mode`, for evaluation.

    A graph keeps the mode that it was traced in, wherever it is called.
    """
    with assigned(_is_training, bool(mode)):
        yield


def evaluating() -> AbstractContextManager[None]:
    """Build the layers of the block with no dropout, and with batch norm's running statistics."""
    return training(False)
