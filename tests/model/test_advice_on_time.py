"""Each piece of advice on time is followed, and saves about what it said. Where it would not, it is not given."""

import functools
import re

import pytest

import popxl
import popxl_addons as addons
from popxl import ops
from tests.model.programs import estimate, keep, load, messages, weight

WIDTH = 2048


def layers(x, count):
    w = weight(WIDTH, WIDTH)
    for _ in range(count):
        x = x @ w
    return x


def assert_saves(text, before, after, within=0.05):
    promised = int(re.search(r"about (\d+)% of the run", text)[1]) / 100
    assert promised >= 0.05 and 1 - after.cycles / before.cycles == pytest.approx(promised, abs=within)


@functools.cache
def pipeline(depths, ballast=(), steps=32, **settings):
    """A stage on each IPU. `ballast` gives the first IPUs so many MiB more."""

    def build():
        for ipu, size in enumerate(ballast):
            with popxl.ipu(ipu):
                ops.relu_(ops.slice_(weight(size * 2**19), 0, 1))
        with addons.pipelined_execution(steps, **settings) as stages:
            for ipu, depth in enumerate(depths):
                with stages.stage(ipu), popxl.ipu(ipu):
                    x = layers(x if ipu else load(512, WIDTH), depth)  # noqa: F821
                    if ipu + 1 < len(depths):
                        x = x.copy_to_ipu(ipu + 1)
                    else:
                        addons.host_store(ops.sum(x))

    return estimate(build)


def test_moving_work_from_the_bottleneck():
    before = pipeline((4, 12, 8))
    text = messages(before, "pipeline")
    assert (
        "IPU 1 is the bottleneck" in text and "Move some of its work to IPU 0" in text and "33% of it" in text
    )
    assert_saves(text, before, pipeline((8, 8, 8)))


@pytest.mark.parametrize(("ballast", "verdict"), [(1000, "does not fit"), (700, "marginal")])
def test_work_is_not_moved_to_a_full_ipu(ballast, verdict):
    profile = pipeline((2, 12, 4), (ballast,))
    assert profile.ipus[0].verdict == verdict and "work to IPU 2" in messages(profile, "pipeline")


@pytest.mark.parametrize("depths", [(12, 12, 2), (1, 2, 1)], ids=["two are as slow", "no op is small enough"])
def test_work_is_not_moved_for_nothing(depths):
    text = messages(pipeline(depths), "pipeline")
    assert "is the bottleneck" in text and "Move" not in text


def test_work_is_not_moved_if_its_weights_would_overfill_the_ipu():
    profile = pipeline((2, 4), (500, 560))
    assert profile.verdict == "fits" and "has the memory for enough" in messages(profile, "pipeline")
    assert "Move" not in messages(profile, "pipeline") and "Move" in messages(pipeline((2, 4)), "pipeline")


def test_overlapping_host_transfers():
    before, after = pipeline((4, 4)), pipeline((4, 4), overlap_io=True)
    assert "overlap_io=True" in messages(before, "overlap")
    assert_saves(messages(before, "overlap"), before, after)
    assert "would save" not in messages(after, "overlap")


@pytest.mark.parametrize(
    "settings",
    [{"depths": (80, 80)}, {"depths": (4, 4), "ballast": (700,)}, {"depths": (4, 4), "steps": 1}],
    ids=["little to hide", "no memory", "one micro-batch"],
)
def test_io_tiles_are_not_advised_where_they_do_not_pay(settings):
    assert not re.search("overlap_io|numIOTiles", messages(pipeline(**settings), "overlap"))


def test_a_pipeline_that_waits_for_its_io_tiles_does_not_take_turns():
    text = messages(pipeline((1, 1), overlap_io=True), "pipeline")
    idle, transfers = map(int, re.findall(r"(\d+)%", text)[:2])
    assert "work at the same time" in text and transfers > 5 * idle


def test_io_tiles_are_not_advised_for_a_load_that_all_compute_needs():
    text = messages(estimate(lambda: keep(layers(load(512, WIDTH), 2))), "overlap")
    assert "too little other compute" in text and "numIOTiles" not in text


def test_a_stage_that_waits_for_its_own_copy():
    def build(stage_of):
        with addons.pipelined_execution(64) as stages:
            x = weight(512, WIDTH)
            for ipu, stage in enumerate(stage_of):
                with stages.stage(stage), popxl.ipu(ipu):
                    x = layers(x, 4)
                    x = x.copy_to_ipu(ipu + 1) if ipu < 3 else addons.host_store(ops.sum(x))

    before, after = estimate(lambda: build((0, 1, 1, 2))), estimate(lambda: build((0, 1, 2, 3)))
    finding = before.findings[0]
    assert "stage 1 waits for its own copy: the ipu_copy at" in finding.message and __file__ in finding.source
    assert_saves(finding.message, before, after)
    assert "own copy" not in messages(after, "pipeline")


def test_ipus_that_take_turns_at_work_that_is_independent():
    def build(groups):
        for group in groups:
            results = {}
            for ipu in group:
                with popxl.ipu(ipu):
                    results[ipu] = ops.sum(layers(weight(512, WIDTH), 4))
            for ipu, t in results.items():
                with popxl.ipu(ipu):
                    addons.host_store(t)

    before, after = estimate(lambda: build([[0], [1], [2]])), estimate(lambda: build([[0, 1, 2]]))
    finding = before.findings[0]
    assert "take turns where they could work at once: the host_store" in finding.message
    assert __file__ in finding.source
    assert_saves(finding.message, before, after)
    assert "take turns" not in messages(after, "pipeline")


def test_pipelining_ipus_that_need_each_others_results():
    before, after = pipeline((8, 8, 8), schedule="sequential"), pipeline((8, 8, 8))
    assert "take turns" in messages(before, "pipeline") and '"grouped"' in messages(before, "pipeline")
    assert_saves(messages(before, "pipeline"), before, after)


def test_merging_exchanges_across_ipus():
    def fetch(ipu):
        with popxl.ipu(ipu):
            return ops.remote_load(popxl.remote_buffer((512, WIDTH), popxl.float16), 0)

    def use(ipu, t):
        with popxl.ipu(ipu):
            keep(t)

    def apart():
        for ipu in range(4):
            use(ipu, fetch(ipu))

    def merged():
        with popxl.merge_exchange(), popxl.in_sequence(False):
            loaded = [fetch(ipu) for ipu in range(4)]
        for ipu, t in enumerate(loaded):
            use(ipu, t)

    before, after = estimate(apart), estimate(merged)
    assert "IPUs 0-3 could merge across IPUs" in messages(before, "merging")
    assert_saves(messages(before, "merging"), before, after)
    assert not messages(after, "merging")


def test_transfers_that_need_each_other_do_not_merge():
    def build():
        buffer = popxl.remote_buffer((64,), popxl.float16)
        ops.remote_store(buffer, 0, load(64))
        addons.host_store(ops.remote_load(buffer, 0))

    assert not messages(estimate(build), "merging")


@pytest.mark.parametrize("dtype", [popxl.float64, popxl.complex64])
def test_a_dtype_that_the_chip_lacks(dtype):
    profile = estimate(lambda: addons.host_store(weight(8, dtype=dtype, name="w") + load(8, dtype=dtype)))
    assert f"has no {dtype.name}, so this program cannot run on it: w, made at" in messages(profile, "dtype")
    assert (profile.fits, profile.verdict, profile.needs_bfloat16) == (False, "does not fit", False)
    assert profile.missing_dtypes == (dtype.name,) and f"It needs {dtype.name}" in profile.summary()
