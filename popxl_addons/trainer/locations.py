"""Where a step is to keep its tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from popxl_addons.optimizers import Location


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

    weights: Location = field(default_factory=Location)
    optimizer_state: Location = field(default_factory=Location)
    accumulators: Location = field(default_factory=Location)
    activations: Location = field(default_factory=Location)
    overrides: Mapping[str | tuple[str, str], Location] = field(default_factory=dict)

    def __post_init__(self) -> None:
        kinds = self.weights, self.optimizer_state, self.accumulators, self.activations
        for location in (*kinds, *self.overrides.values()):
            if not isinstance(location, Location):
                raise TypeError(f"expected a Location, such as Location(off_chip=True), not {location!r}")
