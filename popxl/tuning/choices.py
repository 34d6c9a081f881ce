"""What a search may choose from."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from popxl._base.arguments import as_int

Setting = dict[str, Any]
Counts = tuple[int, ...]

_MOST_COMBINATIONS = 100_000


@dataclass(frozen=True)
class Split:
    """A choice of how many consecutive layers each IPU gets. Its values are tuples such as `(1, 4, 4, 3)`.

    Attributes:
        layers: What the counts add up to.
        ipus: How many counts there are. The program may use more IPUs.
        empty_ends: Whether the first and the last count may be 0, which leaves an IPU to an embedding or a head.
        costs: A guess at each layer's time, in any unit. The search needs fewer trials with it.
        sizes: The same for each layer's memory.
    """

    layers: int
    ipus: int
    _: KW_ONLY
    empty_ends: bool = True
    costs: Sequence[float] | None = field(default=None, repr=False)
    sizes: Sequence[float] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name in ("layers", "ipus"):
            vars(self)[name] = number = as_int(getattr(self, name), name)
            if number < 1:
                raise ValueError(f"{name} must be at least 1, not {number}")
        if self.layers < sum(self.least):
            raise ValueError(f"{self.ipus} IPUs need at least {sum(self.least)} layers, not {self.layers}")
        for name, guess in (("costs", self.costs), ("sizes", self.sizes)):
            if guess is not None and (len(guess) != self.layers or not all(0 <= x < math.inf for x in guess)):
                raise ValueError(f"{name} must have a number from 0 up for each of {self.layers} layers")

    @property
    def least(self) -> Counts:
        """The fewest layers that each IPU may get."""
        return tuple(int(not self.empty_ends or 0 < i < self.ipus - 1) for i in range(self.ipus))

    @property
    def even(self) -> Counts:
        """The even split. The first IPUs get what is left over."""
        each, rest = divmod(self.layers, self.ipus)
        skipped = int(self.layers == self.ipus - 2)
        return tuple(each + (skipped <= i < rest + skipped) for i in range(self.ipus))

    @property
    def size(self) -> int:
        """How many values it has."""
        return math.comb(self.layers - sum(self.least) + self.ipus - 1, self.ipus - 1)

    def __iter__(self) -> Iterator[Counts]:
        least = self.least
        spare = self.layers - sum(least)
        for cuts in itertools.combinations_with_replacement(range(spare + 1), self.ipus - 1):
            yield tuple(
                n + b - a for n, (a, b) in zip(least, itertools.pairwise((0, *cuts, spare)), strict=True)
            )


Choices = dict[str, list[Any] | Split]


def checked_choices(choices: Mapping[str, Iterable[Any] | Split]) -> Choices:
    """Each choice as a Split, or as a list that is not empty."""
    if not isinstance(choices, Mapping):
        raise TypeError(f"choices must be a dict such as {{'batch': [4, 8]}}, not {type(choices).__name__}")
    checked: Choices = {}
    for name, values in choices.items():
        if not isinstance(name, str):
            raise TypeError(f"a choice is named after an argument of build, so it cannot be {name!r}")
        if isinstance(values, str | bytes | Mapping | set | frozenset) or not isinstance(values, Iterable):
            raise TypeError(f"the choice {name!r} must be a list or a popxl.Split, not {values!r}")
        checked[name] = values if isinstance(values, Split) else list(values)
        if not checked[name]:
            raise ValueError(f"the choice {name!r} has no values")
    count = math.prod(len(values) for values in checked.values() if isinstance(values, list))
    if count > _MOST_COMBINATIONS:
        raise ValueError(f"the lists have {count:,} combinations, but the limit is {_MOST_COMBINATIONS:,}")
    return checked
