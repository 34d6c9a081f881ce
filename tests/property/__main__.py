"""A long run of the property test: `python -m tests.property --seeds 5000`."""

import argparse
import sys
import traceback

from tests.property.compare import CONFIGURATIONS, Case, drawn_configuration


def main():
    parser = argparse.ArgumentParser(description="Compare random programs with a NumPy model.")
    parser.add_argument("--seeds", type=int, default=50_000, help="how many programs to try")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument(
        "--thorough", action="store_true", help="try every configuration on each program, not a random one"
    )
    arguments = parser.parse_args()
    failures = []
    for seed in range(arguments.first, arguments.first + arguments.seeds):
        try:
            Case(seed).check(CONFIGURATIONS if arguments.thorough else drawn_configuration(seed))
        except AssertionError as error:
            print(str(error).partition("\n")[0][:200], flush=True)
            failures.append(error)
        if (seed + 1 - arguments.first) % 1000 == 0:
            print(f"{seed + 1 - arguments.first} programs, {len(failures)} failed", flush=True)
    if failures:
        print("\nThe shortest failing program:")
        traceback.print_exception(min(failures, key=lambda error: str(error).count("\n")), file=sys.stdout)
    print(f"{len(failures)} of {arguments.seeds} programs failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
