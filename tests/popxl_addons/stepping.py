"""A small model for the trainer's tests."""

import numpy as np

import popxl
from popxl import editing, ops
from popxl_addons.trainer import MicroBatch


def layers(ipus=(0, 0), width=3, rows=2, tied=False, io_tiles=32, checkpoints=(), replicas=1, staged=False):
    """A `tanh(x @ w.T)` on each of these IPUs, with the weights w0, w1... If `tied`, the last layer has w0.

    If `staged`, each layer is a stage.
    """
    random, shape = np.random.default_rng(0), (width, width)
    ir = popxl.Ir(replicas)
    ir.options.numIOTiles = io_tiles
    with ir.main_graph:
        data = popxl.DeferredData(shape, popxl.float32, lambda: random.normal(size=shape))
        variables = {f"w{index}": popxl.variable(data) for index in range(len(ipus) - tied)}
    with ir.create_empty_graph("layers") as graph, editing.unchecked_placement():
        x = popxl.graph_input((rows, width), popxl.float32, "x")
        weights = [popxl.graph_input(shape, popxl.float32, name) for name in variables]
        for index, ipu in enumerate(ipus):
            with popxl.ipu(ipu), editing.tagging(editing.STAGE_TAG, index if staged else None):
                x = ops.tanh(x @ weights[index % len(weights)].T)
                x.producer.tags["checkpoint"] = index in checkpoints
        with popxl.ipu(ipus[-1]):
            graph.add_outputs([ops.sumsquare(x), x])
    return MicroBatch.from_graph(graph, variables, ["loss", "y"])
