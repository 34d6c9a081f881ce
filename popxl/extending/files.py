"""Writing files so that a full disk or a kill leaves the old ones whole."""

from popxl._base.durable import (
    PathLike,
    duplicate,
    locked,
    replace_file,
    replacing_file,
    replacing_files,
    staging,
    sync,
)

__all__ = [
    "PathLike",
    "duplicate",
    "locked",
    "replace_file",
    "replacing_file",
    "replacing_files",
    "staging",
    "sync",
]
