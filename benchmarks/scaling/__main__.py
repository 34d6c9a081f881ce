"""How time and memory grow from a usual size to ten times that: `python -m benchmarks.scaling`.

Costs are per op (or replica) at the larger size. A growth of 1 is linear, and 10 is quadratic.
"""

from __future__ import annotations

import argparse

from benchmarks.scaling import importers, programs, transforms
from benchmarks.scaling.measuring import measure

CASES = {**programs.CASES, **transforms.CASES, **importers.CASES}
FACTOR = 10
# Caches, and pages that were already resident, favour the smaller size.
MOST_GROWTH = 3
# Less than this is noise, so a smaller measurement counts as this much.
LEAST_SECONDS, LEAST_BYTES = 0.002, 2 * 2**20


def main() -> None:
    """Print a row for each stage, and fail if one is not linear."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    arguments = parser.parse_args()
    print(f"{'case':<26}{'stage':<32}{'size':>8}{'µs each':>9}{'growth':>8}{'kB each':>9}{'growth':>8}")
    steep = []
    for name in arguments.only:
        size = round(CASES[name].usual_size * arguments.scale)
        usual, large = measure(CASES[name], size), measure(CASES[name], FACTOR * size)
        for stage, (seconds, nbytes) in large.items():
            slower = seconds / FACTOR / max(usual[stage].seconds, LEAST_SECONDS)
            larger = nbytes / FACTOR / max(usual[stage].nbytes, LEAST_BYTES)
            count = FACTOR * size
            print(
                f"{name:<26}{stage:<32}{count:>8,}{1e6 * seconds / count:>9.1f}{slower:>8.2f}"
                f"{nbytes / 1e3 / count:>9.1f}{larger:>8.2f}",
                flush=True,
            )
            if max(slower, larger) > MOST_GROWTH:
                steep.append(f"{name}: {stage}")
    if steep:
        raise SystemExit(f"Not linear: {', '.join(steep)}")


if __name__ == "__main__":
    main()
