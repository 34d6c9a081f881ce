"""The `popxl` logger, set up from POPART_LOG_LEVEL and POPART_LOG_DEST."""

from __future__ import annotations

import logging
import os
import sys

LEVELS = {
    "TRACE": 5,
    "DEBUG": logging.DEBUG,
    "INFO": logging.INFO,
    "WARN": logging.WARNING,
    "ERR": logging.ERROR,
    "CRITICAL": logging.CRITICAL,
    "OFF": logging.CRITICAL + 1,
}

logger = logging.getLogger("popxl")


def set_level(name: str, target: logging.Logger = logger) -> None:
    """Set a level by PopART's name for it, and make sure that what it lets through is shown."""
    if name.upper() not in LEVELS:
        raise ValueError(f"a log level must be one of {', '.join(LEVELS)}, not {name!r}")
    target.setLevel(LEVELS[name.upper()])
    if not logger.hasHandlers():
        _send_to("stderr")


def _send_to(destination: str) -> None:
    streams = {"stderr": sys.stderr, "stdout": sys.stdout}
    is_stream = destination in streams
    handler = (
        logging.StreamHandler(streams[destination])
        if is_stream
        else logging.FileHandler(destination, delay=True)
    )
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s %(levelname)s: %(message)s"))
    logger.addHandler(handler)


def configure_from_environment() -> None:
    """Apply the two variables, if they are set. Otherwise logging is left to the application."""
    if destination := os.environ.get("POPART_LOG_DEST"):
        _send_to(destination)
        logger.propagate = False
    if level := os.environ.get("POPART_LOG_LEVEL"):
        try:
            set_level(level)
        except ValueError as error:
            logger.warning("POPART_LOG_LEVEL is ignored: %s", error)
