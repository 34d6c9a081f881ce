"""The IPU model on tiles. The expected figures are worked out by hand from the chip's published rates."""

import json

import numpy as np
import pytest

import popxl
from popxl import ops, tiles
from tests.building import store

KIB = 1024


def program(build, **options):
    ir = popxl.Ir()
    for name, value in options.items():
        setattr(ir.options, name, value)
    with ir.main_graph, popxl.in_sequence():
        store(build())
    return ir


def loaded(*shape, dtype=popxl.float32):
    return ops.host_load(popxl.h2d_stream(shape, dtype))


def put(where, *row, dtype=popxl.float32):
    return tiles.put(loaded(len(where), *row, dtype=dtype), where)


def shares(build, **arguments):
    return {share.name: share for share in popxl.estimate(program(build), **arguments).by_op}


def cycles(fn, *rows, dtype=popxl.float32, where=(7,), **options):
    ir = program(lambda: tiles.map(fn, *(put(where, *row, dtype=dtype) for row in rows)), **options)
    return popxl.estimate(ir).ipus[0].compute_cycles


@pytest.mark.parametrize(("dtype", "rate"), [(popxl.float32, 1.5), (popxl.float16, 0.75), (popxl.int32, 7)])
def test_a_vector_add(dtype, rate):
    assert cycles(ops.add, [4096], [4096], dtype=dtype) == pytest.approx(4096 * rate + 240, rel=0.05)


# Counted on a Bow's tiles, for m x 16 by 16 x 16 in float16 with float16 partials.
@pytest.mark.parametrize(("m", "measured"), [(16, 402), (80, 653), (256, 1352), (1024, 4424), (2032, 8456)])
def test_a_product_agrees_with_the_hardware(m, measured):
    found = cycles(ops.matmul, [m, 16], [16, 16], dtype=popxl.float16, partialsTypeMatMuls="half")
    assert found == pytest.approx(measured, rel=0.08)


def test_a_float32_product():
    blocks, rows = (32 // 8) * (32 // 16), 36 // 6
    assert cycles(ops.matmul, [36, 32], [32, 32]) == 100 + blocks * (6 * (46 + 8 * (rows - 3)) + 25 + 64)


def test_scalar_code_has_one_worker_and_rows_on_one_tile_add_up():
    def squares(x):
        return ops.repeat(popxl.gir().create_graph(lambda x: x * x + 1, x), 1000, x)[0]

    one = cycles(squares, [])
    assert one == pytest.approx(1000 * 6 * (2 + 2), rel=0.01)  # two ops, a test and a jump
    assert cycles(squares, [], where=range(1472)) == one
    assert cycles(squares, [], where=[3, 4, 3, 3]) == 3 * one


def test_an_exchange_costs_what_its_busiest_tile_does():
    def exchange(where, sources):
        share = shares(lambda: tiles.exchange(put(where, 1000), sources))["tiles.exchange"]
        return share.exchange_cycles, share.sync_cycles, share.compute_cycles

    assert exchange(range(1472), np.roll(range(1472), 1)) == (1000, 90, 0)
    assert exchange([0, 1, 2, 3], [1, 0, 0, 0]) == (1000, 90, 0)  # a row is sent once to all that listen
    assert exchange([0, 0, 0, 1], [3, 3, 3, 0]) == (3000, 90, 0)
    assert exchange([0, 0, 1, 2], [2, 2, 0, 1]) == (2000, 90, 0)
    assert exchange([0, 0], [1, 0]) == (0, 0, 2 * 4000 // 8 + 120)


def test_a_put_moves_only_what_lies_elsewhere():
    def moving(source):
        found = shares(lambda: tiles.map(ops.exp, tiles.put(source(), [5, 6])))
        return found["tiles.put"].exchange_cycles if "tiles.put" in found else 0

    assert moving(lambda: loaded(2, 1000) + 1) == 1000
    assert moving(lambda: put([6, 5], 1000)) == 1000
    assert moving(lambda: loaded(2, 1000)) == 0
    assert moving(lambda: popxl.variable(np.ones((2, 1000), np.float32))) == 0
    assert moving(lambda: put([5, 6], 1000).tensor * 2) == 0
    assert shares(lambda: tiles.replicate(loaded(1000), range(1472)))["tiles.put"].exchange_cycles == 1000


def test_ordinary_ops_pay_for_data_on_few_tiles():
    assert shares(lambda: -put([5], 10000).tensor)["negate"].compute_cycles == 240 + 10000
    spread = shares(lambda: loaded(1, 10000) @ loaded(10000, 8))["matmul"]
    on_one = shares(lambda: put([5], 10000).tensor @ loaded(10000, 8))["matmul"]
    assert on_one.exchange_cycles - spread.exchange_cycles == 10000


@pytest.mark.parametrize("loop", ["repeat", "while_loop"])
def test_a_carried_state_stays_on_its_tiles(loop):
    def build():
        ir, x, zero = popxl.gir(), loaded(2, 1000), popxl.constant(0)
        body = ir.create_graph(lambda t, i: (tiles.map(ops.exp, tiles.put(t, [5, 6])).tensor, i + 1), x, zero)
        if loop == "repeat":
            return ops.repeat(body, 10, x, 0)[0]
        goes_on = ir.create_graph(lambda t, i: ops.less(i, popxl.constant(10)), x, zero)
        return ops.while_loop(goes_on, body, x, 0)[0]

    (ipu,) = popxl.estimate(program(build)).ipus
    assert ipu.exchange_cycles == 0
    assert np.argsort(ipu.tile_bytes)[-2:].tolist() in ([5, 6], [6, 5])


def test_memory_is_counted_on_each_tile():
    def outer_sum(x):
        return ops.sum(x.reshape((-1, 1)) * x)

    def build():
        return tiles.map(outer_sum, tiles.put(popxl.variable(np.ones((3, 256), np.float32)), [9, 700, 9]))

    (ipu,) = popxl.estimate(program(build, numIOTiles=32)).ipus
    assert len(ipu.tile_bytes) == len(ipu.tile_cycles) == 1472
    assert ipu.tile_bytes[700] == pytest.approx(
        257 * KIB, abs=KIB
    )  # a row, the kernel's temporary and its code
    assert ipu.tile_bytes[9] - ipu.tile_bytes[700] == pytest.approx(KIB, abs=64)
    assert (ipu.max_tile_bytes, ipu.tile_cycles[9]) == (ipu.tile_bytes[9], 2 * ipu.tile_cycles[700])
    assert max(ipu.tile_bytes[10:700]) < 100
    assert sum(t.nbytes for t in ipu.live_at_peak) == ipu.peak_bytes


def test_an_overfull_tile_is_named():
    ir = program(lambda: tiles.map(ops.sum, put([3, 41, 41], 100_000)))
    profile = popxl.estimate(ir)
    assert profile.verdict == "does not fit"
    assert "tile 41 of IPU 0 is over by 157" in " ".join(profile.summary().split())
    assert "!" in profile.summary()
    with pytest.raises(popxl.OutOfMemoryError, match=r"(?s)tile 41 is out of memory.*781.2 KiB"):
        popxl.Session(ir, "ipu_model")
    ir = program(lambda: tiles.map(lambda x: ops.sum(x.reshape((-1, 1)) * x), put([8, 2], 512)))
    with pytest.warns(
        RuntimeWarning, match=r"(?s)tile 2 probably does not fit.*tile 8.*scratch of tiles.map"
    ):
        popxl.Session(ir, "ipu_model")
    with pytest.raises(ValueError, match=r"tile 8, but the compute tiles of an IPU are 0 to 3"):
        popxl.estimate(ir, popxl.Chip(tiles=4))


def test_loops_and_branches_are_priced_by_each_tiles_counts(tmp_path):
    def kernel(n, x):
        ir = popxl.gir()
        goes_on = ir.create_graph(lambda n: ops.greater(n, popxl.constant(0)), n)
        _, x = ops.while_loop(goes_on, ir.create_graph(lambda n, x: (n - 1, -x), n, x), n, x)
        slow, fast = ir.create_graph(ops.sin, x), ir.create_graph(ops.abs, x)
        return ops.conditional(ops.equal(n, popxl.constant(1)), slow, fast, [x], [x])[0]

    def build():
        where, counts = [10, 20, 30, 40], popxl.variable(np.int32([0, 1, 500, 100]))
        return tiles.map(
            kernel, tiles.put(counts, where), tiles.replicate(popxl.constant(np.ones(64, "f")), where)
        )

    ir, sine = program(build), 64 * 2300
    (default,), (given,) = popxl.estimate(ir).compute_sets, popxl.estimate(ir, trips=101).compute_sets
    assert (default.basis, default.imbalance) == ("default", 1)
    assert default.cycles == pytest.approx(sine, rel=0.02)
    trip = (given.cycles - default.cycles) / 100
    with popxl.Session(ir) as session:
        session.run()
        session.run()
    profile = session.profile()
    (counted,), busy = profile.compute_sets, profile.ipus[0].tile_cycles
    assert (counted.basis, counted.slowest_tile, counted.tiles) == ("run", 30, 4)
    assert [(loop.trips, loop.basis) for loop in profile.loops] == [(500, "run")]
    assert np.subtract(busy[20:41:10], busy[10]) == pytest.approx([sine, 500 * trip, 100 * trip], rel=0.01)
    assert "imbalanced: tile 30" in profile.summary()
    profile.save(tmp_path / "profile.json")
    assert popxl.Profile.load(tmp_path / "profile.json") == profile
    profile.save_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert page.count('title="Tile ') == 2 * 1472
    assert f'title="Tile 30: {busy[30]:,} cycles"' in page


def negated(n, x):
    ir = popxl.gir()
    goes_on = ir.create_graph(lambda n: ops.greater(n, popxl.constant(0)), n)
    return ops.while_loop(goes_on, ir.create_graph(lambda n, x: (n - 1, -x), n, x), n, x)[1]


def looping_or_branching(n, x):
    ir = popxl.gir()
    slow, fast = ir.create_graph(ops.exp, x), ir.create_graph(lambda x: x, x)
    return ops.conditional(ops.equal(n, popxl.constant(1)), slow, fast, [x], [negated(n, x)])[0]


def measured(counts, kernel=looping_or_branching, wrap=lambda f: f, where=(4, 2, 2, 9)):
    """The profile after a run with an execution for each row of counts."""

    def step():
        x = tiles.replicate(popxl.constant(np.ones(512, "f")), where)
        store(wrap(lambda n, x: tiles.map(kernel, n, x))(tiles.put(ops.host_load(source), where), x))

    with (ir := popxl.Ir()).main_graph:
        source, ir.num_host_transfers = popxl.h2d_stream([len(where)], popxl.int32), len(counts)
        ops.repeat(ir.create_graph(step), len(counts)) if len(counts) > 1 else step()
    with popxl.Session(ir) as session:
        session.run({source: np.int32(counts).squeeze()})
    return session.profile()


def test_a_repeated_map_waits_for_the_slowest_tile_of_each_execution():
    counts = [[40, 1, 0, 0], [0, 25, 25, 30], [2, 0, 0, 1]]  # a loop decides, two rows' loops, and a branch
    (repeated,) = measured(counts).compute_sets
    apart = [measured([row]).compute_sets[0].cycles for row in counts]
    assert repeated.cycles == pytest.approx(np.mean(apart), abs=1)


def test_custom_ops_hide_no_counts():
    counts = [[40, 1, 0, 0], [0, 0, 1, 3]]
    (plain,) = measured(counts).compute_sets
    (inner,) = measured(counts, kernel=popxl.custom_op(looping_or_branching)).compute_sets
    (outer,) = measured(counts, wrap=popxl.custom_op).compute_sets
    assert (inner.basis, outer.basis) == ("run", "run")
    assert [inner.cycles, outer.cycles] == pytest.approx([plain.cycles] * 2, rel=0.02)


def test_the_dtypes_within_a_kernel_count():
    def in_float8(x):
        scale = popxl.constant(0)
        return ops.pow2scale_cast_from_fp8(
            ops.pow2scale_cast_to_fp8(x, scale, popxl.float8_143), scale, x.dtype
        )

    wide = program(lambda: tiles.map(lambda x: ops.cast(ops.cast(x, popxl.float64), x.dtype), put([0], 4)))
    narrow = program(lambda: tiles.map(in_float8, put([0], 4)))
    assert popxl.estimate(wide).missing_dtypes == ("float64",)
    assert popxl.estimate(narrow).chip.name == "c600"
    with pytest.raises(popxl.errors.UnsupportedOpError, match="no float8"):
        popxl.estimate(narrow, "gc200")


def test_a_program_without_tiles_has_no_maps():
    profile = popxl.estimate(program(lambda: loaded(8) + 1))
    data = json.loads(json.dumps(profile.to_dict()))
    assert data["compute_sets"] == data["ipus"][0]["tile_bytes"] == []
    assert "by tile" not in profile.summary()
