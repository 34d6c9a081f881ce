"""How close the IPU model comes to published figures, and how long an estimate takes.

Run `python -m benchmarks.ipu_model --models measurements.csv`. Without the file it leaves out the single ops. It fails
if a target is missed.
"""

from __future__ import annotations

import argparse
import csv
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import popxl
from benchmarks.ipu import bert, rows

# The most that the median error may be.
TARGETS = {
    ("sim_matmul", "cycles"): 0.15,
    ("sim_fc_train", "cycles"): 0.25,
    ("sim_conv_train", "cycles"): 0.30,
    ("hw_matmul", "cycles"): 0.25,
}
MEMORY_TARGET = 0.20  # in every group
THROUGHPUT_TARGET = 0.10  # for each whole model
TARGET_SECONDS = 5
COLUMNS = ("group", "operation", "chip", "shape", "dtype", "partials", "cycles", "total_memory_bytes")


def read(path: Path) -> list[rows.Row]:
    """The rows of a measurements file."""
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            reader = csv.DictReader(file)
            missing = [column for column in COLUMNS if column not in (reader.fieldnames or ())]
            table: list[rows.Row] = [defaultdict(str, row) for row in reader]
    except (OSError, UnicodeError) as error:
        sys.exit(f"cannot read {path}: {error}")
    if missing:
        sys.exit(f"{path} lacks the columns {', '.join(missing)}")
    return table


def median_error(ratios: Sequence[float]) -> str:
    """The median distance from 1, as a percentage."""
    return f"{statistics.median(abs(ratio - 1) for ratio in ratios):.1%}" if ratios else ""


def compare(table: list[rows.Row], each_row: bool) -> bool:
    """Print the error of each group, and return whether all targets are met."""
    ratios: dict[tuple[str, str], list[float]] = defaultdict(list)
    skipped = Counter[str]()
    for row in table:
        estimate = rows.estimated(row)
        if estimate is None:
            skipped[row["group"]] += 1
            continue
        figures = zip(rows.Figures._fields, estimate, rows.published(row), strict=True)
        found = {name: ours / theirs for name, ours, theirs in figures if ours and theirs}
        for name, ratio in found.items():
            ratios[row["group"], name].append(ratio)
        if each_row:
            print(f"{row['id']:48}", *(f"{name} x{ratio:.2f}" for name, ratio in found.items()))
    layout = "{:20}{:8}{:>5}{:>14}{:>10}{:>11}{:>18}  {}"
    print(
        layout.format(
            "group", "figure", "rows", "median error", "odd rows", "even rows", "ours / published", "target"
        )
    )
    all_met = True
    for key, values in sorted(ratios.items()):
        verdict = ""
        if target := MEMORY_TARGET if key[1] == "memory" else TARGETS.get(key):
            met = statistics.median(abs(ratio - 1) for ratio in values) <= target
            verdict, all_met = f"{target:.0%} {'met' if met else 'MISSED'}", all_met and met
        errors = map(median_error, (values, values[::2], values[1::2]))
        print(layout.format(*key, len(values), *errors, f"{min(values):.2f} to {max(values):.2f}", verdict))
    if skipped:
        print("Not usable:", ", ".join(f"{count} of {group}" for group, count in skipped.items()))
    return all_met


def compare_whole_models() -> bool:
    """Print each published run's estimated throughput and memory, and return whether all are on target."""
    from benchmarks.ipu import pretraining  # only this part needs PyTorch

    all_met = True
    for run in pretraining.RUNS:
        profile = pretraining.compiled(run).profile("bow")
        rate = run.sequences / profile.seconds
        met = abs(rate / run.published - 1) <= THROUGHPUT_TARGET and profile.fits
        fullest = ", ".join(f"{ipu.max_tile_bytes / profile.chip.tile_bytes:.0%}" for ipu in profile.ipus)
        print(
            f"{run.name} pre-training: {rate:,.0f} sequences/s, x{rate / run.published:.2f} the published "
            f"{run.published:,}. Fullest tiles {fullest}. "
            f"Target {THROUGHPUT_TARGET:.0%} and a fit {'met' if met else 'MISSED'}"
        )
        all_met = all_met and met
    return all_met


def time_bert() -> bool:
    """Print how long the estimate of a BERT-Large training step takes, and return whether that is on target."""
    ir = bert.training(bert.Size(layers=24, width=1024, batch=2, sequence=128), ipus=4, micro_batches=16)
    start = time.perf_counter()
    profile = popxl.estimate(ir)
    seconds = time.perf_counter() - start
    met = seconds < TARGET_SECONDS
    print(
        f"BERT-Large training step on 4 IPUs ({sum(len(graph.ops) for graph in ir.graphs):,} ops, "
        f"{profile.cycles:,} cycles): estimated in {seconds:.2f} s. "
        f"Target {TARGET_SECONDS} s {'met' if met else 'MISSED'}"
    )
    return met


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="?", type=Path, help="the published measurements")
    parser.add_argument(
        "--rows", action="store_true", help="print each row's estimate over its published figure"
    )
    parser.add_argument("--no-timing", action="store_true", help="leave out the BERT-Large estimate")
    parser.add_argument("--models", action="store_true", help="compare the BERT pre-training runs too")
    args = parser.parse_args(arguments)
    table = read(args.csv) if args.csv else []
    fast = args.no_timing or time_bert()  # first, so that no plan is cached
    accurate = not table or compare(table, args.rows)
    faithful = not args.models or compare_whole_models()
    return 0 if fast and accurate and faithful else 1


if __name__ == "__main__":
    sys.exit(main())
