"""Adds the instructions that stop a run where an op creates an infinity or a NaN, as the chip's traps do.

Values rank as finite, infinite and NaN, and an op creates a value that outranks all that it was computed from. Each
op is judged whole, so what a composite or a gradient rule guards against inside itself does not count. The device
only raises a flag, and the host then decides.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from popxl import dtypes, ops
from popxl._ir import Buffer, Constant, Family, OpKind, Rule, Tensor, View
from popxl.compiler.emitter import temporary
from popxl.compiler.memory import lifetimes
from popxl.compiler.numerics import Numerics
from popxl.compiler.passes.prune import prune
from popxl.compiler.program import COPY, READ, WRITE, Instruction, copy_instruction
from popxl.dtype_sets import FLOAT8
from popxl.errors import BadValueError
from popxl.ops.composite import scalar
from popxl.ops.index_checks import describe_fault
from popxl.ops.transfers import call_host
from popxl.ops.utils import widened
from popxl.utils import Array

Legalise = Callable[[list[Instruction]], list[Instruction]]

_FINITE, _INFINITE, _NAN = range(3)
_WORDS = {"overflow": "overflow", "divide": "division by zero", "invalid": "an invalid operation"}
_POLES = {f.kind for f in (ops.div, ops.reciprocal, ops.rsqrt, ops.pow, ops.log, ops.log2, ops.log1p)}
_SUMS = (Family.MATMUL, Family.CONVOLUTION, Family.REDUCTION, Family.POOLING, Family.NORM)


def _testable(t: Tensor) -> Tensor:
    return ops.cast(t, dtypes.float32) if t.dtype in FLOAT8 else t


def _outranks(t: Tensor, sources: Sequence[Tensor] = ()) -> Tensor:
    """Whether any element outranks those of all the sources at its position."""
    t = _testable(t)
    if not sources:
        return ops.max(~ops.isfinite(t))
    is_nan, is_infinite = ops.isnan(t), ops.isinf(t)
    for source in map(_testable, sources):
        is_nan, is_infinite = is_nan & ops.equal(source, source), is_infinite & ops.isfinite(source)
    return ops.max(is_nan | is_infinite)


def _misfits(t: Tensor, integer: dtypes.dtype) -> Tensor:
    t, limits = widened(_testable(t)), np.iinfo(integer.as_numpy())
    is_above = ops.greater_equal(ops.ceil(t), scalar(float(limits.min), t))
    return ops.max(~(is_above & ops.greater(scalar(float(limits.max + 1), t), t)))


_OUTRANKS = OpKind("outranks", exact=True, expansion=Rule(_outranks), variadic=frozenset({"sources"}))
_MISFITS = OpKind("misfits", exact=True, expansion=Rule(_misfits))


def _trap(name: str, fault: str) -> BadValueError:
    error = BadValueError(f"trapped on {_WORDS[name]}: {fault}")
    error.trap = name
    return error


def _refuse_cast(integer: dtypes.dtype, values: Array) -> None:
    whole, limits = np.trunc(values.astype(np.float64)), np.iinfo(integer.as_numpy())
    bad = ~((whole >= limits.min) & (whole < float(limits.max + 1)))
    raise _trap("invalid", f"{integer.name} cannot hold {describe_fault(bad, values, None)}")


def _ranks(values: Array) -> Array:
    return np.asarray(np.add(~np.isfinite(values), np.isnan(values), dtype=np.uint8))


@dataclasses.dataclass(frozen=True)
class _Judge:
    """Decides on the host whether an op created a bad value, and of which sort.

    Attributes:
        traps: The sorts that stop the run.
        is_matmul: The op is a single `matmul`.
        adds_up: It holds a sum, a product or a norm.
        pointwise: Each result depends only on the sources at its position.
        axis: Otherwise, the axes that it depends on if they are known.
        has_pole: The op divides, or takes a logarithm or a power.
        fill: The rank of the op's own settings.
    """

    traps: frozenset[str]
    is_matmul: bool
    adds_up: bool
    pointwise: bool
    axis: tuple[int, ...] | int | None
    has_pole: bool
    fill: int

    def __call__(self, result: Array, *sources: Array) -> None:
        made, given = _ranks(result), np.maximum(self._most(list(map(_ranks, sources)), result), self.fill)
        if not (bad := made > given).any():
            return
        divides = np.zeros_like(bad)
        if self.has_pole and not self.adds_up:
            is_unary = self.pointwise and len(sources) == 1  # such as log1p and atanh
            poles = [(source == 0) | (is_unary & (np.abs(source) == 1)) for source in sources]
            divides = (made == _INFINITE) & (self._most(poles, result) > 0)
        # Sums that overflow both ways give NaN, and so does a format with no infinity.
        only_overflows = (self.adds_up and not self.has_pole) or result.itemsize == 1
        overflows = ~divides & ((made == _INFINITE) | (only_overflows & (given == _FINITE)))
        for name, found in (
            ("divide", divides),
            ("overflow", overflows),
            ("invalid", ~(divides | overflows)),
        ):
            if name in self.traps and (found := np.asarray(found & bad)).any():
                first = tuple(np.argwhere(found)[0])
                there = ", ".join(str(source[first]) for source in sources) if self.pointwise else ""
                raise _trap(
                    name, describe_fault(found, result, None) + f". It read {there} there" * bool(there)
                )

    def _most(self, values: list[Array], result: Array) -> Array:
        """For each result, the largest of the values that stand where the sources that it depends on do."""
        if self.pointwise:
            parts = values
        elif self.is_matmul and min(array.ndim for array in values) > 1:
            parts = [values[0].max(-1, keepdims=True, initial=0), values[1].max(-2, keepdims=True, initial=0)]
        else:
            parts = [array.max(self.axis, keepdims=self.axis is not None, initial=0) for array in values]
            parts = [part.reshape(result.shape) if part.size == result.size else part for part in parts]
        return functools.reduce(np.maximum, parts, np.zeros(result.shape, np.uint8))


def _span(view: View) -> View:
    """The elements from a view's first to its last. The host can read those with no copy on the device."""
    if view.contiguous:
        return view
    low, high = view.extent()
    return View(view.buffer, low, (high - low,), (1,))


def _with_views(handler: Callable[..., None], views: Sequence[View], replica: int, *spans: Array) -> None:
    arrays = []
    for view, span in zip(views, spans, strict=True):
        raw = span.reshape(-1).view(f"u{span.itemsize}")[view.offset - _span(view).offset :]
        arrays.append(as_strided(raw, view.shape, [s * span.itemsize for s in view.strides]).view(span.dtype))
    with np.errstate(all="ignore"):
        handler(*arrays)


def _is_float(view: View) -> bool:
    return view.dtype.is_floating_point and view.size > 0


def _is_finite_number(view: View) -> bool:
    constant = view.buffer.tensor if view.buffer.role == "constant" and view.buffer.size == 1 else None
    return (
        isinstance(constant, Constant) and view.dtype not in FLOAT8 and bool(np.isfinite(constant.data).all())
    )


def _computes(primitive: Instruction) -> bool:
    """Whether an instruction can make a float that it did not read."""
    kind = primitive.kind
    if kind is ops.fmod.kind:  # exact, but invalid for a divisor of zero
        return _is_float(primitive.operands[-1])
    if primitive.is_exact or kind.effect or kind.grouped or not (primitive.names or primitive.callees):
        return False
    if kind is ops.cast.kind and primitive.operands[0].dtype.itemsize < primitive.operands[1].dtype.itemsize:
        return False
    return any(map(_is_float, primitive.written))


def _is_opaque(instruction: Instruction) -> bool:
    """Whether an instruction is no plain function of its operands. Such ops are checked from inside."""
    return bool(instruction.callees) or instruction.kind.grouped or instruction.kind.effect


def _only_looks(instruction: Instruction) -> bool:
    return (
        instruction.kind.effect and not instruction.written and instruction.kind.family is not Family.CUSTOM
    )


def _casts_to_integer(instruction: Instruction) -> bool:
    views = instruction.operands
    return instruction.kind is ops.cast.kind and _is_float(views[0]) and views[1].dtype.is_int


def _op_key(numbered: tuple[int, Instruction]) -> Hashable:
    """Equal for neighbours that are one op to the user."""
    position, instruction = numbered
    origin = instruction.origin
    if instruction.kind.family is Family.CUSTOM or (_is_opaque(instruction) and not _only_looks(instruction)):
        return position
    if _casts_to_integer(instruction):
        return position
    return (
        (origin.part_of, origin.source, origin.name_scopes, origin.label)
        if origin.part_of
        else (origin.op_id,)
    )


def _is_pointwise(members: list[Instruction], primitives: list[Instruction], views: list[View]) -> bool:
    if len(members) == 1 and members[0].kind.elementwise:
        return True
    if len(members) == 1:
        shape = members[0].written[0].shape
        fits = all(
            len(v.shape) <= len(shape)
            and all(a in (1, b) for a, b in zip(v.shape[::-1], shape[::-1], strict=False))
            for v in views
        )
        return fits and members[0].kind.returns_target and all(p.kind.elementwise for p in primitives)
    written = {view.buffer: view for member in members for view in member.written}
    shape = members[0].operands[-1].shape
    return all(
        member.kind.elementwise and view.shape == shape and written.get(view.buffer, view) == view
        for member in members
        for view in member.operands
    )


class Trapper(NamedTuple):
    """Legalises a body, with a check after each op.

    Attributes:
        numerics: Which traps are on, and what overflow gives.
        legalise: Makes instructions legal.
        unbounded: The same, but float16 overflows to infinity.
        as_written: The same, with IEEE 754's arithmetic throughout.
    """

    numerics: Numerics
    legalise: Legalise
    unbounded: Legalise
    as_written: Legalise

    def run(self, body: list[Instruction]) -> list[Instruction]:
        """The legal body. An op whose result is unused is dropped, so it never traps."""
        body, legal = prune(body), []
        lives = lifetimes(body)
        for _, group in itertools.groupby(enumerate(body), _op_key):
            run = dict(group)
            core = [at for at, i in run.items() if i.kind is not COPY and not _is_opaque(i)]
            if not core:
                legal += self.legalise(list(run.values()))
                continue
            first, last = core[0], core[-1]
            touched = {view.buffer for instruction in body[first : last + 1] for view in instruction.operands}
            born = {buffer for buffer in touched if buffer in lives and lives[buffer][0] >= first}
            dying = {buffer for buffer in touched if buffer in lives and lives[buffer][1] <= last}
            legal += self.legalise(body[min(run) : first])
            legal += self._checked(body[first : last + 1], body[last + 1 : max(run) + 1], born, dying)
        return legal

    def _checked(
        self, core: list[Instruction], tail: list[Instruction], born: set[Buffer], dying: set[Buffer]
    ) -> Iterator[Instruction]:
        """One op of the user's, the copies and probes that follow it, and its checks."""
        members = [instruction for instruction in core if not _is_opaque(instruction)]
        head, primitives = members[0], self.as_written(members)
        if head.origin.part_of:
            head = head._replace(origin=head.origin._replace(kind=head.origin.part_of))
        if _casts_to_integer(head) and "invalid" in self.numerics.traps:
            source, integer = head.operands[0], head.operands[1].dtype
            refuse = functools.partial(_refuse_cast, integer)
            yield from self._check(head, _MISFITS, [source], refuse, [source], integer=integer)
        written = dict.fromkeys(view for member in members for view in member.written)
        results = [view for view in written if _is_float(view) and view.buffer not in dying]
        is_expanded = head.kind.family is Family.CUSTOM and all(p.kind is not head.kind for p in primitives)
        if is_expanded or not results or not any(map(_computes, primitives)):
            yield from self.legalise(core + tail)
            return
        overwritten, where = {v.buffer for i in core + tail for v in i.written}, (head.origin, head.placement)
        inputs = _inputs(members, born)
        kept = {view: temporary(view.dtype, view.shape) for view in inputs if view.buffer in overwritten}
        yield from (copy_instruction(copy, view, *where) for view, copy in kept.items())
        sources = [kept.get(view, view) for view in inputs if _is_float(view)]
        judge = self._judge(members, primitives, sources + results)
        if judge.pointwise:
            sources = [source.broadcast(results[0].shape) for source in sources]

        def checks() -> Iterator[Instruction]:
            for result in results:
                flagged = [
                    result,
                    *(s for s in dict.fromkeys(sources) if judge.pointwise and not _is_finite_number(s)),
                ]
                yield from self._check(head, _OUTRANKS, flagged, judge, [result, *sources])

        is_half = any(view.dtype is dtypes.float16 for member in members for view in member.operands)
        has_trial = is_half and self.numerics.overflow != "infinity" and "overflow" in self.numerics.traps
        if has_trial:
            # The result would not show an overflow, so a trial comes first, in which it gives infinity.
            yield from self.unbounded(members)
            yield from checks()
            changed = {view.buffer for view in written}
            yield from (copy_instruction(v, copy, *where) for v, copy in kept.items() if v.buffer in changed)
        yield from self.legalise(core + tail)
        if (
            not has_trial or self.numerics.overflow == "nan"
        ):  # which also makes NaN of an infinity that it reads
            yield from checks()

    def _judge(self, members: list[Instruction], primitives: list[Instruction], views: list[View]) -> _Judge:
        op = members[0] if len(members) == 1 else None
        axis, fill = None, _FINITE
        if op is not None and op.kind.family in (Family.REDUCTION, Family.SOFTMAX) and op.operands[0].shape:
            are_alike = len({view.shape for view in op.operands[: len(op.names)]}) == 1
            axis = op.attributes.get("axis") if are_alike else None
        # An infinite setting of an update is a limit, not a value.
        for value in (v for member in members if not member.kind.writes for v in member.attributes.values()):
            if isinstance(value, float) and not math.isfinite(value):
                fill = max(fill, _NAN if math.isnan(value) else _INFINITE)
        pointwise = _is_pointwise(members, primitives, views)
        has_pole = any(primitive.kind in _POLES for primitive in primitives)
        is_matmul = op is not None and op.kind is ops.matmul.kind
        adds_up = any(member.kind.family in _SUMS for member in members)
        return _Judge(self.numerics.traps, is_matmul, adds_up, pointwise, axis, has_pole, fill)

    def _check(
        self,
        at: Instruction,
        test: OpKind,
        tested: list[View],
        handler: Callable[..., None],
        shown: list[View],
        **attributes: object,
    ) -> list[Instruction]:
        """Hand the `shown` views to a handler, if the test holds."""
        flag, where = temporary(dtypes.bool, ()), (at.origin, at.placement)
        names = ("t", *["sources"] * (len(tested) - 1))
        testing = Instruction(test, (*tested, flag), READ * len(tested) + WRITE, names, attributes, *where)
        operands, names = (*map(_span, shown), flag), (*["ts"] * len(shown), "when")
        attributes = {"handler": functools.partial(_with_views, handler, shown)}
        report = Instruction(call_host.kind, operands, READ * len(operands), names, attributes, *where)
        return self.as_written([testing, report])


def _inputs(members: Iterable[Instruction], born: set[Buffer]) -> list[View]:
    """What instructions read that they did not make themselves, in order."""
    inputs, made = [], set[View]()
    for member in members:
        for view, mode in zip(member.operands, member.modes, strict=True):
            if mode != WRITE and view.buffer not in born and made.isdisjoint((view, view.buffer.whole())):
                inputs.append(view)
        made.update(member.written)
    return inputs
