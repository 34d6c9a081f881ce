"""The environment variables that override what the engine finds for itself."""

from __future__ import annotations

import os

try:  # the first import of the engine
    import _popxl_engine
except ImportError as error:
    raise ImportError(
        "popxl's native engine cannot be loaded. In the checkout, build it with: pip install ."
    ) from error

_MAX_THREADS = 1024


def configure_engine() -> None:
    """Apply POPXL_ISA and POPXL_NUM_THREADS. Raises ValueError for a value that the engine cannot use."""
    if isa := os.environ.get("POPXL_ISA", "").strip().lower():
        if isa not in _popxl_engine.supported_isas():
            raise ValueError(
                f"POPXL_ISA is {isa!r}, but this processor runs only {', '.join(_popxl_engine.supported_isas())}"
            )
        _popxl_engine.set_active_isa(isa)
    if threads := os.environ.get("POPXL_NUM_THREADS", "").strip():
        if not threads.isdecimal() or not 1 <= int(threads) <= _MAX_THREADS:
            raise ValueError(f"POPXL_NUM_THREADS is {threads!r}, but must be from 1 to {_MAX_THREADS}")
        _popxl_engine.set_thread_count(int(threads))
