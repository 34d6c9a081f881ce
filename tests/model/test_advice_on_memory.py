"""Each remedy for an overflow is followed, saves about what it said, and is then not given again."""

import re
from functools import cache, partial

import pytest

import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons.optimizers import SGD, AdamW
from popxl_addons.trainer import MicroBatch, Step, StepPlan
from tests.model.programs import estimate, load, messages, never, weight

TINY = popxl.Chip(tiles=64, tile_bytes=16 * 1024)  # everything overflows it
UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def remedies(profile):
    return messages(profile, "memory").partition("To make room")[2]


def assert_helps(words, before, after):
    bound, size, unit = re.search(
        rf"{words}.*?\(saves (about|up to) ([\d.]+) (\w+)\)", remedies(before)
    ).groups()
    promised = float(size) * UNITS[unit]
    saved = max(i.overshoot_bytes for i in before.ipus) - max(i.overshoot_bytes for i in after.ipus)
    assert (0.75 if bound == "about" else 0.4) * promised < saved < 1.3 * promised


@cache
def training(rows=8, width=256, ipus=1, depth=4, dtype=popxl.float16, chip=TINY, optimizer=SGD, **plan):
    """A step of `depth` layers, evenly on some IPUs."""

    def model(x, *weights):
        for index, w in enumerate(weights):
            with popxl.ipu(index * ipus // depth):
                x = ops.gelu(ops.gelu(x @ w))
        with popxl.ipu(ipus - 1):
            return ops.sum(x)

    ir = popxl.Ir()
    with ir.main_graph:
        graph, variables = ir.create_empty_graph("model"), {}
        for index in range(depth):
            with popxl.ipu(index * ipus // depth):
                variables[f"w{index}"] = weight(width, width, dtype=dtype, name=f"w{index}")
        with graph, popxl.editing.unchecked_placement():
            x = popxl.graph_input((rows, width), dtype, "x")
            popxl.graph_output(
                model(x, *(popxl.graph_input(w.shape, dtype, n) for n, w in variables.items()))
            )
    plan = StepPlan(loss="loss", optimizer=lambda w: optimizer(w, lr=0.1), accumulation=16, **plan)
    return popxl.estimate(Step(MicroBatch.from_graph(graph, variables), plan).ir, chip)


STASHING = {"rows": 4096, "width": 64, "ipus": 2, "pipelined": True}


@pytest.mark.parametrize(
    ("words", "settings", "change"),
    [
        (
            'offload="remote"',
            {"optimizer": AdamW, "width": 2048},
            {"optimizer": partial(AdamW, offload="remote")},
        ),
        ("in 16 bits .accumulator_dtype", {"width": 512}, {"accumulator_dtype": popxl.float16}),
        ("use float16", {"rows": 4096, "width": 64, "dtype": popxl.float32}, {"dtype": popxl.float16}),
        ('schedule="interleaved"', STASHING, {"schedule": "interleaved"}),
        ("recompute", STASHING, {"recompute": "stage"}),
    ],
    ids=["state", "gradients", "float16", "interleaved", "recompute"],
)
def test_a_remedy_helps_and_is_not_given_again(words, settings, change):
    before, after = training(**settings), training(**settings | change)
    assert_helps(words, before, after)
    assert remedies(after) and not re.search(words, remedies(after))


def test_the_largest_role_comes_first():
    assert "offload" in remedies(training(optimizer=AdamW, width=2048)).split(". Or ")[0]
    assert "offload" not in remedies(training(optimizer=AdamW, **STASHING))


def test_a_smaller_micro_batch_and_more_ipus():
    assert_helps("smaller micro-batch", training(rows=4096, width=64), training(rows=2048, width=64))
    assert_helps("twice as many IPUs", heavy := training(width=512), training(width=512, ipus=2))
    assert "micro-batch" not in remedies(heavy) and "interleaved" not in remedies(heavy)


def test_layers_move_only_to_an_ipu_with_room():
    def build(*counts):
        for ipu, count in enumerate(counts):
            with popxl.ipu(ipu):
                for _ in range(count):
                    ops.relu_(weight(2**15))

    before = estimate(lambda: build(18, 12, 2), TINY)
    assert "move layers to IPU 2" in remedies(before) and estimate(lambda: build(10, 12, 10), TINY).fits
    assert "move layers" not in remedies(estimate(lambda: build(18, 15, 15), TINY))


def test_the_remedies_for_weights_help():
    def layers(count, dtype=popxl.float16, remote=False):
        def build():
            x = load(1, 1024) @ weight(1024, 8)
            for _ in range(count):
                if remote:
                    buffer = popxl.remote_buffer((2**20,), dtype)
                    popxl.remote_variable(popxl.DeferredData((2**20,), dtype, never), buffer)
                x = x + ops.cast(
                    ops.max(ops.remote_load(buffer, 0) if remote else weight(2**20, dtype=dtype)), x.dtype
                )
            addons.host_store(x)

        return estimate(build, TINY)

    def table(ipus):
        def build():
            for ipu in range(ipus):
                with popxl.ipu(ipu):
                    ops.relu_(weight(2**22 // ipus, name="table"))

        return estimate(build, TINY)

    assert_helps("remote_variable", layers(8), layers(8, remote=True))
    assert_helps("weights in 16 bits", layers(8, popxl.float32), layers(8))
    assert_helps("split table", table(1), table(2))
    assert "remote_variable" not in remedies(layers(8, remote=True))


def test_a_product_is_planned_again_before_its_settings_are_advised():
    def product(proportion, partials="float"):
        def build():
            addons.host_store(ops.matmul(weight(384, 384), weight(384, 384), proportion))

        return estimate(build, TINY, partialsTypeMatMuls=partials)

    before = product(0.9)
    lower = float(
        re.search(r"available_memory_proportion of the matmul .*? to ([\d.]*\d)", remedies(before))[1]
    )
    assert_helps("available_memory_proportion", before, product(lower))
    assert not re.search("available_memory_proportion|recompute", remedies(product(0.05)))
    assert "partials" not in remedies(product(0.9, "half"))


def test_io_tiles_are_added_if_they_overflow_and_removed_if_they_are_idle():
    def transfer():
        with popxl.io_tiles():
            addons.host_store(load(2**24))

    count = int(re.search(r"numIOTiles to (\d+)", remedies(estimate(transfer, numIOTiles=32)))[1])
    assert estimate(transfer, numIOTiles=count).verdict == "fits"
    idle = [estimate(lambda: ops.relu_(weight(2**20)), TINY, numIOTiles=count) for count in (32, 0)]
    assert_helps("numIOTiles to 0", *idle)


@pytest.mark.parametrize(
    "settings", [{}, {"schedule": "interleaved"}, {"overlap_io": True, "recompute": "stage"}]
)
def test_a_healthy_pipeline_has_no_faults(settings):
    optimizer = partial(AdamW, offload="remote")
    profile = training(512, 512, 4, chip=None, optimizer=optimizer, pipelined=True, **settings)
    assert all(finding.severity == "note" and finding.topic != "merging" for finding in profile.findings)
    assert "work at the same time" in messages(profile, "pipeline")
