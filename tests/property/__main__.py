"""A long run of the property tests: `python -m tests.property --seeds 5000 --networks 300`."""

import argparse
import functools
import sys
import traceback

from tests.property import kernels
from tests.property.compare import CONFIGURATIONS, NUMERICS, Case, drawn_configuration


def check_program(seed, configurations):
    case = functools.partial(Case, seed, patterns=seed % 3 == 0)
    if seed % 7 == 5:
        return case("float16").check_numerics(configurations, NUMERICS[seed // 14 % len(NUMERICS)])
    case("bfloat16" if seed % 7 == 6 else None, remote_variables=True).check(configurations)


def check_network(seed, configurations):
    from tests.property.networks.compare import check  # only the networks need PyTorch

    check(seed, configurations, "bfloat16" if seed % 3 == 2 else "float16", blocks=seed % 4 == 1)


def check_kernel(seed, configurations):
    disabled = [[], [], ["fuse"], ["forward_copies", "coalesce_copies", "reuse_memory"]][seed % 4]
    kernels.check(seed, disabled, in_loop=seed % 5 == 0)


def count_failures(check, noun, seeds, thorough):
    """Try each seed, and print the failures: a line for each, and the shortest in full."""
    failures = []
    for done, seed in enumerate(seeds, 1):
        try:
            check(seed, CONFIGURATIONS if thorough else drawn_configuration(seed))
        except AssertionError as error:
            print(str(error).partition("\n")[0][:200], flush=True)
            failures.append(error)
        if done % 1000 == 0:
            print(f"{done} {noun}s, {len(failures)} failed", flush=True)
    if failures:
        print(f"\nThe shortest failing {noun}:")
        traceback.print_exception(min(failures, key=lambda error: str(error).count("\n")), file=sys.stdout)
    print(f"{len(failures)} of {len(seeds)} {noun}s failed")
    return len(failures)


def main():
    parser = argparse.ArgumentParser(
        description="Compare random programs with a NumPy model, and random networks with PyTorch."
    )
    parser.add_argument("--seeds", type=int, default=50_000, help="how many programs to try")
    parser.add_argument("--networks", type=int, default=3_000, help="how many networks to try")
    parser.add_argument("--kernels", type=int, default=2_000, help="how many kernels of tiles.map to try")
    parser.add_argument("--first", type=int, default=0, help="the first seed of each")
    parser.add_argument(
        "--thorough", action="store_true", help="try every configuration on each seed, not a random one"
    )
    arguments = parser.parse_args()
    kinds = [
        (check_program, "program", arguments.seeds),
        (check_network, "network", arguments.networks),
        (check_kernel, "kernel", arguments.kernels),
    ]
    failures = sum(
        count_failures(check, noun, range(arguments.first, arguments.first + count), arguments.thorough)
        for check, noun, count in kinds
        if count
    )
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
