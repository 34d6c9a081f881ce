"""Many kernels and whole programs of `popxl.tiles` on the double. It is too slow for every run."""

import subprocess

import numpy as np
import pytest

import popxl
from examples import tile_mandelbrot, tile_stencil
from popxl import ops, tiles
from popxl.errors import BadValueError, DeviceError
from tests.backends.poplar.test_vertices import check_random_kernels
from tests.building import store
from tests.tiles.test_estimates import negated

pytestmark = pytest.mark.usefixtures("sdk")


def assert_as_on_the_engine(ir, feeds):
    results = []
    for device in ("ipu_hw", "cpu"):
        with popxl.Session(ir, device) as session:
            results.append(session.run(feeds))
    for stream, expected in results[1].items():
        np.testing.assert_array_equal(results[0][stream], expected)


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_random_kernels(first):
    check_random_kernels(range(first, first + 100))


def test_the_examples_on_all_tiles(monkeypatch):
    ir, plate, _ = tile_stencil.build(block=4, steps=3)
    assert_as_on_the_engine(ir, {plate: np.random.default_rng(0).random(plate.shape, np.float32)})
    monkeypatch.setenv("POPXL_POPLAR_TARGET", "ipu_model")  # which needs an estimate for each vertex
    ir, *inputs, _ = tile_mandelbrot.build(32, 92, 20)
    assert_as_on_the_engine(ir, dict(zip(inputs, tile_mandelbrot.points(32, 92), strict=True)))
    monkeypatch.setenv("POPXL_POPLAR_TARGET", "ipu_model:ipu2:16")
    with pytest.raises(DeviceError, match="uses tile 16, but this target's IPUs have only 16 compute tiles"):
        popxl.Session(ir, "ipu_hw")


def test_gradients_on_replicas_and_a_second_ipu_beside_io_tiles():
    def loss(w, x):
        rows = tiles.put(w, [7, 7, 1439])
        near = tiles.exchange(rows, [2, 2, 0])
        return ops.sum(
            tiles.map(lambda a, b, x: (a * b) @ x, rows, near, tiles.replicate(x, rows.tiles)).tensor
        )

    ir = popxl.Ir(replication=2)
    ir.options.numIOTiles = 32
    with ir.main_graph, popxl.in_sequence(), popxl.ipu(1):
        w, source = (
            popxl.variable(np.arange(12, dtype=np.float32).reshape(3, 4)),
            popxl.h2d_stream((4, 2), popxl.float32),
        )
        graph = ir.create_graph(loss, w, source.spec)
        info = popxl.transforms.autodiff(graph)
        site = ops.call_with_info(graph, w, ops.host_load(source))
        for t in (*site.outputs[:1], *ops.call(info.graph, 1.0, inputs_dict=info.inputs_dict(site))):
            store(t)
    assert_as_on_the_engine(ir, {source: np.arange(16, dtype=np.float32).reshape(2, 4, 2)})


def test_a_repeated_map_counts_its_slowest_tile_and_a_permute_has_several_targets():
    def step(n, x):
        return tiles.exchange(n, [1, 2, 0]), tiles.map(negated, n, x)

    with (ir := popxl.Ir(2)).main_graph:
        state = [tiles.put(popxl.variable(data), [4, 2, 2]) for data in (np.int32([9, 0, 2]), np.eye(3))]
        _, x = ops.repeat(ir.create_graph(step, *state), 2, *state)
        sink = store(ops.collectives.replicated_permute(x, [(1, 0), (1, 1)]))
    profiles = []
    for device in ("ipu_hw", "cpu"):
        with popxl.Session(ir, device) as session:
            np.testing.assert_array_equal(session.run()[sink], [np.diag([-1, 1, -1])] * 2)
        profiles.append(session.profile().compute_sets)
    assert profiles[0] == profiles[1]


def test_under_debug_a_bad_index_raises_as_on_the_engine(ir):
    source, table = popxl.h2d_stream((2,), popxl.int32), popxl.variable(np.ones((2, 3), np.float32))
    store(
        tiles.map(
            lambda row, i: row[i], tiles.put(table, [0, 9]), tiles.put(ops.host_load(source), [0, 9])
        ).tensor
    )
    with popxl.Session(ir, "ipu_hw", debug="index") as session:
        assert [a.tolist() for a in session.run({source: [0, 2]}).values()] == [[1, 1]]
        with pytest.raises(
            BadValueError, match=r"check_vertices.py:\d+ needs an index from 0 to 2, but got 3"
        ):
            session.run({source: [0, 3]})


def test_an_export_builds_with_cmake_and_runs_without_its_sources(tmp_path):
    ir, plate, _ = tile_stencil.build(2, 3, 4, steps=1)
    folder, heat = popxl.export_poplar(ir, tmp_path), np.arange(96, dtype=np.float32).reshape(plate.shape)
    heat.tofile(folder / "data" / "input0.bin")
    for command in (
        ["cmake", "-B", "build"],
        ["cmake", "--build", "build"],
        ["rm", "codelets.cc"],
        ["build/run", "data"],
    ):
        subprocess.run(command, cwd=folder, check=True)
    expected = sum(np.roll(heat, shift, axis) for axis in (0, 1) for shift in (1, -1)) / 4
    np.testing.assert_array_equal(np.fromfile(folder / "data" / "output0.bin", np.float32), expected.ravel())
