"""Arguments that the commands share."""

from __future__ import annotations

import argparse
import sys


def positive(text: str) -> int:
    """A whole number from 1 up."""
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def add_script_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare a script, which gets everything that follows its name."""
    parser.usage = "%(prog)s [options] script.py [argument ...]"
    # One list, because argparse would take a `--` that follows the script for its own.
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="script.py", help="and its arguments")
    parser.set_defaults(prog=parser.prog)


def script_argv(arguments: argparse.Namespace) -> list[str]:
    """The script and its arguments. The process exits if none was named."""
    argv: list[str] = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not argv:
        sys.exit(f"{arguments.prog}: name a script, as in `{arguments.prog} train.py`")
    return argv
