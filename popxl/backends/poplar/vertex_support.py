"""What a vertex can do."""

from __future__ import annotations

from popxl import dtypes, ops
from popxl._ir import Rule
from popxl.backends.poplar.expansions import EXPANSIONS
from popxl.backends.poplar.support import REFUSALS
from popxl.compiler.target import OpQuery, Unsupported
from popxl.dtype_sets import FLOAT8
from popxl.loop_ir.target import OPERATIONS, LoopTarget
from popxl.ops.casts import round_to_float8


class VertexTarget(LoopTarget):
    """The `kernel_backend` of the Poplar back end."""

    expanded_kinds = frozenset({ops.arange.kind})

    def __init__(self) -> None:
        super().__init__(lambda query: query.definition in OPERATIONS, dtypes.float32, has_vectors=False)

    def cost(self, query: OpQuery) -> float | Unsupported:
        """As for any printer, but only in the IPU's dtypes."""
        types = {spec.dtype for spec in query.specs}
        for refusal in REFUSALS:
            if refusal.kind is None and types & refusal.dtypes:
                return Unsupported(refusal.reason)
        if types & FLOAT8 and query.definition in (ops.cast.kind, round_to_float8.kind):
            return Unsupported("a vertex only moves float8. Convert it outside the map")
        return super().cost(query)

    def expansion(self, query: OpQuery) -> Rule | None:
        """The back end's own, which needs no float64."""
        return EXPANSIONS[query.definition]


VERTEX_TARGET = VertexTarget()
