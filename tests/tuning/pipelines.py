"""Small pipelines of several kinds, and the exhaustive search that `tune` is held to."""

import itertools
from functools import partial

import numpy as np

import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons.optimizers import SGD
from popxl_addons.trainer import MicroBatch, Step, StepPlan


def weight(*shape):
    return popxl.variable(popxl.DeferredData(shape, popxl.float16, partial(np.zeros, shape)))


def pipeline(
    hidden, split, rows=256, schedule="grouped", trains=True, ends=(0, 0), offset=0, steps=8, half=False
):
    """Layer i has a weight of `hidden[i]` columns. `ends` gives those of an embedding and of a head.

    With an `offset` of 1, they get IPUs of their own.
    """
    ir = popxl.Ir()
    ir.num_host_transfers, ir.options.partialsTypeMatMuls = steps, "half" if half else "float"
    ipus = [
        0,
        *(offset + ipu for ipu, count in enumerate(split) for _ in range(count)),
        len(split) - 1 + 2 * offset,
    ]
    layers = [(ipu, size or 16) for ipu, size in zip(ipus, [ends[0], *hidden, ends[1]], strict=True)]

    def micro_batch(weights, sums: list[popxl.TensorByRef]):
        x = ops.host_load(source)
        for (ipu, _), w in zip(layers, weights, strict=True):
            x = x if x.ipu == ipu else x.copy_to_ipu(ipu)
            with popxl.ipu(ipu):
                x = x @ w @ w.T
        with popxl.ipu(x.ipu):
            ops.host_store(sink, loss := ops.sum(x))
        for total, gradient in zip(sums, addons.backward(loss, weights) if trains else (), strict=True):
            with popxl.ipu(gradient.ipu):
                ops.scaled_add_(total, gradient)

    with ir.main_graph, popxl.in_sequence():
        source, sink = popxl.h2d_stream((rows, 1024), popxl.float16), popxl.d2h_stream((), popxl.float16)
        weights, sums = [], []
        for ipu, size in layers:
            with popxl.ipu(ipu):
                weights.append(weight(1024, size))
                sums += [weight(1024, size)] if trains else []
        graph = ir.create_graph(micro_batch, weights, sums)
        with graph:
            addons.pipeline_ops(addons.stages_by_placement(graph.ops), steps, schedule=schedule)
        ops.call(graph, weights, sums)
    return ir


def training_step(hidden, split, rows, recompute, schedule):
    """The trainer's step for such layers. Their activations are large, so the stashes decide what fits."""

    def forward(x, weights):
        for ipu, w in zip(
            (ipu for ipu, count in enumerate(split) for _ in range(count)), weights, strict=True
        ):
            x = x.copy_to_ipu(ipu) if ipu and x.ipu != ipu else x
            with popxl.ipu(ipu):
                x = ops.gelu(x @ w) @ w.T
        with popxl.ipu(x.ipu):
            return ops.sum(x)

    ir = popxl.Ir()
    with ir.main_graph:
        weights = [weight(1024, size) for size in hidden]
        graph = ir.create_graph(
            forward, popxl.TensorSpec((rows, 1024), popxl.float16), [w.spec for w in weights]
        )
    batch = MicroBatch.from_graph(graph, {t.name: w for t, w in zip(graph.inputs[1:], weights, strict=True)})
    plan = StepPlan(
        loss="loss",
        optimizer=partial(SGD, lr=0.1),
        accumulation=16,
        pipelined=True,
        recompute=recompute,
        schedule=schedule,
    )
    return Step(batch, plan).ir


def exhaustive(build, choices, samples=lambda setting: 1, chip=None):
    """The rate of every setting that fits with the default proportions."""
    rates = []
    for values in itertools.product(*choices.values()):
        setting = dict(zip(choices, values, strict=True))
        profile = popxl.estimate(build(**setting), chip)
        rates += [samples(setting) / profile.seconds] * profile.fits
    return rates
