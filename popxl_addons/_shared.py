"""Small helpers that several parts of the package use."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import IO, Any

import numpy as np

import popxl
from popxl import ReplicaGrouping, Tensor
from popxl.errors import UndefinedValue
from popxl.extending import in_pieces, open_blocks
from popxl.utils import Array

logger = logging.getLogger("popxl_addons")


@contextmanager
def assigned(variable: ContextVar[Any], value: object) -> Iterator[None]:
    """A block in which a context variable has this value."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def group_or_all(group: ReplicaGrouping | None) -> ReplicaGrouping:
    """The grouping, where None means one group of all replicas."""
    if group is not None and not isinstance(group, ReplicaGrouping):
        raise TypeError(f"a ReplicaGrouping must come from ir.replica_grouping(), unlike {group!r}")
    return popxl.gir().replica_grouping() if group is None else group


def checked_dtype(name: str, value: Any) -> popxl.dtype:
    """A dtype that state can be kept in."""
    dtype = popxl.dtype.as_dtype(value)
    if not dtype.is_floating_point or dtype.itemsize < 2:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {dtype.name}")
    return dtype


def accumulator_dtype_for(t: Tensor, chosen: popxl.dtype | None) -> popxl.dtype:
    """What a tensor's gradients are added up in. None means its own dtype, and float64 stays."""
    dtype = t.dtype if chosen is None else checked_dtype("accumulator_dtype", chosen)
    return t.dtype if t.dtype is popxl.float64 else dtype


def io_tiles_if(condition: bool) -> AbstractContextManager[None]:
    """A block on the IO tiles, or one that changes nothing."""
    return popxl.io_tiles() if condition else nullcontext()


def place_of(*candidates: object) -> tuple[int, str]:
    """The IPU and tile set of the first tensor that has a place yet, or else the current IPU's compute tiles."""
    for t in candidates:
        if isinstance(t, Tensor):
            with suppress(UndefinedValue):
                return t.ipu, t.tile_set
    return open_blocks().ipu, "compute"


def raw_bytes(array: Array) -> Array:
    """The bytes of the elements, in C order. They are copied only if they do not lie so."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def write_bytes(file: IO[bytes], array: Array) -> None:
    """Write the elements in C order, a piece at a time. `tofile` could overlook a full disk."""
    for piece in in_pieces(array):
        file.write(raw_bytes(piece).data)


def have_same_bytes(first: Array, second: Array) -> bool:
    """Whether two arrays are alike bit for bit. Neither is brought into memory whole."""
    pairs = zip(in_pieces(raw_bytes(first)), in_pieces(raw_bytes(second)), strict=True)
    return first.nbytes == second.nbytes and all(np.array_equal(*pair) for pair in pairs)


def abridged(names: Iterable[str], separator: str = ", ", shown: int = 12) -> str:
    """For a message, the first few of a list that may run to thousands."""
    names = list(names)
    rest = [f"and {len(names) - shown} more"] if len(names) > shown else []
    return separator.join(names[:shown] + rest)
