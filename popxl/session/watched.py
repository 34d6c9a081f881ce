"""The values that a Session has recorded."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from popxl._ir import Tensor
from popxl.compiler.location import Location, current_location
from popxl.compiler.tensor_paths import TensorPath, TensorPaths, named_by, near_names
from popxl.dtype_sets import numeric_dtype
from popxl.utils import Array

Patterns = str | Tensor | Iterable[str | Tensor]


def as_patterns(watch: Patterns | None) -> list[str | Tensor]:
    """The argument `watch` as a list."""
    if watch is None:
        return []
    patterns = list(watch) if isinstance(watch, Iterable) and not isinstance(watch, str | bytes) else [watch]
    for pattern in patterns:
        if not isinstance(pattern, str | Tensor):
            raise TypeError(f'watch takes tensors, and patterns such as "layers.2.*" or "*", not {pattern!r}')
    return patterns


def chosen_paths(paths: TensorPaths, patterns: Iterable[str | Tensor]) -> list[TensorPath]:
    """Those that any pattern matches, in the order of their first execution."""
    chosen = {path for pattern in patterns for path in paths.matching(pattern)}
    return [path for path in paths.paths if path in chosen]


class Execution(NamedTuple):
    """One value of a watched tensor.

    Attributes:
        name: The key in `Watched`.
        tensor: Its `producer` is the op, if it has one, and its `source` the user's line.
        replica: The global index.
        row: How many values of this name the replica had made before.
        value: The contents at that moment.
        location: The chain of calls, the loop iterations, the micro-batch and the IPU.
    """

    name: str
    tensor: Tensor
    replica: int
    row: int
    value: Array
    location: Location


class Watched(Mapping[str, Array]):
    """The watched tensors of one run by name, in the order in which the program reaches them.

    An array's first axis counts the executions. With several replicas, its second is the replica, and the array is
    masked if some ran the op more often than others. A key may be the tensor itself, use dots for slashes, and
    leave out outer scopes and the op's number.
    """

    def __init__(self, paths: Iterable[TensorPath] = (), replicas: range = range(1)) -> None:
        self._paths, self._replicas = list(paths), replicas
        self._tensors = {path.name: path.tensor for path in self._paths}
        self._rows: dict[str, list[list[Array]]] = {name: [[] for _ in replicas] for name in self._tensors}
        self._arrays: dict[str, Array] = {}
        self._order: list[tuple[TensorPath, int, int, Location]] = []

    def emptied(self) -> Watched:
        """A record of the same tensors, for another run."""
        return Watched(self._paths, self._replicas)

    def record(self, path: TensorPath, replica: int, value: Array) -> None:
        """Keep a copy of one execution's value."""
        rows = self._rows[path.name][replica - self._replicas.start]
        self._order.append((path, replica, len(rows), current_location()))
        rows.append(np.array(value))
        self._arrays.pop(path.name, None)

    def in_order(self) -> Iterator[Execution]:
        """Every value, in the order in which the run made them. Those of different replicas interleave."""
        for path, replica, row, location in self._order:
            value = np.asarray(self._rows[path.name][replica - self._replicas.start][row])
            yield Execution(path.name, path.tensor, replica, row, value, location)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __getitem__(self, key: str | Tensor) -> Array:
        name = key if isinstance(key, str) and key in self._tensors else self._only_match(key)
        if name not in self._arrays:
            self._arrays[name] = self._stacked(name)
        return self._arrays[name]

    def __repr__(self) -> str:
        lines = [
            f"  {name!r}: {max(map(len, self._rows[name]))} x {t.spec}  # {t.source.short}\n"
            for name, t in self._tensors.items()
        ]
        return f"Watched(\n{''.join(lines)})" if lines else "Watched()"

    def _only_match(self, key: str | Tensor) -> str:
        text = key.name if isinstance(key, Tensor) else str(key)
        found = [path for path in self._paths if path.tensor is key] or named_by(self._paths, text)
        names = list(dict.fromkeys(path.name for path in found))
        if len(names) == 1:
            return names[0]
        if names:
            raise KeyError(f"{text} stands for several watched tensors: {', '.join(names)}")
        advice = near_names(text, self) if self else "Choose tensors with Session(ir, watch=[...])"
        raise KeyError(f"{text} is not watched. {advice}")

    def _stacked(self, name: str) -> Array:
        t, by_replica = self._tensors[name], self._rows[name]
        counts = [len(rows) for rows in by_replica]
        array = np.zeros((max(counts), len(counts), *t.shape), numeric_dtype(t.dtype))
        for replica, rows in enumerate(by_replica):
            for index, row in enumerate(rows):
                array[index, replica] = row
            rows[:] = array[: len(rows), replica]  # so that the values are held once
        if min(counts) == max(counts):
            return array if len(counts) > 1 else array[:, 0]
        missing = np.zeros(array.shape, bool)
        for replica, count in enumerate(counts):
            missing[count:, replica] = True
        masked: Array = np.ma.masked_array(array, missing, fill_value=0)
        return masked
