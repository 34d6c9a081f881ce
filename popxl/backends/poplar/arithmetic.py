"""Writes the calls that make the chip round, overflow and trap as the Program's Numerics say.

Each stochastic rounding steps its tile's generator. All replicas get one seed, so equal weights stay equal for as
long as the replicas do the same work. Wherever they may not have, they are seeded alike again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from popxl import dtypes
from popxl.backends.poplar import cpp
from popxl.backends.poplar.library_ops import draw, masked, multi_update_
from popxl.backends.poplar.writer import Writer
from popxl.compiler import Instruction
from popxl.compiler.kernels import instructions_under
from popxl.compiler.rounding import hashed
from popxl.ops.tiles import COMPUTE_SET

_DRAWS = (draw.kind, masked.kind)
_MULTIPLIER = 0x915F77F5
_DEBUG = '"stochastic rounding"'


def _on_chips(w: Writer, statement: str) -> None:
    """Poplar's IPU Model and CPU device have neither the modes nor the seeds."""
    w.line(f"if (m.isChip()) {statement};")


def _set_stochastic_rounding(w: Writer, is_on: bool) -> None:
    if w.program.numerics.stochastic_rounding:
        _on_chips(
            w, f"poplar::setStochasticRounding(m.top(), prog, {cpp.literal(is_on, dtypes.bool)}, {_DEBUG})"
        )


def _key(w: Writer) -> str:
    assert w.program.noise_key is not None
    return w.tensor(w.program.noise_key.whole(), (1,))


def write_random_codelets(w: Writer, instructions: Iterable[Instruction]) -> None:
    """What must come before any use of poprand."""
    if w.program.noise_key is not None or any(instruction.kind in _DRAWS for instruction in instructions):
        w.headers.add("random.h")
        w.line("poprand::addCodelets(m.top());")


def write_arithmetic(w: Writer) -> None:
    """What each run starts with."""
    numerics = w.program.numerics
    traps = (name in numerics.traps for name in ("invalid", "divide", "overflow"))
    # The chip has no mode that gives infinity. A NaN, like an infinity, shows that something overflowed.
    flags = (*traps, numerics.stochastic_rounding, numerics.overflow != "saturate")
    behaviour = f"poplar::FloatingPointBehaviour({', '.join(cpp.literal(f, dtypes.bool) for f in flags)})"
    _on_chips(w, f'poplar::setFloatingPointBehaviour(m.top(), prog, {behaviour}, "floating point")')
    if w.program.noise_key is not None:
        w.debug = _DEBUG
        key = _key(w)
        w.line("// All replicas get the same seed, so that equal weights stay equal.")
        _on_chips(w, f"seedTiles(m.top(), {key}, prog, {_DEBUG})")
        w.line("// The next run gets new noise even if the host writes no key.")
        w.line(f"popops::mapInPlace(m.top(), Add(_1, Const(1u)), {{{key}}}, prog, {_DEBUG}, kStepwise);")
    _set_stochastic_rounding(w, True)


@contextlib.contextmanager
def rounding_to_nearest(w: Writer) -> Iterator[None]:
    """The calls that are written inside do not round at random."""
    _set_stochastic_rounding(w, False)
    yield
    _set_stochastic_rounding(w, True)


def _parts_replicas(instruction: Instruction) -> bool:
    """Whether the number of roundings depends on the replica: on its branch, its indices or its rank."""
    given = instruction.attributes
    adds = (
        given["combine"] == "sum"
        if instruction.kind is multi_update_.kind
        else "op" in given and "group" in given
    )
    if instruction.kind is COMPUTE_SET:
        inner = instructions_under(given["function"])
        return any(view.dtype is dtypes.float16 for i in inner for view in i.written)
    return instruction.has_condition or (adds and instruction.operands[0].dtype is dtypes.float16)


@contextlib.contextmanager
def keeping_noise_in_step(w: Writer, instruction: Instruction) -> Iterator[None]:
    """Seed the tiles again after the instruction written inside, if it may leave their generators apart."""
    if w.program.noise_key is None or not (
        instruction.kind in _DRAWS or (w.program.replicas > 1 and _parts_replicas(instruction))
    ):
        yield
        return
    key = _key(w)
    # It comes from the key as it is now, since a branch may step that any number of times.
    step = f"Add(Mul(_1, Const({_MULTIPLIER}u)), Const({hashed(len(w.parts), len(w.parts[-1].lines)) | 1}u))"
    following = w.local("key", f"popops::map(m.top(), {step}, {{{key}}}, prog, {_DEBUG}, kStepwise)")
    yield
    w.copy(following, key)
    _on_chips(w, f"seedTiles(m.top(), {key}, prog, {_DEBUG})")
