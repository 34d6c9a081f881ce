"""Adds the instructions that stop a run at the first NaN, infinity or out-of-range index."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from popxl import dtypes, ops
from popxl.compiler.program import COPY, READ, Instruction, Origin, Program, rewrite_functions
from popxl.dtype_sets import FLOAT8
from popxl.errors import BadValueError
from popxl.op_kind import OpKind, Rule
from popxl.ops.composite import scalar
from popxl.ops.transfers import call_host
from popxl.tensor import Tensor
from popxl.utils import Array

DEFAULT_CHECKS = ("nan", "inf", "index")
CHECKS = (*DEFAULT_CHECKS, "skipped")


@dataclasses.dataclass(frozen=True)
class _Alarm:
    """Raises the error for one check of one op."""

    origin: Origin
    replicated: bool

    def __call__(self, replica: int, bad: Array, values: Array, limits: Array | None = None) -> None:
        position = tuple(int(index) for index in np.argwhere(bad)[0])
        scope = "/".join(self.origin.name_scopes)
        fault = f"gave {values[position]}"
        if limits is not None:
            fault = f"needs an index from 0 to {limits[position] - 1}, but got {values[position]}"
        raise BadValueError(
            f"{self.origin}{f' (in {scope})' * bool(scope)} {fault}"
            + f" at position {position}" * bool(position)
            + f" on replica {replica}" * self.replicated
            + f". {np.count_nonzero(bad)} of {bad.size} elements are affected"
        )


def _stop_if(bad: Tensor, alarm: _Alarm, *details: Tensor) -> None:
    if not bad.nelms:
        return
    found = ops.cast(ops.max(ops.cast(bad, dtypes.int32)), dtypes.bool)
    call_host(alarm, [bad, *details], found)


def _check_values(t: Tensor, checks: frozenset[str], alarm: _Alarm) -> None:
    t = ops.cast(t, dtypes.float32) if t.dtype in FLOAT8 else t
    if checks >= {"nan", "inf"}:
        _stop_if(ops.logical_not(ops.isfinite(t)), alarm, t)
    else:
        _stop_if(ops.isnan(t) if "nan" in checks else ops.isinf(t), alarm, t)


_VALUE_CHECK = OpKind("check_values", effect=True, expansion=Rule(_check_values))


@functools.cache
def _index_check(kind: OpKind) -> OpKind:
    """A kind that takes another's operands, and checks them by its `bounds` rule."""

    def expansion(checks: frozenset[str], alarm: _Alarm, **arguments: Any) -> None:
        assert kind.bounds is not None
        bounds = kind.bounds(arguments)
        if bounds is None or ("skipped" if bounds.skips else "index") not in checks:
            return
        indices = ops.cast(bounds.indices, dtypes.int64)
        limit = ops.broadcast_to(scalar(bounds.limit, indices), indices.shape)
        bad = ops.logical_or(ops.greater(scalar(0, indices), indices), ops.greater_equal(indices, limit))
        if bounds.ignored is not None:
            ignored = ops.cast(scalar(bounds.ignored, bounds.indices), dtypes.int64)
            bad = ops.logical_and(bad, ops.logical_not(ops.equal(indices, ignored)))
        _stop_if(bad, alarm, indices, limit)

    return OpKind(f"check_{kind.name}", effect=True, expansion=Rule(expansion), variadic=kind.variadic)


def _checked(instruction: Instruction, checks: frozenset[str], replicated: bool) -> Iterator[Instruction]:
    alarm, count = _Alarm(instruction.origin, replicated), len(instruction.names)
    if instruction.kind.bounds is not None and not checks.isdisjoint(("index", "skipped")):
        yield instruction._replace(
            kind=_index_check(instruction.kind),
            operands=instruction.operands[:count],
            modes=READ * count,
            attributes={**instruction.attributes, "checks": checks, "alarm": alarm},
        )
    yield instruction
    if instruction.callees or instruction.kind is COPY or checks.isdisjoint(("nan", "inf")):
        return
    for view in instruction.written:
        if view.dtype.is_floating_point:
            attributes = {"checks": checks, "alarm": alarm}
            yield instruction._replace(
                kind=_VALUE_CHECK, operands=(view,), modes=READ, names=("t",), attributes=attributes
            )


def with_checks(program: Program, wanted: bool | str | Iterable[str]) -> Program:
    """The Program with the named `CHECKS`, or the default ones for True. Its ops must still be whole."""
    if isinstance(wanted, bool):
        wanted = DEFAULT_CHECKS if wanted else ()
    checks = frozenset([wanted] if isinstance(wanted, str) else wanted)
    if unknown := checks.difference(CHECKS):
        raise ValueError(f"cannot check for {sorted(unknown)}: the checks are {', '.join(CHECKS)}")
    if not checks:
        return program
    replicated = program.replicas > 1 or program.options.enableDistributedReplicatedGraphs
    main = rewrite_functions(
        program.main, lambda body: [c for i in body for c in _checked(i, checks, replicated)]
    )
    return dataclasses.replace(program, main=main)
