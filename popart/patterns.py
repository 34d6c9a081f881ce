"""PopART's switches for graph rewrites. popxl's compiler chooses its own, so they change no program."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

from popart.enums import PatternsLevel
from popxl.errors import CoreError
from popxl.extending import user_line

_MANDATORY = """
    Atan2Arg0GradOp Atan2Arg1GradOp CosGradOp CoshOp DivArg0GradOp DivArg1GradOp
    ExpGradOp Expm1GradOp FmodArg0GradOp Log1pGradOp LogGradOp MatMulLhsGradOp MatMulOp MatMulRhsGradOp
    MulArgGradOp PowArg0GradOp PowArg1GradOp RandomNormalLikeOpPattern
    RandomUniformLikeOpPattern ReciprocalGradOp SinGradOp SqrtGradOp SubtractArg1GradOp TanToSinOverCos
    ZerosLikeOpPattern
"""
_USUAL = """
    ConvDataGrad GemmDecomposition InPlace LSTMOp LogSoftmaxOp NlllWithSoftmaxGradDirect OpToReshape PadSum
    PostNRepl PreUniRepl SoftmaxGradDirect SparseAccumulate SplitGradOpToConcat SplitOp SumToAdd
    ViewSimplifyPattern DecomposeBinaryConstScalar NegativeOneScale OpToIdentity UpsampleToResize
"""
_OPTIONAL = "InitAccumulate SplitGather TiedGather TiedGatherAccumulate UpdateInplacePrioritiesForIpu"

_LEVELS = {
    PatternsLevel.NoPatterns: frozenset[str](),
    PatternsLevel.Minimal: frozenset(_MANDATORY.split()),
    PatternsLevel.Default: frozenset((_MANDATORY + _USUAL).split()),
    PatternsLevel.All: frozenset((_MANDATORY + _USUAL + _OPTIONAL).split()),
}
_KNOWN = _LEVELS[PatternsLevel.All]
# The properties that are not spelt as their patterns are.
_ALIASES = {
    "SoftMaxGradDirect": "SoftmaxGradDirect",
    "NlllWithSoftMaxGradDirect": "NlllWithSoftmaxGradDirect",
}


class Patterns:
    """A set of enabled patterns, from a level or a list of names. Each is also a bool property, as `InPlace`."""

    __slots__ = ("_asserts", "_enabled")

    def __init__(self, level: PatternsLevel | Iterable[str] = PatternsLevel.Default) -> None:
        if isinstance(level, str):
            raise TypeError(f"Patterns takes a PatternsLevel or a list of names: use [{level!r}]")
        self._asserts = True
        self._enabled: set[str] = set()
        for name in _LEVELS[level] if isinstance(level, PatternsLevel) else level:
            self.enablePattern(name, True)

    def enablePattern(self, name: str, enable: bool) -> Patterns:
        """Switch one pattern, and return this object. A name that is not known only warns."""
        if (name := _ALIASES.get(name, name)) not in _KNOWN:
            warnings.warn_explicit(f"popxl knows no pattern named {name!r}", RuntimeWarning, *user_line())
        (self._enabled.add if enable else self._enabled.discard)(name)
        return self

    def isPatternEnabled(self, name: str) -> bool:
        """Whether a pattern is on."""
        return _ALIASES.get(name, name) in self._enabled

    def enableRuntimeAsserts(self, enable: bool) -> Patterns:
        """Say whether a session insists on the mandatory patterns, and return this object."""
        self._asserts = bool(enable)
        return self

    def check(self) -> None:
        """Refuse the sets that PopART refuses."""
        missing = sorted(_LEVELS[PatternsLevel.Minimal] - self._enabled)
        if missing and self._asserts:
            raise CoreError(
                f"the pattern {missing[0]} is mandatory, and must be enabled. To do without it, call "
                "enableRuntimeAsserts(False) on the Patterns"
            )

    def __repr__(self) -> str:
        return f"Patterns({sorted(self._enabled)})"


def _switch(name: str) -> property:
    def write(patterns: Patterns, enable: bool) -> None:
        patterns.enablePattern(name, enable)

    return property(lambda patterns: patterns.isPatternEnabled(name), write, doc=f"Whether {name} is on.")


for _name in (*_KNOWN, *_ALIASES):
    setattr(Patterns, _name, _switch(_name))
