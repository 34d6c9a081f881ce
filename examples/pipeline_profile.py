"""A four-stage pipeline whose third stage has too much work. Try `popxl profile examples/pipeline_profile.py`."""

import argparse

import numpy as np

import popxl
from popxl import Tensor, ops

TOKENS, WIDTH = 1024, 1024


def weight(rows: int, columns: int) -> Tensor:
    """A matrix whose data is made only if the program runs."""
    data = popxl.DeferredData((rows, columns), popxl.float16, lambda: np.eye(rows, columns))
    return popxl.variable(data, name="weight")


def layers(x: Tensor, weights: list[Tensor]) -> Tensor:
    """A feed-forward block for each two matrices."""
    for up, down in zip(weights[::2], weights[1::2], strict=True):
        hidden = ops.gelu(x @ up)
        x = x + hidden @ down
    return x


def build(blocks: list[int], micro_batches: int) -> popxl.Ir:
    """An unrolled pipeline with `blocks[i]` blocks on IPU i."""
    ir = popxl.Ir()
    ir.num_host_transfers = micro_batches
    with ir.main_graph, popxl.in_sequence():
        source = popxl.h2d_stream((TOKENS, WIDTH), popxl.float16)
        sink = popxl.d2h_stream((TOKENS,), popxl.int32)
        stages = []
        for ipu, count in enumerate(blocks):
            with popxl.ipu(ipu):
                shapes = [(WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)] * count
                weights = [weight(*shape) for shape in shapes]
                stages.append((ir.create_graph(layers, source.spec, weights), weights))

        waiting: dict[int, Tensor] = {}  # the input of each stage that has one
        for step in range(micro_batches + len(stages) - 1):
            if step < micro_batches:
                waiting[0] = ops.host_load(source)
            done = {i: ops.call(stages[i][0], x, stages[i][1])[0] for i, x in waiting.items()}
            if (last := done.pop(len(stages) - 1, None)) is not None:
                with popxl.ipu(len(stages) - 1):
                    ops.host_store(sink, ops.argmax(last, dim=1))
            waiting = {i + 1: x.copy_to_ipu(i + 1) for i, x in done.items()}
    return ir


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, nargs="+", default=[4, 4, 7, 4], help="on each IPU")
    parser.add_argument("--micro-batches", type=int, default=8)
    arguments = parser.parse_args()
    popxl.Session(build(arguments.blocks, arguments.micro_batches), "ipu_model")
