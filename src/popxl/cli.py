"""The `popxl` command."""

from __future__ import annotations

import argparse
import importlib.util
import sys
from collections.abc import Sequence


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def _demo(arguments: argparse.Namespace) -> None:
    if importlib.util.find_spec("sklearn") is None:
        sys.exit(
            'popxl demo needs scikit-learn for its data. In the checkout, run: pip install ".[examples]"'
        )
    from popxl.examples import digits

    digits.main(arguments.epochs)


def main(argv: Sequence[str] | None = None) -> None:
    """Run a subcommand."""
    parser = argparse.ArgumentParser(prog="popxl", description="An independent implementation of PopXL.")
    commands = parser.add_subparsers(required=True, metavar="command")
    demo = commands.add_parser("demo", help="train a digit classifier, pipelined over two simulated IPUs")
    demo.add_argument(
        "--epochs", type=_positive, default=40, help="passes over the data (default: %(default)s)"
    )
    demo.set_defaults(run=_demo)
    arguments = parser.parse_args(argv)
    arguments.run(arguments)
