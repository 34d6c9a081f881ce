"""The `popxl` command. Each subcommand is a module with `HELP`, `add_arguments(parser)` and `run(arguments)`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from popxl._base.version import __version__
from popxl.cli import demo, diff, info, profile, run

_COMMANDS = {"demo": demo, "diff": diff, "info": info, "profile": profile, "run": run}


def main(argv: Sequence[str] | None = None) -> None:
    """Run a subcommand."""
    parser = argparse.ArgumentParser(prog="popxl", description="An independent implementation of PopXL.")
    parser.add_argument("--version", action="version", version=f"popxl {__version__}")
    commands = parser.add_subparsers(required=True, title="commands")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.HELP, description=module.HELP)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    arguments.run(arguments)
