"""Settings of a compilation."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from popxl.compiler.target import Backend

OPTIMISATIONS = (
    "prune",
    "forward_copies",
    "coalesce_copies",
    "inline",
    "loop_rows",
    "gather_products",
    "narrow_broadcasts",
    "attention",
    "channels_last",
    "recompute",
    "fuse",
    "schedule",
    "epilogues",
    "pack_once",
    "borrow_inputs",
    "keep_weights",
    "share_weights",
    "reuse_memory",
    "jit",
)


@dataclass(frozen=True, kw_only=True)
class CompilationOptions:
    """How to compile. No setting changes a result, beyond the order in which a sum's terms are added.

    Attributes:
        backend: What to compile for. A Session fills in its device's.
        disabled: Names from `OPTIMISATIONS` to switch off, to isolate a fault.
        verify_passes: Check the Program after every pass, and name the pass that broke it.
    """

    backend: Backend | None = None
    disabled: Iterable[str] = ()
    verify_passes: bool = False

    def __post_init__(self) -> None:
        names = frozenset([self.disabled] if isinstance(self.disabled, str) else self.disabled)
        if unknown := names.difference(OPTIMISATIONS):
            raise ValueError(
                f"cannot disable {sorted(unknown)}: the optimisations are {', '.join(OPTIMISATIONS)}"
            )
        object.__setattr__(self, "disabled", names)

    def enables(self, optimisation: str) -> bool:
        """Whether an optimisation is on."""
        return optimisation not in self.disabled
