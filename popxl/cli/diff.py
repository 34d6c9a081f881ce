"""`popxl diff`."""

from __future__ import annotations

import argparse
import os
import sys

from popxl.cli.reporting import Printer, new_file
from popxl.report.profile import Profile

HELP = "show what changed between two saved profiles"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("before", metavar="a.json", help="a file from `popxl profile --json` or Profile.save")
    parser.add_argument("after", metavar="b.json", help="the profile to compare with it")
    parser.add_argument(
        "-o", "--output", type=new_file, metavar="FILE", help="also write the changes as a page"
    )


def _loaded(path: str) -> Profile:
    try:
        return Profile.load(path)
    except OSError as error:
        sys.exit(f"popxl diff: cannot read {path!r}: {error.strerror}")
    except ValueError as error:
        sys.exit(f"popxl diff: {error}")


def run(arguments: argparse.Namespace) -> None:
    """Print the comparison. The status is 0 whether or not anything changed."""
    paths, page = (arguments.before, arguments.after), arguments.output
    comparison = _loaded(paths[0]).compare(_loaded(paths[1]), labels=paths)
    if page and page.exists() and any(os.path.samefile(page, path) for path in paths):
        sys.exit(f"popxl diff: the page would overwrite the profile {str(page)!r}")
    if page:
        try:
            comparison.save_html(page)
        except OSError as error:
            sys.exit(f"popxl diff: cannot write {str(page)!r}: {error.strerror}")
    with Printer().printing() as console:
        console.print(comparison)
        if page:
            console.print(f"\nPage: {page}", soft_wrap=True)
