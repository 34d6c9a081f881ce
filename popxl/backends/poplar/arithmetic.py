"""Writes the calls that make the chip round, overflow and trap as the Program's Numerics say."""

from __future__ import annotations

from popxl import dtypes
from popxl.backends.poplar import cpp
from popxl.backends.poplar.writer import Writer


def write_arithmetic(w: Writer) -> None:
    """What each run starts with."""
    numerics, key = w.program.numerics, w.program.noise_key
    if numerics.traps or numerics.overflow != "infinity":
        traps = (name in numerics.traps for name in ("invalid", "divide", "overflow"))
        # The chip has no mode that gives infinity. A NaN, like an infinity, shows that something overflowed.
        flags = (*traps, numerics.stochastic_rounding, numerics.overflow != "saturate")
        behaviour = f"poplar::FloatingPointBehaviour({', '.join(cpp.literal(f, dtypes.bool) for f in flags)})"
        w.line(f'poplar::setFloatingPointBehaviour(m.top(), prog, {behaviour}, "floating point");')
    if key is not None:
        w.debug = '"stochastic rounding"'
        word = w.tensor(key.whole(), (1,))
        w.line("// All replicas get the same seed, so that equal weights stay equal.")
        w.line("poprand::addCodelets(m.top());")
        seed = w.local("seed", f"fresh({w.graph}, {word}.broadcast(2, 0), prog, {w.debug})")
        w.line(f"poprand::setSeed(m.top(), {seed}, 0, prog, {w.debug});")
        w.line("// The next run gets new noise even if the host writes no key.")
        w.line(f"popops::mapInPlace({w.graph}, Add(_1, Const(1u)), {{{word}}}, prog, {w.debug});")
    if numerics.stochastic_rounding:
        w.line('poplar::setStochasticRounding(m.top(), prog, true, "stochastic rounding");')
