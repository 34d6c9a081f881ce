"""`popxl info`."""

from __future__ import annotations

import argparse

import _popxl_engine

from popxl.backends.poplar.sdk import Sdk
from popxl.cli.run import find_mpirun
from popxl.distributed.job import library_name, load_mpi

HELP = "show the instruction set, threads, Poplar SDK and MPI that were found"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no options."""


def _sdk() -> str:
    sdk = Sdk.enabled()
    if sdk is None:
        return 'none enabled, so "ipu_hw" runs on the IPU model'
    return str(sdk.root) if sdk.is_present else f"POPLAR_SDK_ENABLED is {sdk.root}, which holds no Poplar"


def _mpi() -> str:
    try:
        library = library_name(load_mpi(initialize=False))
    except ImportError as error:
        return f"not found: {error}"
    return f"{library}, started by {find_mpirun() or 'no mpirun that was found'}"


def run(arguments: argparse.Namespace) -> None:
    """Print a line for each."""
    facts = {
        "Instruction set": f"{_popxl_engine.active_isa()} (of {', '.join(_popxl_engine.supported_isas())})",
        "Threads": _popxl_engine.thread_count(),
        "Poplar SDK": _sdk(),
        "MPI": _mpi(),
    }
    for name, value in facts.items():
        print(f"{name + ':':17}{value}")
