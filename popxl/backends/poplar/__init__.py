"""The back end that writes C++ for Graphcore's Poplar SDK. `docs/poplar.md` says how far it has been checked."""

from __future__ import annotations

from popxl._ir import Rule
from popxl.backends.poplar.expansions import EXPANSIONS
from popxl.backends.poplar.expansions.float8 import is_beyond_poplin
from popxl.backends.poplar.sdk import Sdk
from popxl.backends.poplar.support import cost_of, refusal_of
from popxl.backends.poplar.vertex_support import VERTEX_TARGET
from popxl.compiler import CompilationOptions, Program
from popxl.compiler.target import Backend, Executable, OpQuery, Unsupported
from popxl.errors import DeviceError


class PoplarBackend(Backend):
    """Generates a C++ project, builds it against the enabled SDK, and drives IPUs through it.

    Only `load` needs the SDK.
    """

    name = "poplar"
    has_chip_arithmetic = runs_while_loops = True
    expanded_kinds = frozenset(EXPANSIONS)
    kernel_backend = VERTEX_TARGET

    def cost(self, query: OpQuery) -> float | Unsupported:
        """The number of elements that the op touches, if Poplar, PopLibs or GCL takes it whole."""
        return cost_of(query)

    def expansion(self, query: OpQuery) -> Rule | None:
        """A primitive as a function of the calls that PopLibs has."""
        return None if refusal_of(query) or is_beyond_poplin(query) else EXPANSIONS[query.definition]

    def load(self, program: Program, options: CompilationOptions) -> Executable:
        """Build the Program's library, or find it in the cache, and have Poplar compile the graph."""
        # Most programs never come here, so `import popxl` leaves these out.
        from popxl.backends.poplar.executable import PoplarExecutable
        from popxl.backends.poplar.project import generate

        sdk = Sdk.enabled()
        if sdk is None:
            raise DeviceError(
                "no Poplar SDK is enabled: source its `enable` script, which sets POPLAR_SDK_ENABLED"
            )
        return PoplarExecutable(generate(program, options, polls=True), program, sdk)
