"""PopART's logger, on Python's `popxl` logger."""

from __future__ import annotations

import logging

from popxl.extending import set_log_level


class Logger:
    """Logs under PopART's level names."""

    def __init__(self, target: logging.Logger) -> None:
        self._target = target

    def setLevel(self, level: str) -> None:
        """One of TRACE, DEBUG, INFO, WARN, ERR, CRITICAL and OFF."""
        set_log_level(level, self._target)

    def debug(self, message: str) -> None:
        """Log at DEBUG."""
        self._target.debug("%s", message)

    def info(self, message: str) -> None:
        """Log at INFO."""
        self._target.info("%s", message)

    def warn(self, message: str) -> None:
        """Log at WARN."""
        self._target.warning("%s", message)

    def error(self, message: str) -> None:
        """Log at ERR."""
        self._target.error("%s", message)

    def critical(self, message: str) -> None:
        """Log at CRITICAL."""
        self._target.critical("%s", message)


def getLogger(name: str = "all") -> Logger:
    """The logger of one module, or of all."""
    return Logger(logging.getLogger("popxl" if name == "all" else f"popxl.{name}"))
