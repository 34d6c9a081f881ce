"""Finds the first value at which two runs part, and describes it."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from popxl._base.traversal import reachable
from popxl._ir import Family, Tensor
from popxl.session.watched import Execution
from popxl.testing.pairing import Pairing, only_passes_on
from popxl.testing.tolerances import position, typical_size
from popxl.utils import Array

SIDES = ("first", "second")
_NEIGHBOURS = 16  # how far to each side to look for an equal value


def _exact(values: Array) -> Array:
    return values if values.dtype.kind in "biuc" else values.astype(np.float64)


class Tolerance(NamedTuple):
    """How far two floats may be apart. Without `atol`, it is `rtol` of a typical element."""

    rtol: float
    atol: float | None

    def excess(self, a: Array, b: Array, scale: float = 0.0) -> Array:
        """Each flat element's difference, or 0 if that is allowed. `scale` is the least that counts as typical."""
        a, b = _exact(a).ravel(), _exact(b).ravel()
        same = (a == b) | ((a != a) & (b != b))
        if same.all():
            return np.zeros(a.shape)
        if a.dtype.kind in "biu" and b.dtype.kind in "biu":
            return np.maximum(np.abs(a * 1.0 - b), 1) * ~same  # type: ignore[no-any-return]
        difference = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
        typical = max(typical_size(a, 0), typical_size(b, 0), scale)
        allowed = self.rtol * np.maximum(np.abs(a), np.abs(b))
        allowed += self.rtol * typical if self.atol is None else self.atol
        return np.where(same | ((difference <= allowed) & (difference < np.inf)), 0, difference)

    def describe(self, a: Array, b: Array, scale: float = 0.0, labels: Sequence[str] = SIDES) -> str:
        """How many elements differ, and the two values that differ most."""
        excess = self.excess(a, b, scale)
        worst = int(excess.argmax())
        x, y = (_exact(values).flat[worst].item() for values in (a, b))
        relative = f" ({excess[worst] / max(abs(x), abs(y)):.2g} relative)" if excess[worst] < np.inf else ""
        at = f", most at {position(worst, a.shape)}" if a.ndim else ""
        rows = [
            *zip(labels, (f"{x:.9g}", f"{y:.9g}"), strict=True),
            ("difference", f"{abs(x - y):.3g}{relative}"),
        ]
        limits = f" beyond rtol={self.rtol:.2g}" + ("" if self.atol is None else f" and atol={self.atol:.2g}")
        head = (
            f"{np.count_nonzero(excess)} of {excess.size} elements differ{limits * isinstance(x, float)}{at}:"
        )
        return "\n".join([head, *(f"  {label:<10}  {text}" for label, text in rows)])


def located(e: Execution, specs: str = "") -> str:
    """The op behind a value, with its place and its callers."""
    specs = specs or str(e.tensor.spec)
    if e.tensor.producer is None:
        return f"`{e.name}`, {specs}, made at {e.tensor.source}\n  on replica {e.replica}"
    return e.location.describe(f"giving {specs}")


def _passed_to(t: Tensor) -> Iterator[Tensor]:
    """What a tensor becomes as an argument, a result or a loop's carried value."""
    for op in t.consumers:
        yield from op.bindings.inputs.get(t, ()) if op.called_graphs else ()
    for site in t.graph.call_sites if t in t.graph.outputs else ():
        for callee, _ in site.sites:
            for targets in (site.outputs, callee.carried):
                yield from (u for returned, u in zip(callee.returned, targets, strict=False) if returned is t)


def _successors(t: Tensor) -> list[Tensor]:
    """The tensors that are computed directly from this one, looking through calls."""
    forms = list(reachable([t], _passed_to))
    users = (op for u in forms for op in u.consumers if not op.called_graphs or u not in op.bindings.inputs)
    return [result for op in users for result in op.outputs]


def _is_stored(t: Tensor) -> bool:
    users = (op for u in reachable([t], _passed_to) for op in u.consumers)
    return any(op.has_effect and not op.outputs for op in users)


def _is_last_write(t: Tensor) -> bool:
    op = t.producer
    return op is not None and bool(op.modified_inputs) and not op.called_graphs and not t.consumers


class Parting:
    """Compares one replica's values in two runs.

    A value *strays* if the other run has nothing like it. It *matters* if it is stored or left in a variable,
    or if a value that is computed from it matters: two programs may take different ways to one result.
    """

    def __init__(self, first: Sequence[Execution], second: Sequence[Execution], tolerance: Tolerance) -> None:
        self._runs, self._tolerance, self._pairing = (first, second), tolerance, Pairing(first, second)
        self._successors, self._is_stored = functools.cache(_successors), functools.cache(_is_stored)
        self._places = [self._pairing.places(side) for side in (0, 1)]
        self._operands = [self._first_operands(run) for run in self._runs]
        self._by_size: list[dict[int, list[int]]] = [{}, {}]
        self._by_contents: list[dict[int, int]] = [{}, {}]  # a partner of each value that has one
        for side, run in enumerate(self._runs):
            for at, e in enumerate(run):
                self._by_size[side].setdefault(e.value.size, []).append(at)
            for at, partner in self._pairing.partners[side].items() if not self._pairing.is_complete else ():
                self._by_contents[side][hash(run[at].value.tobytes())] = partner
        # A write that only one program makes is more often a pipeline's stash than a fault, so it is tried last.
        for counts_lone_writes in (False, True):
            self._faults = [self._mattering(side, counts_lone_writes) for side in (0, 1)]
            if any(self._faults) or self._pairing.is_complete:
                break

    @property
    def is_proven(self) -> bool:
        """Whether the runs part even if their outputs agree, since a fault is surely not one of pairing."""
        return any(not self._pairing.certain[side].isdisjoint(self._faults[side]) for side in (0, 1))

    @staticmethod
    def _first_operands(run: Sequence[Execution]) -> list[Array | None]:
        latest: dict[Tensor, Array] = {}
        operands = []
        for e in run:
            op = e.tensor.producer
            operands.append(latest.get(op.inputs[0]) if op and op.inputs else None)
            latest[e.tensor] = e.value
        return operands

    def scale(self, side: int, at: int) -> float:
        """A sum may cancel to nearly nothing, so its error is measured against its terms."""
        op, terms = self._runs[side][at].tensor.producer, self._operands[side][at]
        is_sum = op is not None and op.family is Family.REDUCTION
        return typical_size(_exact(terms), 0) if is_sum and terms is not None else 0.0

    def _strays(self, side: int, at: int) -> bool:
        value, others = self._runs[side][at].value, self._runs[1 - side]
        partner = self._pairing.partners[side].get(at)
        candidates = [] if partner is None else [partner]
        if at not in self._pairing.certain[side]:
            alike = self._by_size[1 - side].get(value.size, [])
            middle = bisect.bisect(alike, self._places[side][at])
            nearby = alike[max(middle - _NEIGHBOURS, 0) : middle + _NEIGHBOURS]
            # Not another execution of the partner, which would excuse a loop that is a step behind.
            candidates += [
                k for k in nearby if partner is None or others[k].tensor is not others[partner].tensor
            ]
        if partner is None and (far := self._by_contents[side].get(hash(value.tobytes()))) is not None:
            candidates.append(far)  # it is a copy, as from a stash or a recomputation
        scale = self.scale(side, at)
        return all(self._tolerance.excess(value, others[k].value, scale).any() for k in candidates)

    def _mattering(self, side: int, counts_lone_writes: bool) -> list[int]:
        """The positions of the values that stray and matter, in order."""
        matters: dict[Tensor, bool] = {}  # for each tensor's next value
        faults = []
        for at in reversed(range(len(self._runs[side]))):
            t = self._runs[side][at].tensor
            is_left = _is_last_write(t) and (counts_lone_writes or at in self._pairing.partners[side])
            spreads = (
                self._is_stored(t) or is_left or any(matters.get(later) for later in self._successors(t))
            )
            if only_passes_on(t):
                matters[t] = spreads
                continue
            matters[t] = (spreads or self._pairing.is_complete) and self._strays(side, at)
            if matters[t]:
                faults.append(at)
        return faults[::-1]

    def _cause(self, side: int) -> int | None:
        """The first fault that has a partner, or the first without one that leads to it.

        A value with no partner is weak evidence alone: a pipeline's stashes and counters have none.
        """
        run, faults = self._runs[side], self._faults[side]
        cause = next((at for at in faults if at in self._pairing.partners[side]), None)
        if cause is None:
            return next(iter(faults), None)
        leading, faulty = {run[cause].tensor}, set(faults)
        for at in reversed(range(cause)):
            t = run[at].tensor
            if (at in faulty or only_passes_on(t)) and not leading.isdisjoint(self._successors(t)):
                leading.add(t)
                cause = at if at in faulty else cause
        return cause

    def first(self) -> tuple[float, str] | None:
        """How far through the run they part, and an account of it."""
        a, b = self._cause(0), self._cause(1)
        if a is None and b is None:
            return None
        side, at = (1, b) if a is None or (b is not None and b + 1 <= self._places[0][a]) else (0, a)
        assert at is not None
        partner = self._pairing.partners[side].get(at)
        if partner is None and (other := (b, a)[side]) is not None:
            is_alike = self._runs[1 - side][other].value.shape == self._runs[side][at].value.shape
            partner = other if is_alike and other not in self._pairing.partners[1 - side] else None
        return at / len(self._runs[side]), self._alone(side, at) if partner is None else self._both(
            side, at, partner
        )

    def _both(self, side: int, at: int, partner: int) -> str:
        a, b = (run[k] for run, k in zip(self._runs, (partner, at) if side else (at, partner), strict=True))
        specs = " and ".join(dict.fromkeys(str(e.tensor.spec) for e in (a, b)))
        where = located(a, specs)
        if located(b, specs) != where:
            where = f"these ops.\nIn the first, {located(a)}\nIn the second, {located(b)}"
        return f"{where}\n{self._tolerance.describe(a.value, b.value, self.scale(side, at))}"

    def _alone(self, side: int, at: int) -> str:
        e, operand = self._runs[side][at], self._operands[side][at]
        account = f"an op that only the {SIDES[side]} has: {located(e)}"
        if (
            operand is None
            or operand.shape != e.value.shape
            or not self._tolerance.excess(operand, e.value).any()
        ):
            return f"{account}\nThe {SIDES[1 - side]} has no value like {np.array2string(e.value.ravel(), threshold=8)}"
        return f"{account}\n{self._tolerance.describe(operand, e.value, labels=('operand', 'result'))}"
