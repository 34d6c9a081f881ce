"""Time popxl beside torch eager, torch.compile and jax.jit, and beside this machine's roofline."""

from __future__ import annotations

import os
import tempfile
from unittest import mock

from benchmarks import contest
from benchmarks.contest import OURS, OURS_HALF, THREADS
from benchmarks.peers.contestants import PEERS, contestant
from benchmarks.peers.roofline import machine_limits, roofline_seconds
from benchmarks.peers.workloads import WORKLOADS

ALSO_IN_FLOAT16 = ("transformer", "decode")


def main() -> None:
    """Run the chosen workloads."""
    parser = contest.parser("benchmarks.peers", __doc__, WORKLOADS, PEERS)
    parser.add_argument("--no-roofline", action="store_true", help="do not measure the machine's limits")
    args = parser.parse_args()

    contest.level_the_field()
    limits = None if args.no_roofline else machine_limits()
    if limits:
        flops, reading, updating = (rate / 1e9 for rate in limits.values())
        print(
            f"{THREADS} threads: {flops:.0f} GFLOP/s, {reading:.1f} GB/s reading, {updating:.1f} GB/s updating"
        )
    for name in args.only:
        w, names = WORKLOADS[name], [*args.peers, OURS, *[OURS_HALF] * (name in ALSO_IN_FLOAT16)]
        with (
            tempfile.TemporaryDirectory() as empty_caches,
            mock.patch.dict(os.environ, TMPDIR=empty_caches, TORCHINDUCTOR_CACHE_DIR=empty_caches),
        ):
            timings = contest.measure(
                {n: contestant(name, n) for n in names}, args.rounds, args.round_seconds
            )
        ours, best = timings[OURS].step_s, min(timings[peer].step_s for peer in args.peers)
        share = ""
        if limits:
            roofline_s = roofline_seconds(w, limits)
            share = f", {roofline_s * w.steps / ours:.0%} of the roofline ({roofline_s * 1e3:.3g} ms)"
        print(f"\n{name}: results agree. popxl is {best / ours:.2f} times as fast as the fastest peer{share}")
        contest.print_table(timings, w.steps)


if __name__ == "__main__":
    main()
