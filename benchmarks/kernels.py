"""Show where a workload's time goes, kernel by kernel."""

from __future__ import annotations

import argparse
import time
from collections import defaultdict
from unittest import mock

import _popxl_engine
import numpy as np

import popxl
from benchmarks.peers.on_popxl import create_ir
from benchmarks.peers.workloads import WORKLOADS
from popxl.backends import CpuBackend
from popxl.backends.cpu.plan import TRANSFERS
from popxl.compiler import CompilationOptions, Function, Instruction, Program
from popxl.compiler.program import functions_under


class _Observed(CpuBackend):
    def optimise(self, program: Program, options: CompilationOptions) -> Function:
        entry = super().optimise(program, options)
        body = [instruction for function in functions_under(entry) for instruction in function.body]
        self.kernels = [i for i in body if not i.callees and i.kind not in TRANSFERS]
        return entry


def _title(instruction: Instruction) -> str:
    shown = instruction.operands[: 2 if instruction.kind.name.startswith(("matmul", "conv")) else 1]
    shapes = " ".join(f"{list(view.shape)}{'' if view.contiguous else '~'}" for view in shown)
    steps = [step[0] for step in getattr(instruction.attributes.get("program"), "steps", ())]
    return f"{instruction.kind.name} {shapes} {','.join(steps) if len(steps) < 7 else f'{len(steps)} steps'}"


def breakdown(
    session: popxl.Session, feeds: dict, backend: _Observed, seconds: float, steps: int = 1
) -> None:
    """Print the median time per step of each kind and shape of kernel. `~` marks a strided operand."""
    executor, samples, totals, deadline = session._state.executable._executor, [], [], time.time() + seconds
    while len(samples) < 4 or time.time() < deadline:
        start = time.perf_counter()
        session.run(feeds)
        totals.append(time.perf_counter() - start)
        samples.append(executor.kernel_seconds())
    grouped = defaultdict(list)
    for instruction, spent in zip(backend.kernels, np.median(np.diff(samples, axis=0), axis=0), strict=True):
        grouped[_title(instruction)].append((spent / steps, instruction))
    print(f"{np.median(totals) / steps * 1e3:.4g} ms per step")
    for title, found in sorted(grouped.items(), key=lambda item: -sum(spent for spent, _ in item[1]))[:32]:
        spent, (a, *others) = sum(spent for spent, _ in found), found[0][1].operands
        flops = 2 * a.size * others[0].shape[-1] * len(found) if title.startswith("matmul") else 0
        rate = f"{flops / spent / 1e9:5.0f} GFLOP/s" if flops else ""
        print(f"{spent * 1e3:9.4f} ms {len(found):3}x {rate:13} {title}")


def timed_session(ir: popxl.Ir) -> tuple[popxl.Session, _Observed]:
    """An attached Session whose kernels are timed."""
    backend, untimed = _Observed(), _popxl_engine.Executor
    with mock.patch.object(_popxl_engine, "Executor", lambda plan: untimed(plan, timed=True)):
        return popxl.Session(ir, options=CompilationOptions(backend=backend)).__enter__(), backend


def main() -> None:
    """Run the chosen workloads."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--seconds", type=float, default=2)
    args = parser.parse_args()
    for name in args.workloads:
        w = WORKLOADS[name]
        weights, cache, arrays = w.data()
        ir, streams, _ = create_ir(name, weights, cache, popxl.dtype.from_name(args.dtype))
        inputs = zip(streams, arrays, strict=True)
        session, backend = timed_session(ir)
        print(f"\n{name}: ", end="")
        feeds = {stream: array.astype(stream.dtype.as_numpy()) for stream, array in inputs}
        breakdown(session, feeds, backend, args.seconds, w.steps)


if __name__ == "__main__":
    main()
