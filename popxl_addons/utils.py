"""Small helpers for the host side of a program."""

from __future__ import annotations

import collections
import logging
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import popxl
from popxl.tensor import Variable

__all__ = ["OrderedDict", "WeightsDict", "timer", "write_variables_pb"]

K = TypeVar("K")
V = TypeVar("V")


@contextmanager
def timer(title: str | None = None, log_to_wandb: bool = True) -> Iterator[None]:
    """Log, at INFO on the root logger, when the block starts and how many minutes it took.

    If the program has started a wandb run, the minutes also go in its summary under `<title>_mins`.
    """
    title = title or "Timer"
    logging.getLogger().info("Starting %s", title)
    start = time.perf_counter()
    yield
    minutes = (time.perf_counter() - start) / 60
    logging.getLogger().info("%s duration: %.2f mins", title, minutes)
    run = getattr(sys.modules.get("wandb"), "run", None)
    if log_to_wandb and run is not None:
        run.summary[f"{title.lower().replace(' ', '_')}_mins"] = minutes


class OrderedDict(collections.OrderedDict[K, V]):
    """An ordered dict whose values can also be found by position."""

    def idx(self, idx: int) -> V:
        """The value at this position."""
        return list(self.values())[idx]


class WeightsDict(collections.UserDict[Variable, Any]):
    """Data for `Session.write_variables_data`, checked against each variable as it is stored."""

    def __init__(self, weights: Mapping[Any, Any] | Iterable[tuple[Any, Any]] = ()) -> None:
        super().__init__(weights)

    def __setitem__(self, variable: Variable, data: Any) -> None:
        if not isinstance(variable, Variable):
            raise TypeError(f"the keys of a WeightsDict are variables, not {variable!r}")
        is_array = hasattr(data, "dtype")  # a number or a list is cast, as the Session would
        if is_array and (found := popxl.dtype.as_dtype(data.dtype)) is not variable.dtype:
            raise ValueError(f"{variable.name} is {variable.dtype.name}, but its data is {found.name}")
        shape = tuple((data if is_array else popxl.utils.to_numpy(data, variable.dtype)).shape)
        if shape != variable.shape_on_host:
            raise ValueError(
                f"{variable.name} has the shape {variable.shape_on_host} on the host, not {shape}"
            )
        self.data[variable] = data

    def __repr__(self) -> str:
        return f"WeightsDict[{', '.join(variable.name for variable in self)}]"


def write_variables_pb(session: popxl.Session, weights: Mapping[Variable, Any]) -> None:
    """`session.write_variables_data(weights)`, which Graphcore's library has a faster form of under this name."""
    session.write_variables_data(weights)
