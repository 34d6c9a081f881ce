"""Show where the time of a workload or an architecture goes, kernel by kernel."""

from __future__ import annotations

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import _popxl_engine
import numpy as np

import popxl
from benchmarks.architectures.contestants import ARCHITECTURES, on_poptorch
from benchmarks.peers.on_popxl import create_ir
from benchmarks.peers.workloads import WORKLOADS
from popxl.backends import CpuBackend
from popxl.backends.cpu.plan import TRANSFERS
from popxl.compiler import Function, Instruction
from popxl.compiler.program import functions_under


def _title(instruction: Instruction) -> str:
    shown = instruction.operands[: 2 if instruction.kind.name.startswith(("matmul", "conv")) else 1]
    shapes = " ".join(f"{list(view.shape)}{'' if view.contiguous else '~'}" for view in shown)
    steps = [step[0] for step in getattr(instruction.attributes.get("program"), "steps", ())]
    return f"{instruction.kind.name} {shapes} {','.join(steps) if len(steps) < 7 else f'{len(steps)} steps'}"


class KernelTimer(ExitStack):
    """Times the kernels of the last program that is loaded inside its `with` block."""

    def __enter__(self) -> KernelTimer:
        optimise, untimed = CpuBackend.optimise, _popxl_engine.Executor

        def observed(*arguments: Any) -> Function:
            entry = optimise(*arguments)
            body = [instruction for function in functions_under(entry) for instruction in function.body]
            self.kernels = [i for i in body if not i.callees and i.kind not in TRANSFERS]
            return entry

        def timed(plan: _popxl_engine.Plan) -> _popxl_engine.Executor:
            self._executor = untimed(plan, timed=True)
            return self._executor

        self.enter_context(mock.patch.object(CpuBackend, "optimise", observed))
        self.enter_context(mock.patch.object(_popxl_engine, "Executor", timed))
        return self

    def print_breakdown(
        self, run: Callable[[], object], seconds: float, steps: int = 1, rows: int = 32
    ) -> None:
        """Print the median time per step of each kind and shape of kernel. `~` marks a strided operand."""
        run()
        samples, totals, deadline = [self._executor.kernel_seconds()], [], time.time() + seconds
        while len(samples) < 4 or time.time() < deadline:
            start = time.perf_counter()
            run()
            totals.append(time.perf_counter() - start)
            samples.append(self._executor.kernel_seconds())
        grouped, by_kind = defaultdict(list), defaultdict[str, float](float)
        for instruction, spent in zip(self.kernels, np.median(np.diff(samples, axis=0), axis=0), strict=True):
            grouped[_title(instruction)].append((spent / steps, instruction))
            by_kind[instruction.kind.name] += spent / steps
        kinds = ", ".join(f"{k} {by_kind[k] * 1e3:.3g}" for k in sorted(by_kind, key=lambda k: -by_kind[k]))
        print(f"{np.median(totals) / steps * 1e3:.4g} ms per step: {kinds}")
        for title, found in sorted(grouped.items(), key=lambda item: -sum(s for s, _ in item[1]))[:rows]:
            spent, (a, *others) = sum(spent for spent, _ in found), found[0][1].operands
            flops = 2 * a.size * others[0].shape[-1] * len(found) if title.startswith("matmul") else 0
            rate = f"{flops / spent / 1e9:5.0f} GFLOP/s" if flops else ""
            print(f"{spent * 1e3:9.4f} ms {len(found):3}x {rate:13} {title}")


def step_of(name: str, dtype: str) -> Callable[[], object]:
    """What runs a workload or an architecture once."""
    if name in ARCHITECTURES:
        import torch

        from benchmarks.architectures.models import create

        return on_poptorch(*create(name, getattr(torch, dtype)), ARCHITECTURES[name])
    weights, cache, arrays = WORKLOADS[name].data()
    ir, streams, _ = create_ir(name, weights, cache, popxl.dtype.from_name(dtype))
    feeds = {s: array.astype(s.dtype.as_numpy()) for s, array in zip(streams, arrays, strict=True)}
    session = popxl.Session(ir, "cpu").__enter__()
    return lambda: session.run(feeds)


def main() -> None:
    """Run the chosen workloads."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=[*WORKLOADS, *ARCHITECTURES])
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--seconds", type=float, default=2)
    args = parser.parse_args()
    for name in args.workloads:
        with KernelTimer() as timer:
            print(f"\n{name}: ", end="")
            steps = WORKLOADS[name].steps if name in WORKLOADS else 1
            timer.print_breakdown(step_of(name, args.dtype), args.seconds, steps)


if __name__ == "__main__":
    main()
