"""Time popxl beside torch eager, torch.compile and jax.jit, and beside this machine's roofline."""

from __future__ import annotations

import argparse
import os

from benchmarks.peers.measure import OURS, OURS_HALF, PEERS, Timing, measure
from benchmarks.peers.roofline import machine_limits, roofline_seconds
from benchmarks.peers.workloads import THREADS, WORKLOADS

ALSO_IN_FLOAT16 = ("transformer", "decode")


def _level_the_field() -> None:
    if hasattr(os, "sched_setaffinity"):  # XLA and popxl size their thread pools from the affinity mask
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])
    # glibc keeps freed memory, as a caching allocator would, so that no peer pays page faults every step.
    os.environ.update(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(2**32))
    os.environ.update(OMP_NUM_THREADS=str(THREADS), JAX_PLATFORMS="cpu")
    os.environ.update(TORCHINDUCTOR_AUTOTUNE_NUM_CHOICES_DISPLAYED="0")
    os.environ.update(TORCHINDUCTOR_MAX_AUTOTUNE_REPORT_CHOICES_STATS="0")


def _report(name: str, timings: dict[str, Timing], roofline_s: float | None) -> None:
    ours = timings[OURS].step_s
    best = min(timing.step_s for contestant, timing in timings.items() if contestant in PEERS)
    share = f", {roofline_s / ours:.0%} of the roofline ({roofline_s * 1e3:.3g} ms)" if roofline_s else ""
    print(f"\n{name}: results agree. popxl is {best / ours:.2f} times as fast as the fastest peer{share}")
    print(f"  {'':16}{'ms/step':>10}{'relative':>11}{'first result, s':>17}{'peak MB':>10}")
    for contestant, (step_s, first_s, peak_bytes) in timings.items():
        print(
            f"  {contestant:16}{step_s * 1e3:10.4g}{step_s / ours:11.2f}{first_s:17.3f}{peak_bytes / 1e6:10.0f}",
            flush=True,
        )


def main() -> None:
    """Run the chosen workloads."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="workloads to run"
    )
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS), help="peers to run")
    parser.add_argument("--rounds", type=int, default=15, help="turns per contestant")
    parser.add_argument("--round-seconds", type=float, default=0.5, help="the least length of a turn")
    parser.add_argument("--no-roofline", action="store_true", help="do not measure the machine's limits")
    args = parser.parse_args()

    _level_the_field()
    limits = None if args.no_roofline else machine_limits()
    if limits:
        flops, reading, updating = (rate / 1e9 for rate in limits.values())
        print(
            f"{THREADS} threads: {flops:.0f} GFLOP/s, {reading:.1f} GB/s reading, {updating:.1f} GB/s updating"
        )
    for name in args.only:
        contestants = [*args.peers, OURS, *[OURS_HALF] * (name in ALSO_IN_FLOAT16)]
        timings = measure(name, contestants, args.rounds, args.round_seconds)
        _report(name, timings, roofline_seconds(WORKLOADS[name], limits) if limits else None)


if __name__ == "__main__":
    main()
