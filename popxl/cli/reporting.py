"""The options and the output that `popxl demo`, `diff` and `profile` share."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from popxl.report.profile import Profile

if TYPE_CHECKING:
    from rich.console import Console


def new_file(text: str) -> Path:
    """A path that can be written. It is absolute, since a script may change the directory."""
    path = Path(text).absolute()
    try:
        path.stat()  # from Python 3.14, `exists` hides every error, such as a name that is too long
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot write {text!r}: {error.strerror}") from None
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is a folder: name a file")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {str(path.parent)!r}")
    if path.suffix == ".py":
        raise argparse.ArgumentTypeError(f"needs a file to write, and will not overwrite the script {text!r}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"no permission to write {str(path)!r}")
    return path


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare where the files go."""
    parser.add_argument(
        "-o",
        "--output",
        type=new_file,
        default="popxl_report.html",
        metavar="FILE",
        help="the HTML report (default: %(default)s)",
    )
    parser.add_argument("--trace", type=new_file, metavar="FILE", help="also write a trace for Perfetto")
    parser.add_argument(
        "--json", type=new_file, metavar="FILE", help="also write all the figures as JSON, for `popxl diff`"
    )


class Printer:
    """Prints to the standard output as it is now, whatever replaces it later and whatever its encoding lacks."""

    def __init__(self) -> None:
        from rich.console import Console  # the other commands start faster without it

        self._console = Console(file=sys.stdout, markup=False, emoji=False, highlight=False)

    @contextmanager
    def printing(self) -> Iterator[Console]:
        """Yields a console, whose text is written when the block ends."""
        console = self._console
        with console.capture() as captured:
            yield console
        text = captured.get().encode(console.encoding, "backslashreplace").decode(console.encoding)
        print(text, end="", file=console.file, flush=True)


class Reporter:
    """Writes the chosen files, and prints summaries."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        paths = [path.resolve() for path in (arguments.output, arguments.trace, arguments.json) if path]
        if len(set(paths)) < len(paths):
            sys.exit("popxl: the report, the trace and the figures each need a file of their own")
        self._arguments, self._printer = arguments, Printer()

    def report(self, profile: Profile, title: str, number: int = 1) -> None:
        """From the second report on, the files have its number in their names. Ranges print in the summary's place."""
        writers: list[tuple[str, Path | None, Callable[[Path], object]]] = [
            ("Report", self._arguments.output, lambda path: profile.save_html(path, title)),
            ("Trace", self._arguments.trace, profile.save_trace),
            ("Figures", self._arguments.json, profile.save),
        ]
        written = []
        for label, path, write in writers:
            if path is not None:
                path = path if number == 1 else path.with_stem(f"{path.stem}_{number}")
                write(path)
                written.append(f"{label}: {path}")
        with self._printer.printing() as console:
            console.print(f"\n{title}", style="bold underline")
            console.print(
                profile.ranges.table() if profile.ranges else profile,
                "",
                sep="\n",
                soft_wrap=bool(profile.ranges),
            )
            console.print(*written, "", sep="\n", soft_wrap=True)
