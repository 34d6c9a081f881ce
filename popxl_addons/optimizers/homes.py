"""Where an optimiser keeps the variables of its state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import popxl
from popxl import Tensor
from popxl.extending import as_int
from popxl.tensor import Variable
from popxl_addons.initializers import filled
from popxl_addons.optimizers.location import Location
from popxl_addons.optimizers.storage import Storage
from popxl_addons.variable_factory import VariableFactory


class Homes:
    """The locations that are asked for, and the variables that have moved there.

    Attributes:
        default: That of the slots that are like their weights.
        overrides: Those of single slots, by their key in the state.
        bound: The most elements in a chunk.
    """

    def __init__(self, default: Location, bound: int, is_chunked: bool) -> None:
        self.default, self.bound, self._is_chunked = default, as_int(bound, "chunk_elements"), is_chunked
        if self.bound < 1:
            raise ValueError(f"chunk_elements must be at least 1, not {bound}")
        self.overrides: dict[str, Location] = {}
        self._moved: dict[str, tuple[Variable, Storage]] = {}

    @property
    def are_chosen(self) -> bool:
        """Whether anything is to leave the compute tiles or to be sharded."""
        return any(location != Location() for location in (self.default, *self.overrides.values()))

    @property
    def are_settled(self) -> bool:
        """Whether a variable has moved."""
        return bool(self._moved)

    def create(self, key: str, factory: VariableFactory, start: float | None) -> Variable:
        """A variable of the state. That of a weight that is a shard is cut likewise, and holds `start`."""
        name, grouping, shape = f"optimizer.{key}", factory.replica_grouping, factory.meta_shape
        if not shape:
            return factory.create_tensor(name)
        data = filled(
            (grouping.num_groups, *shape) if grouping.num_groups > 1 else shape, factory.dtype, start or 0
        )
        variable = popxl.variable(data, factory.dtype, name, replica_grouping=grouping)
        self._move(key, variable, factory.shard_over)
        return variable

    def settle(self, state: Mapping[str, Tensor]) -> dict[str, Storage]:
        """Move the variables that are still to move. Returns the storage of all."""
        for key, t in state.items():
            if t.shape and key not in self._moved and self._location(key) != Location():
                if not isinstance(t, Variable) or t.consumers:
                    raise ValueError(
                        f"{key} cannot be offloaded, since it is not a variable or ops use it already"
                    )
                self._move(key, t)
        return {key: self._moved[key][1] if key in self._moved else Storage(t) for key, t in state.items()}

    def replacing(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """A step's state, with the storage of each moved variable that it names or leaves out."""
        found = dict(given)
        for key, (variable, storage) in self._moved.items():
            if given.get(key, variable) is variable:
                found[key] = storage
            elif not storage.is_at_hand:
                raise ValueError(f"{key} is offloaded, and the step fetches it. Leave it out of `state`")
        return found

    def _location(self, key: str) -> Location:
        return self.overrides.get(key, self.default)

    def _move(self, key: str, variable: Variable, shards: int | None = None) -> None:
        bound = self.bound if self._is_chunked else None
        self._moved[key] = variable, Storage.of(variable, self._location(key), None, bound, shards)
