"""Finds a fast way to train a Llama of 1.1 billion weights on 16 IPUs, without making a single weight.

The sizes are TinyLlama's. `popxl.tune` chooses how many layers each IPU gets, the micro-batch size and the schedule.
The script writes the report of the best setting, and a comparison with the even split.

    python examples/tune_llama.py [--out DIRECTORY]
"""

import argparse
import itertools
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

import popxl
import popxl_addons as addons
from popxl import ReplicaGrouping, Tensor, ops
from popxl_addons.initializers import filled
from popxl_addons.layers import Embedding, Linear, RMSNorm
from popxl_addons.ops.rotary_pos_embed import rotary_pos_embed, trig_table_constants
from popxl_addons.optimizers import AdamW
from popxl_addons.trainer import Location, Locations, MicroBatch, Step, StepPlan

DTYPE = popxl.float16


@dataclass(frozen=True)
class Config:
    """The model's sizes, and the sequences in one update."""

    layers: int = 22
    width: int = 2048
    hidden: int = 5632
    heads: int = 32
    kv_heads: int = 4
    vocabulary: int = 32000
    length: int = 512
    batch: int = 512
    ipus: int = 16


class Layer(addons.Module):
    """Grouped-query attention with rotary positions, then a gated feed-forward network.

    Each group of `shards` has its share of the heads and of the hidden features.
    """

    def __init__(self, config: Config, shards: ReplicaGrouping | None = None) -> None:
        super().__init__()
        self.config, self.size, self.shards = config, config.width // config.heads, shards
        ways, linear = (
            shards.num_groups if shards else 1,
            partial(Linear, bias=False, replica_grouping=shards),
        )
        self.heads, self.kv_heads = config.heads // ways, config.kv_heads // ways
        self.norm1, self.norm2 = RMSNorm(), RMSNorm()
        self.qkv = linear((self.heads + 2 * self.kv_heads) * self.size)
        self.gate, self.up = linear(config.hidden // ways), linear(config.hidden // ways)
        self.mix, self.down = linear(config.width), linear(config.width)

    def build(self, x: Tensor, position: Tensor | None = None) -> Tensor:
        """`x` is (sequences, positions, width). With a `position` it has only that one, and a cache has the others."""
        size, length, (count, new, _) = self.size, self.config.length, x.shape
        qkv = self.qkv(self.norm1(x)).reshape((count, new, -1, size))
        q, k, v = ops.split(qkv, [self.heads, self.kv_heads, self.kv_heads], 2)
        sin, cos = trig_table_constants(length, size, dtype=DTYPE)
        future = popxl.constant(np.triu(np.full((length, length), -1e4, np.float16), 1))
        if position is not None:
            sin, cos, future = sin[position], cos[position], future[position]
        q, k = (rotary_pos_embed(t, sin, cos, interleaved=False) for t in (q, k))
        q, k, v = (t.transpose((0, 2, 1, 3)).reshape((count, self.kv_heads, -1, size)) for t in (q, k, v))
        if position is not None:
            k, v = self.cached("keys", k, position), self.cached("values", v, position)
        scores = (q @ k.transpose((0, 1, 3, 2))).reshape((count, self.heads, new, length))
        attention = ops.softmax(scores * size**-0.5 + future, -1).reshape((count, self.kv_heads, -1, length))
        mixed = (attention @ v).reshape((count, self.heads, new, size)).transpose((0, 2, 1, 3))
        x = x + self.summed(self.mix(mixed.reshape((count, new, -1))))
        normed = self.norm2(x)
        return x + self.summed(self.down(ops.swish(self.gate(normed)) * self.up(normed)))

    def cached(self, name: str, t: Tensor, position: Tensor) -> Tensor:
        """The keys or values of all positions, once `t` has joined them."""
        zeros = filled((*t.shape[:2], self.config.length, self.size), DTYPE, 0)
        cache = self.add_variable_input(name, zeros, by_ref=True, replica_grouping=self.shards)
        return ops.dynamic_update_(cache, position, t, axes=[2], sizes=[1], no_overlap=True)

    def summed(self, t: Tensor) -> Tensor:
        """The sum of the shards' parts."""
        return ops.collectives.replicated_all_reduce(t, group=self.shards.transpose()) if self.shards else t


class Llama(addons.Module):
    """The embedding is on the first IPU and the head on the last. IPU i has `split[i]` layers."""

    def __init__(self, config: Config, split: tuple[int, ...]) -> None:
        super().__init__()
        self.config, self.split = config, split
        self.embedding = Embedding(DTYPE, config.vocabulary, config.width)
        self.layers = addons.Module.from_list([Layer(config) for _ in range(config.layers)])
        self.norm, self.head = RMSNorm(), Linear(config.vocabulary, bias=False)

    def build(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """From tokens to the mean cross-entropy."""
        x, layers = self.embedding(tokens), iter(self.layers)
        for ipu, count in enumerate(self.split):
            x = x.copy_to_ipu(ipu) if ipu else x
            with popxl.ipu(ipu):
                for layer in itertools.islice(layers, count):
                    x = layer(x)
        with popxl.ipu(x.ipu):
            logits = self.head(self.norm(x)).reshape((-1, self.config.vocabulary))
            return addons.cross_entropy(logits, targets.flatten())


def build(config: Config, split: tuple[int, ...], micro_batch: int, schedule: str) -> popxl.Ir:
    """One update: a pipeline that recomputes each stage, and AdamW with its state off the chip."""
    ir = popxl.Ir()
    ir.options.partialsTypeMatMuls = "half"
    with ir.main_graph, addons.deferred_init():  # first values are drawn only if the program runs
        tokens = popxl.TensorSpec((micro_batch, config.length), popxl.int32)
        factories, graph = Llama(config, split).create_graph(tokens, tokens)
        weights = factories.init()
    plan = StepPlan(
        loss="loss",
        optimizer=AdamW,
        accumulation=config.batch // micro_batch,
        pipelined=True,
        schedule=schedule,
        recompute="stage",
        reduction="running_mean",
        accumulator_dtype=DTYPE,
        locations=Locations(optimizer_state=Location(off_chip=True)),
    )
    return Step(MicroBatch.from_graph(graph, weights), plan).ir


def main(config: Config, out: Path) -> None:
    """Tune, and compare the result with the even split."""
    split = popxl.Split(config.layers, config.ipus)
    choices = {"split": split, "micro_batch": [1, 2], "schedule": ["grouped", "interleaved"]}
    tokens = config.batch * config.length
    result = popxl.tune(partial(build, config), choices, samples=lambda _: tokens, max_trials=5)
    print(result)

    even = result.trials[0].profile  # the search starts from the even split and the first of each list
    print(f"\nIt is {even.seconds / result.profile.seconds:.2f} times as fast as the even split.")
    out.mkdir(parents=True, exist_ok=True)
    result.profile.save_html(out / "llama.html", title="Llama, tuned")
    even.compare(result.profile).save_html(out / "llama_comparison.html")
    print(f"Open {out / 'llama.html'} and {out / 'llama_comparison.html'}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path(), help="where the two pages go")
    main(Config(), parser.parse_args().out)
