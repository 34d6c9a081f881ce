"""Pairs the values of two runs whose programs may differ in structure."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from popxl import ops
from popxl._ir import Family, Tensor
from popxl.session.watched import Execution

_MOST_ALIGNED = 2000**2  # pairs of values, beyond which an alignment takes too long


def in_model_order(executions: Iterable[Execution]) -> list[Execution]:
    """One replica's values, with a pipeline's as if it finished each micro-batch before it began the next."""
    ordered: list[Execution] = []
    for is_pipelined, group in itertools.groupby(executions, lambda e: e.location.micro_batch is not None):
        run = list(group)
        if is_pipelined:
            outer = min(len(e.location.iterations) for e in run)
            run.sort(key=lambda e: (e.location.iterations[:outer], e.location.micro_batch))
        ordered += run
    return ordered


def only_passes_on(t: Tensor) -> bool:
    """Whether the tensor is another under a new name or in a new place."""
    op = t.producer
    if op is None:
        return t.graph.has_input(t)
    return bool(op.called_graphs) or op.family is Family.DEVICE_COPY or op.is_a(ops.identity, ops.detach)


def _role(e: Execution) -> Hashable:
    """What a value is, wherever its op was written. An op in place counts as the plain one."""
    op = e.tensor.producer
    if op is None:
        return type(e.tensor).__name__, e.tensor.shape
    return (op.definition.out_of_place or op.definition).name, op.outputs.index(e.tensor), e.tensor.shape


def _line(e: Execution) -> Hashable:
    return _role(e), e.tensor.source, e.location.name_scopes if e.tensor.producer else None


class Pairing:
    """Which value of the second run stands for each of the first. Values that are only passed on have no partner.

    Attributes:
        partners: For each run, the position in the other of each value's partner.
        certain: For each run, the values whose partner comes from the same line, which ran equally often in both.
        is_complete: Whether that is all of them, so that the programs compute alike.
    """

    def __init__(self, first: Sequence[Execution], second: Sequence[Execution]) -> None:
        self._runs = first, second
        self.partners: tuple[dict[int, int], dict[int, int]] = {}, {}
        self._add(self._in_turn(_line, equally_often=True))
        self.certain = [set(found) for found in self.partners]
        self.is_complete = not any(self._left())
        self._add(self._aligned())

    def _add(self, pairs: Iterable[tuple[int, int]]) -> None:
        for a, b in list(pairs):
            self.partners[0][a], self.partners[1][b] = b, a

    def _left(self) -> list[list[int]]:
        return [
            [at for at, e in enumerate(run) if at not in paired and not only_passes_on(e.tensor)]
            for run, paired in zip(self._runs, self.partners, strict=True)
        ]

    def _in_turn(
        self, key: Callable[[Execution], Hashable], equally_often: bool
    ) -> Iterator[tuple[int, int]]:
        groups: dict[Hashable, tuple[list[int], list[int]]] = {}
        for side, positions in enumerate(self._left()):
            for at in positions:
                groups.setdefault(key(self._runs[side][at]), ([], []))[side].append(at)
        for a, b in groups.values():
            if len(a) == len(b) or not equally_often:
                yield from zip(a, b, strict=False)

    def _aligned(self) -> Iterator[tuple[int, int]]:
        """Match the rest as a diff matches lines. Ops of different kinds pair if one takes the other's place."""
        a, b = left = self._left()
        if len(a) * len(b) > _MOST_ALIGNED:
            yield from self._in_turn(_role, equally_often=False)
            return
        roles = [
            [_role(run[at]) for at in positions] for run, positions in zip(self._runs, left, strict=True)
        ]
        for _, i, i_end, j, j_end in difflib.SequenceMatcher(
            None, roles[0], roles[1], autojunk=False
        ).get_opcodes():
            for x, y in zip(a[i:i_end], b[j:j_end], strict=True) if i_end - i == j_end - j else ():
                if self._runs[0][x].tensor.shape == self._runs[1][y].tensor.shape:
                    yield x, y

    def places(self, side: int) -> list[float]:
        """For each value of a run, its partner's position in the other, or else just after the last partner's."""
        places, last = [], -1
        for at in range(len(self._runs[side])):
            last = self.partners[side].get(at, last)
            places.append(last + 0.5 * (at not in self.partners[side]))
        return places
