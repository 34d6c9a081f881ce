"""`popxl profile`."""

from __future__ import annotations

import argparse
import atexit
import itertools
import os
import sys
from pathlib import Path

from popxl._base.script import run_as_main
from popxl._base.source import user_line
from popxl._ir.tensor import skipped_values
from popxl.cli.oversize import WeightWatcher
from popxl.cli.reporting import Reporter, add_report_arguments
from popxl.hardware.chips import CHIPS, as_chip
from popxl.model.trips import TripCounts
from popxl.report.profile import Profile
from popxl.session import modelling
from popxl.session.recorder import Recorder

HELP = "run a script, and estimate each of its Sessions on IPUs"


def _trips(text: str) -> TripCounts:
    pairs = [item.rpartition("=") for item in text.split(",")]
    if not text.isdecimal() and not all(name and count.isdecimal() for name, _, count in pairs):
        raise argparse.ArgumentTypeError(f"needs a count, or pairs such as solve.py:12=150, not {text!r}")
    return int(text) if text.isdecimal() else {name: int(count) for name, _, count in pairs}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.usage = "%(prog)s [options] script.py [argument ...]"
    parser.add_argument("--chip", choices=CHIPS, help="the chip to model (default: each Session's own)")
    parser.add_argument(
        "--ranges", action="store_true", help="also measure float16's range in each Session's last run"
    )
    parser.add_argument(
        "--trips",
        type=_trips,
        metavar="N",
        help="the trips of each while loop, or FILE:LINE=N,... for some (default: those of each Session's last run)",
    )
    add_report_arguments(parser)
    # One list, because argparse would take a `--` that follows the script for its own.
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="script.py", help="and its arguments")


def run(arguments: argparse.Namespace) -> None:
    """Hand the process to the script. Each report is made with its Session, so no later failure can lose it."""
    argv = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not argv:
        sys.exit("popxl profile: name a script, as in `popxl profile train.py`")
    try:
        code = Path(argv[0]).read_bytes()
    except OSError as error:
        sys.exit(f"popxl profile: cannot read {argv[0]!r}: {error.strerror}")
    weights = WeightWatcher()
    observer = _Observer(Reporter(arguments), arguments.chip, arguments.trips, weights)
    skipped_values.watchers.append(weights)
    modelling.observers.append(observer)
    Recorder.counts_all = arguments.ranges
    atexit.register(observer.finish)
    run_as_main(code, argv)


class _Observer:
    """Reports on each Session of this process. A fault in a report never reaches the script."""

    def __init__(
        self, reporter: Reporter, chip: str | None, trips: TripCounts | None, weights: WeightWatcher
    ) -> None:
        self._trips = trips
        self._reporter, self._chip, self._weights = reporter, as_chip(chip) if chip else None, weights
        self._numbers, self._process = itertools.count(1), os.getpid()
        self._measuring: list[tuple[Profile, modelling.Modelled, str, int]] = []

    def __call__(self, modelled: modelling.Modelled) -> None:
        is_reported = os.getpid() == self._process and self._report(
            modelled
        )  # a fork would overwrite the files
        if self._weights.is_too_large:
            sys.exit(0 if is_reported else 1)
        self._weights.start_again()

    def _report(self, modelled: modelling.Modelled) -> bool:
        number = next(self._numbers)
        title = f"Session {number}, made at {user_line().short}"
        try:
            profile = self._profile(modelled)
            self._reporter.report(profile, title, number)
            if (modelled.counts or profile.loops or profile.compute_sets) and not self._weights.is_too_large:
                self._measuring.append((profile, modelled, title, number))
        except Exception as error:
            print(f"popxl profile: no report for {title}: {error}", file=sys.stderr)
            return False
        return True

    def _profile(self, modelled: modelling.Modelled) -> Profile:
        is_plain = self._chip is None and self._trips is None
        return modelled.profile if is_plain else modelled.profile_on(self._chip, self._trips)

    def finish(self) -> None:
        """Report again with what the runs have measured."""
        if os.getpid() != self._process:
            return
        for profile, modelled, title, number in self._measuring:
            try:
                if modelled.measured and (counted := self._profile(modelled)) != profile:
                    self._reporter.report(profile := counted, f"{title}, after its last run", number)
                if modelled.counts:
                    self._reporter.report(profile.with_ranges(modelled.counts.ranges()), title, number)
            except Exception as error:
                what = "ranges" if modelled.counts else "trips"
                print(f"popxl profile: no {what} for {title}: {error}", file=sys.stderr)
        if next(self._numbers) == 1:
            print("popxl profile: the script made no Session, so there is no report", file=sys.stderr)
