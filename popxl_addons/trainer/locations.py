"""Where a step is to keep its tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from popxl.extending import as_int


@dataclass(frozen=True, kw_only=True)
class Location:
    """Where a tensor waits between its uses. That changes memory and time, but not what is computed.

    Attributes:
        off_chip: In a remote buffer.
        sharded: Each of the replicas that share the value keeps a part of it.
        shard_over: Into how many parts at most it is cut. The default is one for each of those replicas.
        load_on_io_tiles: A tensor that is off the chip comes and goes through the IO tiles.
        store_on_io_tiles: A tensor that is on the chip is kept on the IO tiles.
        min_elements_off_chip: A smaller tensor stays on the chip.
        min_elements_sharded: A smaller tensor stays whole.
    """

    off_chip: bool = False
    sharded: bool = False
    shard_over: int | None = None
    load_on_io_tiles: bool = False
    store_on_io_tiles: bool = False
    min_elements_off_chip: int = 0
    min_elements_sharded: int = 0

    def __post_init__(self) -> None:
        for name in ("min_elements_off_chip", "min_elements_sharded"):
            as_int(getattr(self, name), name)
        if self.shard_over is not None and as_int(self.shard_over, "shard_over") < 1:
            raise ValueError(f"shard_over must be at least 1, not {self.shard_over}")


@dataclass(frozen=True, kw_only=True)
class Locations:
    """The `Location` of each kind of tensor.

    Attributes:
        weights: Those that the forward pass does not change.
        optimizer_state: The state that has its weight's shape.
        accumulators: The sums of gradients over a batch.
        activations: What the backward pass needs of the forward one. An op's tag `"location"` replaces it.
        overrides: For single tensors. A key is the name of a weight, input or result, or a weight's name with a slot
            of its state or with `"accumulator"`.
    """

    weights: Location = Location()
    optimizer_state: Location = Location()
    accumulators: Location = Location()
    activations: Location = Location()
    overrides: Mapping[str | tuple[str, str], Location] = field(default_factory=dict)

    def __post_init__(self) -> None:
        kinds = self.weights, self.optimizer_state, self.accumulators, self.activations
        for location in (*kinds, *self.overrides.values()):
            if not isinstance(location, Location):
                raise TypeError(f"expected a Location, such as Location(off_chip=True), not {location!r}")
