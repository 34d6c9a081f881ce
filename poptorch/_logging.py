"""The `poptorch::python` logger, which writes to standard error."""

from __future__ import annotations

import logging
import os
import sys

__all__ = ["setLogLevel"]

_LEVELS: dict[str | int, int] = {
    **dict.fromkeys(("TRACE", "TRACE_ALL", 0), 5),
    **dict.fromkeys(("DEBUG", "DEBUG_IR", 1), logging.DEBUG),
    **dict.fromkeys(("INFO", 2), logging.INFO),
    **dict.fromkeys(("WARN", 3), logging.WARNING),
    **dict.fromkeys(("ERR", 4), logging.ERROR),
    **dict.fromkeys(("OFF", 6), logging.CRITICAL + 1),
}
_NAMES = [name for name in _LEVELS if isinstance(name, str)]

logger = logging.getLogger("poptorch::python")


class _StandardError(logging.Handler):
    """Writes to whatever `sys.stderr` is by then, unless the application's own handler is about to."""

    def emit(self, record: logging.LogRecord) -> None:
        others = logging.root.handlers if logger.propagate else ()
        if any(getattr(h, "stream", None) is sys.stderr and h.level <= record.levelno for h in others):
            return
        try:
            print(f"[{record.name}] [{record.levelname.lower()}] {self.format(record)}", file=sys.stderr)
        except Exception:
            self.handleError(record)


def setLogLevel(level: str | int) -> None:
    """Choose what is logged: `TRACE`, `DEBUG`, `INFO`, `WARN`, `ERR` or `OFF`, or 0 to 4 and 6 for them."""
    if not isinstance(level, str | int) or level not in _LEVELS:
        raise ValueError(f"a log level must be one of {', '.join(_NAMES)}, 0 to 4 or 6, not {level!r}")
    logger.setLevel(_LEVELS[level])


def setPopartLogLevel(level: str) -> None:
    """Check a level's name. PopART has no part in a run, so there is nothing to set."""
    if level not in _NAMES:
        raise ValueError(f"a log level must be one of {', '.join(_NAMES)}, not {level!r}")


def _configure() -> None:
    logger.addHandler(_StandardError())
    setLogLevel("WARN")
    if level := os.environ.get("POPTORCH_LOG_LEVEL"):
        try:
            setLogLevel(int(level) if level.isdecimal() else level.upper())
        except ValueError as error:
            logger.warning("POPTORCH_LOG_LEVEL is ignored: %s", error)


_configure()
