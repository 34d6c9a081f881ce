"""Data for a variable that is not made until it is needed."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from popxl import dtypes
from popxl._base.arguments import Shape, as_shape


@dataclass(frozen=True, eq=False)
class DeferredData:
    """Stands for the `data` of any kind of variable, so that a model can be built and compiled in little memory.

    Each variable calls `initialiser()` once, when a Session first sends or reads its value, and never if it is
    written first. Entering a Session asks in the order that the variables were made. The result is copied.

    Args:
        shape: The shape of the data, with the axis of replica groups if the variable has several.
        dtype: The variable's dtype, unless its own `dtype` argument gives another. The data is cast to it.
        initialiser: Returns host data of that shape.
    """

    shape: Shape
    dtype: dtypes.dtype
    initialiser: Callable[[], Any]

    def __init__(self, shape: Iterable[int], dtype: dtypes.DTypeLike, initialiser: Callable[[], Any]) -> None:
        if not callable(initialiser):
            raise TypeError(f"the initialiser must be callable, not {type(initialiser).__name__}")
        vars(self).update(shape=as_shape(shape), dtype=dtypes.dtype.as_dtype(dtype), initialiser=initialiser)

    def __repr__(self) -> str:
        return f"DeferredData[{self.dtype.name}{list(self.shape)}]"
