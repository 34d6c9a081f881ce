"""Sets of tensors that share storage."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from popxl._ir import Tensor


class AliasSets:
    """A union-find that joins the tensors of each of the given groups."""

    def __init__(self, groups: Iterable[Iterable[Tensor]]) -> None:
        self._parents: dict[Tensor, Tensor] = {}
        for group in groups:
            for first, second in itertools.pairwise(group):
                self._parents[self.of(second)] = self.of(first)

    def of(self, t: Tensor) -> Tensor:
        """The tensor that stands for `t`'s set."""
        while (parent := self._parents.get(t, t)) is not t:
            grandparent = self._parents[t] = self._parents.get(parent, parent)  # halves the path
            t = grandparent
        return t
