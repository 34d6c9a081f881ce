"""How a Program's float16 arithmetic rounds, overflows and traps. Every back end and the IPU model read this."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from popxl import dtypes
from popxl._ir import Family, Graph, SessionOptions
from popxl._ir.option_values import EngineOptions
from popxl.errors import CoreError
from popxl.ops.rounding import Overflow

# Of a float16 product that an importer made float32, which it would not have done under half partials.
WIDENED_TAG = "widened_product"

_OVERFLOWS: dict[str | None, Overflow] = {None: "infinity", "true": "nan", "false": "saturate"}


def _partials(name: str) -> dtypes.dtype:
    return dtypes.float16 if name.lower() == "half" else dtypes.float32


def _proportion(options: Mapping[str, str]) -> float | None:
    given = options.get("availableMemoryProportion")
    return None if given is None else float(given)


def _engine_options_of_environment() -> Mapping[str, str]:
    """Poplar lets this variable override a program's engine options."""
    text = os.environ.get("POPLAR_ENGINE_OPTIONS", "").strip() or "{}"
    try:
        given = json.loads(text).items()
        return EngineOptions({key: v if isinstance(v, str) else json.dumps(v) for key, v in given})
    except (ValueError, AttributeError) as error:
        raise ValueError(f"POPLAR_ENGINE_OPTIONS must be a JSON object of engine options: {error}") from None


@dataclass(frozen=True, kw_only=True)
class Numerics:
    """The settings that change values.

    Attributes:
        stochastic_rounding: Whether float16 results round up or down at random, with no bias.
        seed: Where the noise for that starts.
        overflow: What a float16 result beyond the largest number becomes.
        matmul_partials: What a float16 matmul adds up in, unless the op names a type.
        conv_partials: The same for a convolution.
        matmul_proportion: The memory proportion of a matmul that names none. Its plan decides how long a sum is.
        conv_proportion: The same for a convolution. None leaves it to the planner.
        traps: Which of `"invalid"`, `"divide"` and `"overflow"` stop a run.
    """

    stochastic_rounding: bool = False
    seed: int = 0
    overflow: Overflow = "infinity"
    matmul_partials: dtypes.dtype = dtypes.float32
    conv_partials: dtypes.dtype = dtypes.float32
    matmul_proportion: float | None = None
    conv_proportion: float | None = None
    traps: frozenset[str] = frozenset()

    @staticmethod
    def of(options: SessionOptions) -> Numerics:
        """What an Ir's options ask for."""
        engine = {**options.engineOptions, **_engine_options_of_environment()}
        matmul, conv = options.matmulOptions, options.convolutionOptions
        traps = {"invalid"} if engine.get("debug.floatPointOpException") == "true" else set()
        return Numerics(
            stochastic_rounding=options.enableStochasticRounding
            or engine.get("prng.enableStochasticRounding") == "true",
            seed=options.stochasticRoundingSeed or int(engine.get("prng.seed", 0)),
            overflow=_OVERFLOWS[engine.get("debug.nanOverflowMode")],
            matmul_partials=_partials(options.partialsTypeMatMuls or matmul.get("partialsType", "")),
            conv_partials=_partials(conv.get("partialsType", "")),
            matmul_proportion=_proportion(matmul),
            conv_proportion=_proportion(conv),
            traps=frozenset(
                ("invalid", "divide", "overflow") if options.enableFloatingPointChecks else traps
            ),
        )

    @property
    def changes_rounding(self) -> bool:
        """Whether a float16 result may differ from IEEE 754's."""
        return self.stochastic_rounding or self.overflow != "infinity"


def check_options_act(graphs: Iterable[Graph], numerics: Numerics) -> None:
    """Refuse the settings that could not be judged at their lines, and that this program would ignore."""
    partials = {Family.MATMUL: numerics.matmul_partials, Family.CONVOLUTION: numerics.conv_partials}
    halved = [family for family, dtype in partials.items() if dtype is dtypes.float16]
    for op in (op for graph in graphs if halved for op in graph.ops):
        if WIDENED_TAG in op.tags and op.family in halved:
            raise CoreError(
                f"half partials cannot act on {op}, which was imported before they were asked for. "
                "Set the options before the import, and give that Ir to from_onnx or from_torch as `ir`"
            )
