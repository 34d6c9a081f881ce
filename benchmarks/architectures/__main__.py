"""Time one SGD step of real architectures through poptorch, beside torch eager and torch.compile."""

from __future__ import annotations

from statistics import geometric_mean

from benchmarks import contest
from benchmarks.architectures.contestants import ARCHITECTURES, PEERS, contestant
from benchmarks.contest import OURS

DTYPES = ("float32", "float16")


def main() -> None:
    """Run the chosen architectures."""
    parser = contest.parser("benchmarks.architectures", __doc__, ARCHITECTURES, PEERS)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES, help="dtypes to run")
    args = parser.parse_args()
    contest.level_the_field()
    for dtype in args.dtypes:
        ratios = []
        for name in args.only:
            contestants = {entry: contestant(name, entry, dtype) for entry in (*args.peers, OURS)}
            timings = contest.measure(contestants, args.rounds, args.round_seconds)
            ratios.append(min(timings[peer].step_s for peer in args.peers) / timings[OURS].step_s)
            print(
                f"\n{name}, {dtype}: results agree. popxl is {ratios[-1]:.2f} times as fast as the fastest peer"
            )
            contest.print_table(timings)
        print(f"\nThe geometric mean in {dtype} is {geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
