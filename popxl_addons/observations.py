"""Named values that a module reports to the host."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from functools import partial

import numpy as np

import popxl
from popxl.extending import not_a_tensor, open_blocks
from popxl.utils import Array

__all__ = ["Observations", "observe"]


_listening: ContextVar[tuple[Observations, ...]] = ContextVar("popxl_addons_observers", default=())


def observe(name: str, t: popxl.Tensor) -> popxl.Tensor:
    """Report a tensor's value to the open `Observations` each time that this point runs. Returns the tensor.

    The name goes under the open name scopes, so in a child module it reads like a variable's key. It needs no
    stream, so it works in any graph however often that runs. The run pauses briefly for each value.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"an observation needs a name, not {name!r}")
    if not isinstance(t, popxl.Tensor):
        raise not_a_tensor("only a tensor can be observed", t)
    with popxl.editing.beside(t):
        popxl.call_host(partial(_deliver, ".".join((*open_blocks().name_scopes, name))), [t])
    return t


def _deliver(name: str, replica: int, value: Array) -> None:
    for observations in _listening.get():
        observations._seen.setdefault(name, {}).setdefault(replica, []).append(np.array(value))


class Observations(Mapping[str, Array]):
    """A with-block that collects what this thread's runs observe.

    `observations[name]` stacks the values in the order that they came. With several replicas, the second axis is
    the replica.
    """

    def __init__(self) -> None:
        self._seen: dict[str, dict[int, list[Array]]] = {}

    def __enter__(self) -> Observations:
        _listening.set((*(other for other in _listening.get() if other is not self), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _listening.set(tuple(other for other in _listening.get() if other is not self))

    def __iter__(self) -> Iterator[str]:
        return iter(self._seen)

    def __len__(self) -> int:
        return len(self._seen)

    def __contains__(self, name: object) -> bool:
        return name in self._seen

    def __getitem__(self, name: str) -> Array:
        replicas = [values for _, values in sorted(self._by_replica(name).items())]
        counts = {len(values) for values in replicas}
        shapes = {value.shape for values in replicas for value in values}
        if len(counts) > 1 or len(shapes) > 1:
            raise ValueError(
                f"the values of {name!r} differ in shape, or in number between replicas: read them with on_replica"
            )
        stacks = [np.stack(values) for values in replicas]
        return np.stack(stacks, axis=1) if len(stacks) > 1 else stacks[0]

    def _by_replica(self, name: str) -> dict[int, list[Array]]:
        if name not in self._seen:
            raise KeyError(f"{name!r} has not been observed. These have: {list(self._seen)}")
        return self._seen[name]

    def on_replica(self, name: str, replica: int) -> list[Array]:
        """One replica's values, in the order that they came."""
        return list(self._by_replica(name).get(replica, ()))

    def means(self) -> dict[str, float]:
        """For each name, the mean of all elements on all replicas, for logging."""
        means = {}
        for name, replicas in self._seen.items():
            elements = np.concatenate([value.ravel() for values in replicas.values() for value in values])
            means[name] = float(elements.mean(dtype=np.float64))
        return means

    def clear(self) -> None:
        """Forget what has been collected."""
        self._seen.clear()
