"""Generate tokens with a Llama of 7B float16 weights, which 4 tensor-parallel replicas read in place from a file.

The weights are made up. Their file is written on the first run, and kept.
"""

from __future__ import annotations

import argparse
import math
import shutil
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

import popxl
import popxl_addons as addons
from benchmarks.memory import peak_resident_bytes
from examples.tune_llama import DTYPE, Config, Layer
from popxl import Tensor, ops
from popxl_addons.layers import Embedding, Linear, RMSNorm
from popxl_addons.saving.safetensors_files import write_file

LLAMA_7B = Config(layers=32, width=4096, hidden=11008, heads=32, kv_heads=32, vocabulary=32000, length=128)
WAYS, TARGET = 4, 1.25
PROMPT = (1, 15043)

Shapes = Mapping[str, tuple[int, ...]]


class Decoder(addons.Module):
    """From a token and its position to this replica's share of the next token's logits."""

    def __init__(self, config: Config, shards: popxl.ReplicaGrouping) -> None:
        super().__init__()
        self.embedding = Embedding(DTYPE, config.vocabulary, config.width)
        self.layers = addons.Module.from_list([Layer(config, shards) for _ in range(config.layers)])
        self.norm, self.head = RMSNorm(), Linear(config.vocabulary // WAYS, False, shards)

    def build(self, token: Tensor, position: Tensor) -> Tensor:
        """Both have one element."""
        x = self.embedding(token.reshape((1, 1)))
        for layer in self.layers:
            x = layer(x, position)
        return self.head(self.norm(x)).flatten()


def write_weights(path: Path, shapes: Shapes) -> None:
    """Each row is a window, at a place of its own, onto a few random numbers. So no array is ever in memory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    size, free = DTYPE.itemsize * sum(map(math.prod, shapes.values())), shutil.disk_usage(path.parent).free
    if free < 1.02 * size:
        sys.exit(
            f"{path} needs {size / 1e9:.1f} GB, but its disk has {free / 1e9:.1f}. --file chooses another"
        )
    print(f"Writing {size / 1e9:.1f} GB to {path}", flush=True)
    random, arrays = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        rows = math.prod(shape[:-1])
        numbers = random.standard_normal(7 * rows + shape[-1], np.float32)
        if len(shape) == 1:  # a norm's
            numbers = 1 + numbers / 10
        elif len(shape) == 3:  # a product's, which then keeps its input's scale
            numbers /= math.sqrt(shape[1] * (WAYS if shape[2] == shapes["norm.weight"][0] else 1))
        windows = np.lib.stride_tricks.sliding_window_view(numbers.astype(np.float16), shape[-1])
        arrays[name] = windows[::7][:rows].reshape(shape)
    write_file(path, arrays, {})


class Generator:
    """The program, on the weights in a file, which is written if it is absent. Each has an axis of shards, if any."""

    def __init__(self, config: Config, path: Path) -> None:
        self.ir = popxl.Ir(WAYS)
        with self.ir.main_graph, popxl.in_sequence(), addons.deferred_init():
            self.inputs = [popxl.h2d_stream((1,), popxl.int32, name) for name in ("token", "position")]
            inputs = [ops.host_load(stream) for stream in self.inputs]
            factories, graph = Decoder(config, self.ir.replica_grouping(group_size=1)).create_graph(*inputs)
            named = factories.to_dict()
            shapes = {
                name: (WAYS,) * (f.replica_grouping.num_groups > 1) + f.shape
                for name, f in named.items()
                if not f.by_ref  # as the caches are
            }
            if not path.exists():
                write_weights(path, shapes)
            stored = addons.read_weights(path, mapped=True)
            if {name: array.shape for name, array in stored.items()} != shapes:
                sys.exit(f"{path} holds another model. --file chooses another")
            variables = {
                name: popxl.variable(stored[name], DTYPE, name, replica_grouping=f.replica_grouping)
                if name in stored
                else f.create_tensor(name)
                for name, f in named.items()
            }
            (logits,) = graph.bind(addons.NamedTensors.from_dict(variables)).call(*inputs)
            self.logits = addons.host_store(logits)

    def steps(self, prompt: Sequence[int], count: int) -> Iterator[np.ndarray]:
        """The logits at each position. After the prompt, the likeliest token goes in."""
        tokens = list(prompt)
        with popxl.Session(self.ir, "cpu", weights_to_host_on_exit=False) as session:
            for position in range(len(prompt) + count - 1):
                given = (np.full((WAYS, 1), number, np.int32) for number in (tokens[position], position))
                logits = session.run(dict(zip(self.inputs, given, strict=True)))[self.logits].reshape(-1)
                tokens += [int(logits.argmax())] * (position == len(tokens) - 1)
                yield logits


def main() -> None:
    """Print the tokens, the time for each and the peak memory, and fail if that is over the target."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.llama_7b", description=__doc__)
    parser.add_argument("--file", type=Path, default=Path.home() / ".cache/popxl/llama-7b.safetensors")
    parser.add_argument("--tokens", type=int, default=8, help="how many to generate")
    args = parser.parse_args()
    if not 1 <= args.tokens <= (most := LLAMA_7B.length - len(PROMPT)):
        parser.error(f"--tokens must be from 1 to {most}")
    marks = []
    for position, logits in enumerate(Generator(LLAMA_7B, args.file).steps(PROMPT, args.tokens)):
        marks.append(time.perf_counter())
        if not np.isfinite(logits).all():
            sys.exit(f"The logits at position {position} are not finite")
        if position >= len(PROMPT) - 1:
            print(logits.argmax(), end=" ", flush=True)
    weights, peak = args.file.stat().st_size, peak_resident_bytes()
    print(f"\n{np.median(np.diff(marks)):.2f} s per token, {WAYS}-way tensor-parallel")
    print(
        f"The process peaked at {peak / 1e9:.2f} GB, {peak / weights:.2f} times the {weights / 1e9:.2f} GB of weights"
    )
    if peak > TARGET * weights:
        sys.exit(f"That is over the limit of {TARGET}")


if __name__ == "__main__":
    main()
