"""A long run of the property test: `python -m tests.property --seeds 5000`."""

import argparse
import sys
import traceback

from tests.property.compare import CONFIGURATIONS, Case


def main():
    parser = argparse.ArgumentParser(description="Compare random programs with a NumPy model.")
    parser.add_argument("--seeds", type=int, default=1000, help="how many programs to try")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument(
        "--only", action="append", choices=CONFIGURATIONS, help="a configuration (default: all)"
    )
    arguments = parser.parse_args()
    failures = []
    for seed in range(arguments.first, arguments.first + arguments.seeds):
        try:
            Case(seed).check(arguments.only or CONFIGURATIONS)
        except AssertionError as error:
            print(str(error).partition("\n")[0][:200], flush=True)
            failures.append(error)
    if failures:
        print("\nThe shortest failing program:")
        traceback.print_exception(min(failures, key=lambda error: str(error).count("\n")), file=sys.stdout)
    print(f"{len(failures)} of {arguments.seeds} programs failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
