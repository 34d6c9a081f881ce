"""Writes a program out as a CMake project for the Poplar SDK."""

from __future__ import annotations

import os
from pathlib import Path

from popxl import compiler
from popxl._ir import Ir
from popxl.backends import PoplarBackend
from popxl.session.weights import Weights


def export_poplar(ir: Ir, directory: str | os.PathLike[str]) -> Path:
    """Write the C++ that `"ipu_hw"` would build, as a CMake project, and return its directory. It needs no SDK.

    The variables' host copies and the constants go to files under `data/`. The directory must be new, empty or
    an earlier export, whose generated files are replaced once all the new ones are on the disk.

    Raises:
        UnsupportedOpError: The Poplar back end refuses an op. Nothing is written then.
        FileExistsError: The directory holds something else.
    """
    from popxl.backends.poplar.export import write_project  # `import popxl` leaves the generator out

    if not isinstance(ir, Ir):
        raise TypeError(f"export_poplar needs an Ir, not {type(ir).__name__}")
    folder = Path(directory)
    options = compiler.CompilationOptions(backend=PoplarBackend())
    program = compiler.compile(ir, options)
    write_project(folder, program, options, ir.num_host_transfers, Weights(ir, program).send)
    return folder
