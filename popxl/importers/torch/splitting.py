"""Proposes which submodules go on which IPU, by tuning whole steps that are built from one trace."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from popxl import Chip, Ir, Op, Profile, Split, Tensor, tune
from popxl.extending import as_int, op_costs
from popxl.importers.model import ImportedModel
from popxl.model import cost_model
from popxl.tuning import Tuning

Callers = Mapping[Op, Sequence[str]]  # the submodules that were being called, outermost first

_PARTS_PER_IPU = 2  # a submodule is cut inside if it is more than one of these


@dataclass(frozen=True)
class ProposedSplit:
    """Where a model's submodules should go. It prints as a verdict and the lines to paste.

    Attributes:
        ipus: The IPU of each submodule that starts a stage, by its path.
        memory_proportions: The proportion of each IPU that needs one.
        lines: The code that sets both.
        search: Its trials, each of which is a whole step.
    """

    ipus: dict[str, int]
    memory_proportions: dict[int, float]
    lines: tuple[str, ...]
    search: Tuning = field(repr=False)

    @property
    def profile(self) -> Profile:
        """The estimate of the step that the lines give."""
        return self.search.profile

    @property
    def fits(self) -> bool:
        """Whether that fits. If not, this is the nearest miss."""
        return self.search.fits

    def __str__(self) -> str:
        headline = self.profile.summary().partition("\n\n")[0].splitlines()
        if not self.fits:
            headline.insert(0, "No split that was tried fits. This is the nearest miss.")
        if self.search.stopped:
            headline.append(f"The search was cut short after {len(self.search.trials)} trials.")
        return "\n".join([*(f"# {line}" for line in headline), *self.lines])


class _Part(NamedTuple):
    """Consecutive ops, from where a submodule with parameters is called up to the next."""

    chain: tuple[str, ...]  # that submodule, after those around it
    ops: list[Op]


class Layers:
    """A model's parts, in groups that stay on one IPU because they share a weight. Each group is a layer of a Split."""

    def __init__(
        self, model: ImportedModel, module: Any, callers: Callers, ipus: int, chip: Chip | str | None
    ) -> None:
        if as_int(ipus, "ipus") < 1:
            raise ValueError(f"ipus must be at least 1, not {ipus}")
        names = dict(module.named_parameters())
        self._parameters = {t for name, t in model.weight_inputs.items() if name in names}
        self._chains = {op: tuple(filter(None, callers[op])) for op in model.graph.ops if op in callers}
        self._costs, self._chip = op_costs(model.graph, cost_model(model.ir, chip)), chip
        ops = list(self._chains)
        self._limits = [figure / (ipus * _PARTS_PER_IPU) for figure in self._figures(ops)]
        self._parts = [_Part((), [])]
        self._cut(ops, 0)
        if not self._weights(self._parts[0].ops) and len(self._parts) > 1:
            self._parts[1].ops[:0] = self._parts.pop(0).ops
        self._layer_of = self._grouped()
        members = defaultdict[int, list[Op]](list)
        for part, layer in zip(self._parts, self._layer_of, strict=True):
            members[layer] += part.ops
        if len(members) < ipus:
            raise ValueError(
                f"{type(module).__name__} cannot be split over {ipus} IPUs: a stage starts at a submodule that has "
                f"parameters of its own, and with tied weights kept together that gives at most {len(members)}"
            )
        costs, sizes = zip(*map(self._figures, members.values()), strict=True)
        self._split = Split(len(members), ipus, empty_ends=False, costs=costs, sizes=sizes)

    def tuned(self, build: Callable[[dict[str, int]], Ir], **options: Any) -> tuple[dict[str, int], Tuning]:
        """The best IPUs by path, given a function that builds the step for some."""
        result = tune(
            lambda split: build(self._ipus(split)), {"split": self._split}, chip=self._chip, **options
        )
        return self._ipus(result.best["split"]), result

    def _weights(self, ops: Sequence[Op]) -> set[Tensor]:
        return self._parameters.intersection(t for op in ops for t in op.inputs)

    def _figures(self, ops: Sequence[Op]) -> tuple[float, float]:
        """Cycles, and bytes of parameters."""
        return sum(self._costs[op] for op in ops), sum(t.nelms * t.dtype.itemsize for t in self._weights(ops))

    def _cut(self, ops: Sequence[Op], depth: int) -> None:
        for chain, group in itertools.groupby(ops, lambda op: self._chains[op][: depth + 1]):
            run = list(group)
            inner = [op for op in run if len(self._chains[op]) > depth + 1]
            is_large = any(
                figure > limit for figure, limit in zip(self._figures(run), self._limits, strict=True)
            )
            if len(chain) <= depth or not self._weights(run):
                self._parts[-1].ops.extend(run)
            elif is_large and self._weights(inner):
                self._cut(run, depth + 1)
            else:
                self._parts.append(_Part(chain, run))

    def _grouped(self) -> list[int]:
        """The layer of each part. Layers are numbered as they first appear."""
        groups, first_readers = list(range(len(self._parts))), dict[object, int]()
        for index, part in enumerate(self._parts):
            for shared in (*self._weights(part.ops), part.chain[-1:]):
                low, high = sorted((groups[first_readers.setdefault(shared, index)], groups[index]))
                groups = [low if group == high else group for group in groups]
        numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
        return [numbers[group] for group in groups]

    def _ipus(self, counts: Sequence[int]) -> dict[str, int]:
        """Name each move to another IPU after the outermost submodule that is wholly there."""
        by_layer = [ipu for ipu, count in enumerate(counts) for _ in range(count)]
        places = [by_layer[layer] for layer in self._layer_of]
        pairs = {(path, ipu) for part, ipu in zip(self._parts, places, strict=True) for path in part.chain}
        spread, found = Counter(path for path, _ in pairs), {}
        for part, ipu, previous in zip(self._parts, places, [0, *places], strict=False):
            if ipu != previous:
                found[next((path for path in part.chain if spread[path] == 1), part.chain[-1])] = ipu
        return found
