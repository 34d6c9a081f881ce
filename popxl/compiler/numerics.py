"""How a Program's float16 arithmetic rounds, overflows and traps. Every back end and the IPU model read this."""

from __future__ import annotations

from dataclasses import dataclass

from popxl import dtypes
from popxl._ir import SessionOptions
from popxl.ops.rounding import Overflow

_OVERFLOWS: dict[str | None, Overflow] = {None: "infinity", "true": "nan", "false": "saturate"}


@dataclass(frozen=True, kw_only=True)
class Numerics:
    """The settings that change values.

    Attributes:
        stochastic_rounding: Whether float16 results round up or down at random, with no bias.
        seed: Where the noise for that starts.
        overflow: What a float16 result beyond the largest number becomes.
        matmul_partials: What a float16 matmul adds up in, unless the op names a type.
        conv_partials: The same for a convolution.
        traps: Which of `"invalid"`, `"divide"` and `"overflow"` stop a run.
    """

    stochastic_rounding: bool = False
    seed: int = 0
    overflow: Overflow = "infinity"
    matmul_partials: dtypes.dtype = dtypes.float32
    conv_partials: dtypes.dtype = dtypes.float32
    traps: frozenset[str] = frozenset()

    @staticmethod
    def of(options: SessionOptions) -> Numerics:
        """What an Ir's options ask for."""
        return Numerics(
            stochastic_rounding=options.enableStochasticRounding,
            seed=options.stochasticRoundingSeed,
            overflow=_OVERFLOWS[options.engineOptions.get("debug.nanOverflowMode")],
            matmul_partials=dtypes.float16 if options.partialsTypeMatMuls == "half" else dtypes.float32,
            traps=frozenset(("invalid", "divide", "overflow") if options.enableFloatingPointChecks else ()),
        )

    @property
    def changes_rounding(self) -> bool:
        """Whether a float16 result may differ from IEEE 754's."""
        return self.stochastic_rounding or self.overflow != "infinity"
