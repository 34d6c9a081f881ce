"""Which IPU each op goes on, and the copies that bring it its operands."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from popxl import ops
from popxl.context import ipu
from popxl.extending import as_ipu
from popxl.importers.torch.converters.table import broadcast, dtype_of
from popxl.tensor import Tensor, constant


def assignments(module: Any, ipus: Mapping[Any, int] | None) -> dict[str, int]:
    """The IPU of each assigned submodule, by path. A submodule that is given as itself may have several."""
    if not isinstance(ipus, Mapping | None):
        raise TypeError(f"ipus must map submodules or their paths to IPUs, but is a {type(ipus).__name__}")
    submodules = dict(module.named_modules(remove_duplicate=False))
    assigned = {}
    for key, index in (ipus or {}).items():
        paths = [path for path, submodule in submodules.items() if key is submodule or key == path]
        if not paths:
            wanted = repr(key) if isinstance(key, str | int) else f"this {type(key).__name__}"
            parent = key.rpartition(".")[0] if isinstance(key, str) else ""
            parent = parent if parent in submodules else ""
            known = [path for path in submodules if path and path.rpartition(".")[0] == parent]
            raise ValueError(f"{wanted} is not a submodule of {type(module).__name__}, which has {known}")
        assigned.update(dict.fromkeys(paths, as_ipu(index)))
    return assigned


class Placer:
    """Follows the current IPU through a model. A weight lives where it is first used."""

    def __init__(self, assigned: Mapping[str, int], first: int) -> None:
        self._assigned = assigned
        self.ipu = first
        self._homes: dict[Tensor, int] = {}
        # Each source is kept beside its copy, so that its id stays its own.
        self._copies: dict[tuple[int, int], tuple[Any, Tensor]] = {}

    def enter(self, paths: Iterable[str]) -> None:
        """Move to the IPU of the innermost assigned module, given those being called, outermost first."""
        for path in paths:
            parts = path.split(".") if path else []
            for length in range(len(parts) + 1):  # a ModuleList is never called, but may be assigned
                self.ipu = self._assigned.get(".".join(parts[:length]), self.ipu)

    def home(self, t: Tensor) -> int:
        """A tensor's IPU. One that has none yet settles on the current one."""
        return self._homes.setdefault(t, self.ipu)

    def fetch(self, value: Any, destination: int | None = None) -> Any:
        """A tensor of the graph or of PyTorch as a tensor on an IPU, by default the current one."""
        destination = self.ipu if destination is None else destination
        if isinstance(value, Tensor) and self.home(value) == destination:
            return value
        if not isinstance(value, Tensor | torch.Tensor):
            return value
        key = id(value), destination
        if key not in self._copies:
            is_ours = isinstance(value, Tensor)
            with ipu(self.home(value) if is_ours else destination):
                copy = ops.ipu_copy(value, destination, self.home(value)) if is_ours else _constant(value)
            self._copies[key], self._homes[copy] = (value, copy), destination
        return self._copies[key][1]


def _constant(value: Any) -> Tensor:
    """A constant that stores each repeated slice once, as masks and zero states have many."""
    dtype, data = dtype_of(value.dtype), value.numpy(force=True)
    for axis in range(data.ndim if data.size else 0):
        first = data.take([0], axis)
        if np.broadcast_to(first, data.shape).tobytes() == data.tobytes():
            data = first
    return broadcast(constant(data, dtype), tuple(value.shape))
