"""`popxl demo`."""

from __future__ import annotations

import argparse
import importlib.util
import sys

from popxl.cli.arguments import positive
from popxl.cli.reporting import Reporter, add_report_arguments

HELP = "train a digit classifier, pipelined over two simulated IPUs"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument(
        "--epochs", type=positive, default=40, help="passes over the data (default: %(default)s)"
    )
    add_report_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    """Train and report."""
    if importlib.util.find_spec("sklearn") is None:
        sys.exit(
            'popxl demo needs scikit-learn for its data. In the checkout, run: pip install ".[examples]"'
        )
    from popxl.examples import digits

    session = digits.main(arguments.epochs)
    Reporter(arguments).report(session.profile(), "One training step of the digit classifier")
