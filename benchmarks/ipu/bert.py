"""BERT in float16: inference on one IPU, and a pipelined training step."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import popxl
from benchmarks.ipu.building import keep, stored
from popxl import Tensor, ops
from popxl.ops import var_updates

VOCABULARY = 30522
HEAD_WIDTH = 64
PROPORTION = 0.2


class Size(NamedTuple):
    """A model, and the shape of a micro-batch."""

    layers: int
    width: int
    batch: int
    sequence: int

    @property
    def tokens(self) -> int:
        """The rows of an activation."""
        return self.batch * self.sequence


def layer_weights(width: int) -> list[Tensor]:
    """Four matrices, each with its bias, and two norms."""
    matrices = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    return [stored(s) for shape in matrices for s in (shape, shape[1:])] + [
        stored((width,)) for _ in range(4)
    ]


def layer(x: Tensor, weights: list[Tensor], size: Size) -> Tensor:
    """Attention and a feed-forward block."""

    def dense(t: Tensor, index: int) -> Tensor:
        return ops.matmul(t, weights[2 * index], PROPORTION) + weights[2 * index + 1]

    heads = (size.batch, size.sequence, size.width // HEAD_WIDTH, HEAD_WIDTH)
    q, k, v = (t.reshape(heads).transpose((0, 2, 1, 3)) for t in ops.split(dense(x, 0), 3, axis=1))
    scores = ops.matmul(q, k.transpose((0, 1, 3, 2)), PROPORTION) * HEAD_WIDTH**-0.5
    mixed = ops.matmul(ops.softmax(scores, axis=3), v, PROPORTION).transpose((0, 2, 1, 3)).reshape(x.shape)
    x = ops.layer_norm(x + dense(mixed, 1), *weights[8:10])
    return ops.layer_norm(x + dense(ops.gelu(dense(x, 2)), 3), *weights[10:12])


def inference(size: Size) -> None:
    """Add the encoder's forward pass to the current graph."""
    x = ops.gather(stored((VOCABULARY, size.width)), stored((size.tokens,), popxl.int32))
    weights = [layer_weights(size.width) for _ in range(size.layers)]
    graph = popxl.get_ir().create_graph(layer, x, weights[0], size)
    for own in weights:
        (x,) = ops.call(graph, x, own)
    keep(x)


class _Stage:
    """The layers on one IPU. Its backward pass recomputes them from the stage's input."""

    def __init__(self, ipu: int, size: Size, layers: int, depth: int) -> None:
        self.ipu, ir = ipu, popxl.get_ir()
        spec = popxl.TensorSpec((size.tokens, size.width), popxl.float16)
        self.weights = [layer_weights(size.width) for _ in range(layers)]
        self.gradients = [layer_weights(size.width) for _ in range(layers)]
        self.stash, self.depth = stored((depth, *spec.shape)), depth
        self.cursors = [stored((1,), popxl.uint32) for _ in range(2)]
        with popxl.ipu(ipu):
            self.plain, self.saving = (ir.create_graph(layer, spec, self.weights[0], size) for _ in range(2))
            self.grad = popxl.transforms.autodiff(self.saving)

    def forward(self, x: Tensor) -> Tensor:
        ops.dynamic_update_(self.stash, self.cursors[0], x, [0], [1], no_overlap=True)
        ops.increment_mod_(self.cursors[0], 1, self.depth)
        for weights in self.weights:
            (x,) = ops.call(self.plain, x, weights)
        return x

    def backward(self, dx: Tensor) -> Tensor:
        x = ops.dynamic_slice(self.stash, self.cursors[1], [0], [1], no_overlap=True).reshape_(dx.shape)
        ops.increment_mod_(self.cursors[1], 1, self.depth)
        sites = []
        for weights in self.weights:
            sites.append(ops.call_with_info(self.saving, x, weights))
            x = sites[-1].outputs[0]
        for site, totals in zip(reversed(sites), reversed(self.gradients), strict=True):
            dx, *parts = ops.call(self.grad.graph, dx, inputs_dict=self.grad.inputs_dict(site))
            for total, part in zip(totals, parts, strict=True):
                var_updates.accumulate_(total, part)
        return dx

    def update(self) -> None:
        for weight, gradient in zip(
            *map(itertools.chain.from_iterable, (self.weights, self.gradients)), strict=True
        ):
            first, second = stored(weight.shape), stored(weight.shape)
            var_updates.accumulate_moving_average_(first, gradient, 0.9)
            var_updates.accumulate_moving_average_square_(second, gradient, 0.999)
            ops.scaled_add_(weight, var_updates.adam_updater(first, second), b=-1e-4)
            var_updates.accumulator_zero_(gradient)


def training(size: Size, ipus: int, micro_batches: int) -> popxl.Ir:
    """One Adam step of the encoder, with the whole pipeline unrolled. The loss is half the output's square."""
    ir = popxl.Ir()
    ir.num_host_transfers = micro_batches
    with ir.main_graph, popxl.in_sequence():
        source, table = popxl.h2d_stream((size.tokens,), popxl.int32), stored((VOCABULARY, size.width))
        stages = [_Stage(ipu, size, size.layers // ipus, 2 * (ipus - ipu)) for ipu in range(ipus)]
        passes = [(s.ipu, s.forward) for s in stages] + [(s.ipu, s.backward) for s in reversed(stages)]
        waiting: dict[int, Tensor] = {}
        for cycle in range(micro_batches + len(passes) - 1):
            if cycle < micro_batches:
                waiting[0] = ops.gather(table, ops.host_load(source))
            results = {}
            for index, t in waiting.items():
                with popxl.ipu(passes[index][0]):
                    results[index + 1] = passes[index][1](t)
            results.pop(len(passes), None)
            waiting = {i: t if i == ipus else t.copy_to_ipu(passes[i][0]) for i, t in results.items()}
        for stage in stages:
            with popxl.ipu(stage.ipu):
                stage.update()
    return ir
