"""Data for a variable that is not made until it is needed."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from popxl import dtypes
from popxl._base.arguments import Shape, as_shape


class DeferredData:
    """Stands for the `data` of any kind of variable, so that a model can be built and compiled in little memory.

    Each variable calls `initialiser()` once, when a Session first sends or reads its value, and never if it is
    written first. Entering a Session asks in the order that the variables were made. The result is copied.

    Args:
        shape: The shape of the data, with the axis of replica groups if the variable has several.
        dtype: The variable's dtype, unless its own `dtype` argument gives another. The data is cast to it.
        initialiser: Returns host data of that shape.
    """

    def __init__(self, shape: Iterable[int], dtype: dtypes.DTypeLike, initialiser: Callable[[], Any]) -> None:
        if not callable(initialiser):
            raise TypeError(f"the initialiser must be callable, not {type(initialiser).__name__}")
        self._shape, self._dtype = as_shape(shape), dtypes.dtype.as_dtype(dtype)
        self._initialiser = initialiser

    @property
    def shape(self) -> Shape:
        """The shape of the data."""
        return self._shape

    @property
    def dtype(self) -> dtypes.dtype:
        """The element type."""
        return self._dtype

    @property
    def initialiser(self) -> Callable[[], Any]:
        """The function that makes the data."""
        return self._initialiser

    def __repr__(self) -> str:
        return f"DeferredData[{self._dtype.name}{list(self._shape)}]"
