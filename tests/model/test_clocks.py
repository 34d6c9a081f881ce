"""What overlaps, and what waits."""

import pytest

import popxl
from popxl import ops
from tests.building import store
from tests.model.programs import estimate, keep, load, messages, weight

STAGES, ROWS, WIDTH = 4, 256, 2048


def layers(x, w, count=8):
    for _ in range(count):
        x = x @ w
    return x


class Pipeline:
    """Stages on a ring of IPUs. Each adds its result to a variable, so that none is pruned."""

    def __init__(self, depths=(16,) * STAGES, copies_at_once=False):
        self.copies_at_once = copies_at_once
        self.inputs, self.totals = ([weight(ROWS, WIDTH) for _ in depths] for _ in range(2))
        self.weights = [weight(WIDTH, WIDTH) for _ in depths]
        self.graphs = []
        for ipu, depth in enumerate(depths):
            with popxl.ipu(ipu):
                arguments = self.inputs[0], self.weights[0], self.totals[0], depth
                self.graphs.append(popxl.gir().create_graph(self.stage, *arguments))

    def stage(self, x, w, total: popxl.TensorByRef, depth):
        y = layers(x, w, depth)
        ops.add_(total, y)
        return y

    def cycle(self, inputs, weights, totals: list[popxl.TensorByRef], active=range(STAGES)):
        results = {}
        for stage in active:
            (y,) = ops.call(self.graphs[stage], inputs[stage], weights[stage], totals[stage])
            results[(stage + 1) % STAGES] = y.copy_to_ipu((stage + 1) % STAGES) if self.copies_at_once else y
        if not self.copies_at_once:
            results = {ipu: y.copy_to_ipu(ipu) for ipu, y in results.items()}
        return [results.get(stage, inputs[stage]) for stage in range(STAGES)]

    def run(self, schedule):
        for active in schedule:
            self.inputs = self.cycle(self.inputs, self.weights, self.totals, active)

    def serial(self, batches):
        self.run([stage] for _ in range(batches) for stage in range(STAGES))

    def unrolled(self, batches):
        self.run(range(max(k - batches + 1, 0), min(k + 1, STAGES)) for k in range(batches + STAGES - 1))

    def looped(self, batches):
        self.run(range(k) for k in range(1, STAGES))
        arguments = self.inputs, self.weights, self.totals
        steady = popxl.gir().create_graph(self.cycle, *arguments)
        self.inputs = ops.repeat(steady, batches - STAGES + 1, *arguments)
        self.run(range(k, STAGES) for k in range(1, STAGES))


@pytest.mark.parametrize("batches", [4, 12])
@pytest.mark.parametrize("form", [Pipeline.unrolled, Pipeline.looped])
def test_a_balanced_pipeline_takes_its_share_of_the_serial_time(form, batches):
    serial = estimate(lambda: Pipeline().serial(batches))
    pipelined = estimate(lambda: form(Pipeline(), batches))
    assert pipelined.cycles / serial.cycles == pytest.approx((batches + 3) / (4 * batches), rel=0.03)
    assert [ipu.flops for ipu in pipelined.ipus] == [batches * 16 * 2 * ROWS * WIDTH * WIDTH] * STAGES
    assert "work at the same time" in messages(pipelined, "pipeline")
    assert "bottleneck" not in messages(pipelined, "pipeline")
    assert not [finding for finding in pipelined.findings if finding.severity == "warning"]


def test_a_badly_ordered_pipeline_gains_nothing():
    serial = estimate(lambda: Pipeline().serial(8))
    bad = estimate(lambda: Pipeline(copies_at_once=True).looped(8))
    assert bad.cycles == pytest.approx(serial.cycles, rel=0.05)
    assert bad.findings[0].severity == "warning"
    assert "take turns" in bad.findings[0].message and __file__ in bad.findings[0].source


def test_the_slowest_stage_sets_the_pace_and_is_named():
    profile = estimate(lambda: Pipeline(depths=(8, 8, 24, 8)).looped(100))
    assert profile.ipus[2].idle_cycles < 0.05 * profile.cycles
    assert profile.ipus[0].idle_cycles > 0.6 * profile.cycles
    assert "The stage on IPU 2 is the bottleneck" in messages(profile, "pipeline")


def test_a_long_loop_is_priced_exactly_and_its_first_iterations_are_drawn():
    short, longer, endless = (estimate(lambda n=n: Pipeline().looped(n)) for n in (10, 11, 10 + 10**9))
    assert endless.cycles == short.cycles + 10**9 * (longer.cycles - short.cycles)
    last = [span for span in endless.timeline if span.ipu == 3]
    assert len([span for span in last if span.name == "ipu_copy" and span.kind == "sync"]) > 6
    assert len([span for span in last if "more iterations" in span.name]) == 1
    assert len(endless.timeline) < 10000


def test_ipus_that_never_meet_run_ahead_through_a_loop():
    def build(ipus):
        def body(ws: list[popxl.TensorByRef]):
            for ipu, w in zip(ipus, ws, strict=True):
                with popxl.ipu(ipu):
                    ops.add_(w, w @ w)

        weights = [weight(512, 512) for _ in ipus]
        ops.repeat(popxl.gir().create_graph(body, weights), 50, weights)

    assert estimate(lambda: build([0, 1])).cycles == estimate(lambda: build([0])).cycles
    assert estimate(lambda: build([0, 0])).cycles == 2 * estimate(lambda: build([0])).cycles


def test_a_conditional_costs_its_slower_branch():
    def build(*depths):
        x, w = weight(ROWS, WIDTH), weight(WIDTH, WIDTH)
        branches = [popxl.gir().create_graph(layers, x, w, depth) for depth in depths]
        keep(ops.conditional(weight(dtype=popxl.bool), *branches, [x, w], [x, w])[0])

    cycles = [
        estimate(lambda depths=depths: build(*depths)).cycles for depths in ((1, 3), (3, 1), (3, 3), (1, 1))
    ]
    assert cycles[0] == cycles[1] == cycles[2] > 2.5 * cycles[3]


def test_an_operand_on_another_ipu_is_moved_and_reported():
    def build(ipu):
        y = ops.relu(weight(1024, 1024))
        with popxl.ipu(ipu):
            keep(ops.exp(y))

    near, far = estimate(lambda: build(0)), estimate(lambda: build(1))
    assert far.seconds - near.seconds == pytest.approx(2 * 1024**2 / far.chip.link_bytes_per_second, rel=0.02)
    assert "runs on IPU 1 but uses a tensor on IPU 0" in messages(far, "pipeline")


def streaming(order):
    """A loop of "load", "compute" and "copy" (off the IO tiles), in some order."""

    def body(x, w, total: popxl.TensorByRef):
        following = x
        for step in order:
            if step == "load":
                with popxl.io_tile_exchange():
                    loaded = load(ROWS, WIDTH)
            elif step == "copy":
                following = ops.io_tile_copy(loaded)
            else:
                ops.add_(total, layers(x, w))
        return following

    arguments = weight(ROWS, WIDTH), weight(WIDTH, WIDTH), weight(ROWS, WIDTH)
    ops.repeat(popxl.gir().create_graph(body, *arguments), 100, *arguments)


def test_io_tiles_hide_a_transfer():
    alone = estimate(lambda: streaming(["compute"]), numIOTiles=64)
    hidden = estimate(lambda: streaming(["load", "compute", "copy"]), numIOTiles=64)
    assert hidden.ipus[0].io_cycles > 0.2 * hidden.cycles
    assert hidden.cycles < 1.02 * alone.cycles
    assert "compute hides it" in messages(hidden, "overlap")


@pytest.mark.parametrize(
    ("order", "io_tiles", "reason"),
    [
        (["load", "compute", "copy"], 0, "no IO tiles are set aside"),
        (["load", "copy", "compute"], 64, "the io_tile_copy at"),
        (["compute", "load", "copy"], 64, "before any compute runs"),
    ],
)
def test_a_transfer_overlaps_only_under_the_real_conditions(order, io_tiles, reason):
    alone = estimate(lambda: streaming(["compute"]), numIOTiles=io_tiles)
    exposed = estimate(lambda: streaming(order), numIOTiles=io_tiles)
    assert exposed.seconds > alone.seconds + 100 * 2 * ROWS * WIDTH / exposed.chip.host_bytes_per_second
    assert "did not overlap" in messages(exposed, "overlap") and reason in messages(exposed, "overlap")


def test_a_transfer_on_compute_tiles_stops_every_ipu():
    def build():
        store(weight(1024, 1024))
        with popxl.ipu(1):
            keep(layers(weight(ROWS, WIDTH), weight(WIDTH, WIDTH)))

    profile = estimate(build)
    assert profile.ipus[1].idle_cycles == profile.ipus[0].host_cycles + profile.ipus[0].sync_cycles
    assert "it is on the compute tiles" in messages(profile, "overlap")


def test_transfers_that_block_for_one_reason_share_a_finding():
    def build():
        x = ops.host_load(popxl.h2d_stream((1024, 1024), popxl.float32))
        y = ops.host_load(popxl.h2d_stream((1024, 1024), popxl.float32))
        store(x + y)

    (finding,) = [finding for finding in estimate(build).findings if finding.topic == "overlap"]
    assert [finding.message.count(text) for text in ("host_load", "host_store", "because")] == [2, 1, 1]


def test_merging_saves_syncs():
    def loads():
        for _ in range(5):
            load(64)

    def merged_loads():
        with popxl.merge_exchange(), popxl.in_sequence(False):
            loads()

    apart, merged = estimate(loads), estimate(merged_loads)
    assert apart.ipus[0].sync_cycles == 5 * merged.ipus[0].sync_cycles
    assert apart.ipus[0].host_cycles == merged.ipus[0].host_cycles
    assert "would save 4 of those" in messages(apart, "merging")
    assert not messages(merged, "merging")


def test_transfers_run_at_the_rates_of_their_links():
    chip, nbytes = popxl.Chip(), 2**26
    t = nbytes // 2

    def seconds(build, **settings):
        return pytest.approx(estimate(build, **settings).seconds, rel=0.02)

    def remote():
        ops.remote_store(popxl.remote_buffer((t,), popxl.float16), 0, weight(t))

    assert seconds(lambda: store(weight(t))) == nbytes / chip.host_bytes_per_second
    assert seconds(lambda: store(weight(t)), replicas=8) == 4 * nbytes / chip.machine_bytes_per_second
    assert seconds(remote) == nbytes / chip.remote_bytes_per_second
    lap = 3 / 4 * nbytes / (2 * 0.7 * chip.link_bytes_per_second)  # half goes each way
    assert seconds(lambda: ops.collectives.replicated_all_reduce_(weight(t)), replicas=4) == 2 * lap
    assert seconds(lambda: keep(ops.collectives.replicated_reduce_scatter(weight(t))), replicas=4) == lap
    assert seconds(lambda: keep(ops.collectives.replicated_all_gather(weight(t // 4))), replicas=4) == lap
    assert estimate(lambda: ops.collectives.replicated_all_reduce_(weight(t))).ipus[0].collective_cycles == 0


def test_an_all_reduce_occupies_each_of_its_ipus():
    def build():
        for ipu, t in enumerate(ops.collectives.all_reduce([weight(2**20), weight(2**20)], [0, 1])):
            with popxl.ipu(ipu):
                keep(t)

    first, second = estimate(build).ipus
    assert first.collective_cycles == second.collective_cycles > 0
    assert first.peak_bytes == second.peak_bytes


def test_thinning_a_long_timeline_keeps_its_waits():
    def build():
        x = load(8, 8)
        for turn in range(14):
            with popxl.ipu(turn % 2):
                for _ in range(601):
                    x = ops.exp(x)
            x = x.copy_to_ipu(1 - turn % 2)
        keep(x)

    profile = estimate(build)
    for ipu in profile.ipus:
        spans = [span for span in profile.timeline if span.ipu == ipu.index]
        assert len(spans) <= 4000 and any(span.folded for span in spans)
        assert sum(span.cycles for span in spans) == profile.cycles - ipu.idle_cycles
