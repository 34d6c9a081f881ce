"""Measure the peak resident memory over the size of the weights, each case in a fresh process."""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import popxl
from benchmarks import weights_clients as clients
from benchmarks import weights_layers as stacks
from benchmarks.memory import peak_resident_bytes
from popxl import ops
from popxl._base.pages import trim_heap

TARGET = 1.25
LAYERS, WIDTH, ROWS, RUNS = 48, 1024, 32, 3


class Case(NamedTuple):
    """`prepare` is given an empty folder, and is not measured. What it returns is, and gives the weights' bytes."""

    prepare: Callable[[Path], Callable[[], int]]
    limit: float = TARGET


def _layers(dtype: type = np.float32) -> Iterator[np.ndarray]:
    """Each shifts its input's columns by one, so that the result is known."""
    for _ in range(LAYERS):
        yield np.roll(np.eye(WIDTH, dtype=dtype), 1, axis=1)


def _mapped(folder: Path, mode: str) -> np.ndarray:
    with open(folder / "weights", "wb") as file:
        file.writelines(layer.data for layer in _layers())
    return np.memmap(folder / "weights", np.float32, mode, shape=(LAYERS, WIDTH, WIDTH))


def _on_chip(
    x: popxl.Tensor, layers: Iterator[np.ndarray], reduces: bool = False
) -> tuple[popxl.Tensor, list]:
    weights = [popxl.variable(layer, x.dtype) for layer in layers]
    for w in weights:
        x = ops.collectives.replicated_all_reduce(x @ w, "max") if reduces else x @ w
    return x, weights


def _constants(x: popxl.Tensor, layers: Iterator[np.ndarray]) -> tuple[popxl.Tensor, list]:
    weights = [popxl.constant(layer) for layer in layers]
    for w in weights:
        x = x @ w
    return x, weights


def _remote(x: popxl.Tensor, layers: Iterator[np.ndarray]) -> tuple[popxl.Tensor, list]:
    buffer = popxl.remote_buffer((WIDTH, WIDTH), x.dtype, LAYERS)
    weights = [popxl.remote_variable(layer, buffer, entry) for entry, layer in enumerate(layers)]
    first = popxl.constant(0)
    layer = popxl.gir().create_graph(
        lambda x, entry: (x @ ops.remote_load(buffer, entry), entry + 1), x, first
    )
    return ops.repeat(layer, LAYERS, x, first)[0], weights


def _infer(
    model: Callable,
    layers: Iterator[np.ndarray],
    replicas: int,
    sessions: int = 1,
    dtype: popxl.dtype = popxl.float32,
) -> int:
    """Build, run, read weights back, and run again. What a user reads of a mapped file is theirs, so that is one."""
    ir = popxl.Ir(replicas)
    with ir.main_graph, popxl.in_sequence():
        source, sink = popxl.h2d_stream((ROWS, WIDTH), dtype), popxl.d2h_stream((1, WIDTH), dtype)
        y, weights = model(ops.host_load(source), layers)
        ops.host_store(sink, y[:1])
    row = np.arange(WIDTH, dtype=dtype.as_numpy())
    inputs = {source: np.broadcast_to(row, (replicas, ROWS, WIDTH)[replicas == 1 :])}
    opened = [popxl.Session(ir).__enter__() for _ in range(sessions)]
    for run in range(RUNS):
        for session in opened:
            assert (session.run(inputs)[sink] == np.roll(row, LAYERS)).all()
        if run == RUNS - 2:
            read = weights if getattr(weights[0], "memmap", None) is None else weights[:1]
            assert all(opened[0].get_tensor_data(w).sum() == WIDTH for w in read)
    for session in opened:
        session.__exit__()
    return LAYERS * WIDTH * WIDTH * dtype.itemsize


def _train_in_a_loop() -> int:
    """Several updates in each run, so that the undo log has every weight."""
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        weights = [popxl.variable(layer) for layer in _layers()]

        def update(*weights: popxl.TensorByRef) -> None:
            for w in weights:
                w += 1

        ops.repeat(ir.create_graph(update, *weights), 2, *weights)
    with popxl.Session(ir) as session:
        for _ in range(RUNS):
            session.run()
    assert session.get_tensor_data(weights[-1])[0, 0] == 2 * RUNS
    return LAYERS * WIDTH * WIDTH * 4


def _made(model: Callable, replicas: int, folder: Path, **options: object) -> Callable[[], int]:
    return partial(_infer, model, _layers(), replicas, **options)


def _kept(folder: Path) -> Callable[[], int]:
    return partial(_infer, _on_chip, iter(list(_layers())), 1)


def _from_file(model: Callable, replicas: int, mode: str, folder: Path) -> Callable[[], int]:
    return partial(_infer, model, iter(_mapped(folder, mode)), replicas)


def _client(prepare: Callable, *args: object, **options: object) -> Case:
    def prepared(folder: Path) -> Callable[[], int]:
        work = prepare(*args, _layers(), folder, **options)
        return lambda: work() or LAYERS * WIDTH * WIDTH * popxl.float32.itemsize

    return Case(prepared)


CASES = {
    **{f"variables, {n} replicas": Case(partial(_made, _on_chip, n)) for n in (1, 4, 16, 64)},
    "variables, 16 replicas with all-reduces": Case(partial(_made, partial(_on_chip, reduces=True), 16)),
    "variables, 3 sessions": Case(partial(_made, _on_chip, 1, sessions=3)),
    "variables, cast to float16": Case(partial(_made, _on_chip, 1, dtype=popxl.float16)),
    "variables, beyond arrays that the user keeps": Case(_kept),
    "variables, updated in a loop": Case(lambda folder: _train_in_a_loop),
    "constants, 4 replicas": Case(partial(_made, _constants, 4)),
    **{f"remote variables, {n} replicas": Case(partial(_made, _remote, n)) for n in (1, 16)},
    **{
        f"mapped file ({mode}), 4 replicas": Case(partial(_from_file, _on_chip, 4, mode))
        for mode in ("r", "r+")
    },
    **{
        f"mapped file ({mode}) through remote loads, 4 replicas": Case(
            partial(_from_file, _remote, 4, mode), 0.25
        )
        for mode in ("r", "r+")
    },
    "checkpoint loaded and saved, 4 replicas": _client(clients.saved, "save_checkpoint", "load_checkpoint"),
    "safetensors loaded and saved, 4 replicas": _client(clients.saved, "save_weights", "load_weights"),
    "safetensors loaded with a cast, 4 replicas": _client(
        clients.saved, "save_weights", "load_weights", dtype="bfloat16"
    ),
    **{
        f"layers, {place}: {kind}": _client(stacks.saved, place, f"save_{kind}", f"load_{kind}")
        for place in stacks.PLACES
        for kind in ("checkpoint", "weights")
    },
    "layers, from an index of shards": _client(stacks.from_shards),
    **{
        f"layers, {place}: torch_mapping": _client(stacks.from_mapping, place)
        for place in (stacks.ON_CHIP, stacks.SHARDED)
    },
    "from_onnx, 4 replicas": _client(clients.from_onnx, False),
    "from_onnx with external data, 4 replicas": _client(clients.from_onnx, True),
    "popart, constant weights": _client(clients.on_popart, True),
    "popart, variable weights": _client(clients.on_popart, False),
    "from_torch, beyond the module, 4 replicas": _client(clients.from_torch, False),
    "poptorch, beyond the module": _client(clients.from_torch, True),
    # It misses 1.25, since tracing it takes a sixth as much as its weights.
    "ResNet-50 on one image, beyond the module": Case(lambda folder: clients.resnet(), 1.35),
}


def _measured(name: str) -> tuple[int, int]:
    with tempfile.TemporaryDirectory() as folder:
        work = CASES[name].prepare(Path(folder))
        gc.collect()
        if sys.platform == "linux":  # the peak starts again from what is resident now
            trim_heap()  # memory to reuse would hide growth
            Path("/proc/self/clear_refs").write_text("5")
        before = peak_resident_bytes()
        return work(), peak_resident_bytes() - before


def main() -> None:
    """Run the chosen cases, and fail if any is over its limit."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.weights_memory", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="cases whose names hold any of these"
    )
    chosen = [name for name in CASES if any(text in name for text in parser.parse_args().only)]
    print(f"{'':56}{'weights, MB':>12}{'peak, MB':>10}{'ratio':>7}{'limit':>7}")
    over = []
    for name in chosen:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            weights, peak = pool.submit(_measured, name).result()
        limit = CASES[name].limit
        print(
            f"{name:56}{weights / 1e6:12.0f}{peak / 1e6:10.0f}{peak / weights:7.2f}{limit:7.2f}", flush=True
        )
        over += [name] * (peak > limit * weights)
    if over:
        sys.exit(f"Over the limit: {'; '.join(over)}")


if __name__ == "__main__":
    main()
