"""Prints the matmul kernel's GFLOP/s beside PyTorch's. From the repository: python -m benchmarks.matmul"""

import argparse

import _popxl_engine
import numpy as np
import torch

from benchmarks.timing import interleaved

# (batches, M, K, N, layouts of a and b: N for row-major, T for transposed)
CASES = [
    (1, 1024, 1024, 1024, "NN"),
    (1, 256, 1024, 1024, "NN"),
    (1, 256, 1024, 1024, "NT"),
    (1, 784, 256, 1024, "TN"),
    (1, 1024, 256, 1024, "NN"),
    (1, 256, 1024, 256, "TN"),
    (1, 333, 517, 771, "NN"),
    (32, 128, 64, 128, "NT"),
    (1, 27, 65536, 32, "TN"),
    (1, 256, 1024, 10, "NN"),
    (1, 32, 64, 128, "NN"),
    (1, 32, 128, 10, "NN"),
    (1, 32, 10, 128, "NT"),
    (1, 128, 32, 10, "TN"),
    (1, 16, 3072, 768, "NN"),
    (1, 1, 3072, 768, "NN"),
    (1, 1, 768, 50257, "NN"),
    (1, 1, 768, 50257, "NT"),
    (12, 1, 64, 128, "NT"),
]
ROUNDS = 5
ROUND_SECONDS = 0.01


def matrices(batches, rows, columns, layout, dtype):
    """Return random matrices in one of the two layouts."""
    if layout == "T":
        return matrices(batches, columns, rows, "N", dtype).mT
    return torch.rand(batches, rows, columns).to(dtype)


def engine_runner(a, b, c, repeats):
    """Return a function that multiplies `repeats` times without coming back to Python."""
    plan = _popxl_engine.Plan(1)
    arrays = [
        tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int32).numpy() for tensor in (a, b, c)
    ]
    dtype = str(c.dtype).removeprefix("torch.")
    slots = [plan.add_slot(x.nbytes, x.itemsize, writable=True, external=True) for x in arrays]
    operands = [
        (slot, 0, dtype, x.shape, [stride // x.itemsize for stride in x.strides])
        for slot, x in zip(slots, arrays, strict=True)
    ]
    body = plan.begin_function([])
    plan.kernel("matmul", operands[:2], operands[2:], {}, None)
    plan.begin_function([])
    plan.call((body, [], repeats))
    executor = _popxl_engine.Executor(plan)
    for slot, x in zip(slots, arrays, strict=True):
        executor.bind(slot, 0, x.ravel(order="K"))
    return lambda: executor.run([], [], 1)


def torch_runner(a, b, c, repeats):
    """Return a function that multiplies `repeats` times in PyTorch."""
    a, b, c = a.squeeze(0), b.squeeze(0), c.squeeze(0)

    def run():
        for _ in range(repeats):
            torch.matmul(a, b, out=c)

    return run


COLUMNS = {
    "float32": (engine_runner, torch.float32),
    "float16": (engine_runner, torch.float16),
    "bfloat16": (engine_runner, torch.bfloat16),
    "torch float32": (torch_runner, torch.float32),
}


def gflops(batches, m, k, n, layouts):
    """Return the median rate of each column."""
    flops = 2 * batches * m * k * n
    repeats = int(np.clip(ROUND_SECONDS * 1e11 / (flops + 20 * batches * k * n), 1, 1000))
    runs = {}
    for title, (runner, dtype) in COLUMNS.items():
        a, b = matrices(batches, m, k, layouts[0], dtype), matrices(batches, k, n, layouts[1], dtype)
        runs[title] = runner(a, b, torch.empty(batches, m, n, dtype=dtype), repeats)
    return [flops * repeats / seconds / 1e9 for seconds in interleaved(runs, ROUNDS, ROUND_SECONDS).values()]


def main():
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--isa", choices=_popxl_engine.supported_isas(), default=_popxl_engine.active_isa())
    _popxl_engine.set_active_isa(parser.parse_args().isa)
    torch.set_num_threads(_popxl_engine.thread_count())
    print(f"{_popxl_engine.active_isa()}, {_popxl_engine.thread_count()} threads, GFLOP/s")
    print(f"{'batches x M x K x N':24}", *(f"{title:>13}" for title in COLUMNS))
    for case in CASES:
        name = f"{'x'.join(map(str, case[:4]))} {case[4]}"
        print(f"{name:24}", *(f"{rate:13.1f}" for rate in gflops(*case)))


if __name__ == "__main__":
    main()
