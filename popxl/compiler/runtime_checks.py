"""Adds the instructions that stop a run at the first NaN, infinity or out-of-range index."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from popxl import dtypes, ops
from popxl._ir import OpKind, Rule, Tensor
from popxl.compiler.program import COPY, READ, Function, Instruction, Program, rewrite_functions
from popxl.dtype_sets import FLOAT8
from popxl.errors import BadValueError
from popxl.ops.index_checks import describe_fault, stop_outside
from popxl.ops.tiles import tile_map
from popxl.ops.transfers import as_check, call_host
from popxl.utils import Array

DEFAULT_CHECKS = ("nan", "inf", "index")
CHECKS = (*DEFAULT_CHECKS, "skipped")


def _refuse_values(replicated: bool, replica: int, bad: Array, values: Array) -> NoReturn:
    raise BadValueError(f"gave {describe_fault(bad, values, replica if replicated else None)}")


def _check_values(t: Tensor, checks: frozenset[str]) -> None:
    t = ops.cast(t, dtypes.float32) if t.dtype in FLOAT8 else t
    if checks >= {"nan", "inf"}:
        bad = ops.logical_not(ops.isfinite(t))
    else:
        bad = ops.isnan(t) if "nan" in checks else ops.isinf(t)
    found = ops.cast(ops.max(ops.cast(bad, dtypes.int32)), dtypes.bool)
    call_host(as_check(functools.partial(_refuse_values, t.ir.replication_factor > 1)), [bad, t], found)


_VALUE_CHECK = OpKind("check_values", effect=True, expansion=Rule(_check_values))


def with_value_checks(entry: Function, checks: frozenset[str]) -> Function:
    """A function with a check after each op, at any depth. A map passes `checks` on to its kernel."""
    return rewrite_functions(entry, lambda body: [c for i in body for c in _checked(i, checks)])


def _checked(instruction: Instruction, checks: frozenset[str]) -> Iterator[Instruction]:
    if instruction.kind is tile_map.kind:
        instruction = instruction._replace(attributes={**instruction.attributes, "checks": checks})
    yield instruction
    for view in () if instruction.callees or instruction.kind is COPY else instruction.written:
        if view.dtype.is_floating_point and view.size:
            yield instruction._replace(
                kind=_VALUE_CHECK, operands=(view,), modes=READ, names=("t",), attributes={"checks": checks}
            )


@functools.cache
def _index_check(kind: OpKind, checks: frozenset[str]) -> OpKind:
    """A kind that takes another's operands, and checks them by its `bounds` rule."""

    def expansion(**arguments: Any) -> None:
        assert kind.bounds is not None
        found = kind.bounds({**arguments, "strict": "index" in checks}) or []
        for bounds in found if isinstance(found, list) else [found]:
            if not bounds.skips or "skipped" in checks:
                stop_outside(bounds)

    return OpKind(f"check_{kind.name}", effect=True, expansion=Rule(expansion), variadic=kind.variadic)


def with_index_checks(body: list[Instruction], checks: frozenset[str]) -> Iterator[Instruction]:
    """The instructions, each after a check of its indices. `checks` may make that stricter."""
    for instruction in body:
        if instruction.kind.bounds is not None:
            count = len(instruction.names)
            kind = _index_check(instruction.kind, checks)
            yield instruction._replace(kind=kind, operands=instruction.operands[:count], modes=READ * count)
        yield instruction


def with_checks(program: Program, wanted: bool | str | Iterable[str]) -> Program:
    """The Program with the named `CHECKS`, or the default ones for True. Its ops must still be whole."""
    if isinstance(wanted, bool):
        wanted = DEFAULT_CHECKS if wanted else ()
    checks = frozenset([wanted] if isinstance(wanted, str) else wanted)
    if unknown := checks.difference(CHECKS):
        raise ValueError(f"cannot check for {sorted(unknown)}: the checks are {', '.join(CHECKS)}")
    main = with_value_checks(program.main, checks) if checks & {"nan", "inf"} else program.main
    return dataclasses.replace(program, main=main, index_checks=checks & {"index", "skipped"})
