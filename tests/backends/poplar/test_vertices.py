"""Kernels become vertices, whose very source the double compiles and runs."""

import re

import numpy as np
import pytest

import popxl
from examples import tile_stencil
from popxl import ops, tiles
from popxl.errors import UnsupportedOpError
from tests.building import store
from tests.property import kernels


def check_random_kernels(seeds):
    """They share one program, and so one compilation, with stray indices and a product with half partials."""
    ir, feeds = popxl.Ir(), {}
    factors = np.random.default_rng(0).integers(-30, 30, (2, 32, 1024)).astype(np.float16)
    with ir.main_graph, popxl.in_sequence():
        streams = {seed: kernels.add_kernel(seed, feeds, on_ipus=True) for seed in seeds}
        strays, rows = kernels.add_stray_indices(), tiles.put(popxl.constant(factors), [0, 1])
        product = store(
            tiles.map(lambda a: ops.matmul(a, a[::-1].T * 0.125, partials_type="half"), rows).tensor
        )
    found, expected = (kernels.outcome(ir, feeds, device, disabled=["jit"]) for device in ("ipu_hw", "cpu"))
    for seed, own in streams.items():
        kernels.assert_agreement(found, expected, own, f"kernel {seed} as a vertex")
    np.testing.assert_equal({stream: found[stream] for stream in strays}, strays)
    np.testing.assert_array_equal(found[product], expected[product])
    wide = factors.astype(np.float32)
    assert (found[product] != np.float16(wide @ wide[:, ::-1].swapaxes(1, 2) / 8)).any()


def test_random_kernels_agree_with_the_engine(sdk):
    check_random_kernels([3, 9, 11, 17])


def test_a_stencil_on_all_tiles_is_a_few_lines(tmp_path):
    folder = popxl.export_poplar(tile_stencil.build(block=8).ir, tmp_path)
    graphs, tables, codelets = (
        (folder / name).read_text() for name in ("graphs_0.cpp", "graphs.h", "codelets.cc")
    )
    assert (graphs.count("computeSet("), graphs.count("rowsAt("), graphs.count("onTiles(") < 16) == (
        2,
        4,
        True,
    )
    assert "kTable0 = joined({{0, 1472, 1}});" in tables
    assert len(graphs) + len(tables) < 12_000
    average = codelets[codelets.index("_average : public Vertex") :]
    assert "Input<Vector<float>> above_0;" in average
    assert "scratch" not in average, "the concatenations take no memory"
    assert re.search(r"result_0\[8 \* i0 \+ i1 \+ 9\] = \(block_0\[.*\]\) \* 0.25f;", average)

    with popxl.Ir().main_graph as main:
        store(popxl.variable(1.0))
    assert not (popxl.export_poplar(main.ir, tmp_path) / "codelets.cc").exists()


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (lambda x: ops.cast(ops.cast(x, popxl.float64) * 2, x.dtype), "the IPU has no float64"),
        (
            lambda x: ops.pow2scale_cast_to_fp8(x, popxl.constant(0), popxl.float8_143),
            "a vertex only moves float8",
        ),
    ],
)
def test_what_a_vertex_cannot_do_is_an_error_at_its_line(ir, tmp_path, kernel, reason):
    store(tiles.map(kernel, tiles.put(popxl.variable(np.ones((2, 3), np.float32)), [5, 6])).tensor)
    with pytest.raises(
        UnsupportedOpError, match=rf"A vertex cannot do the \w+ at \S+test_vertices.py:\d+: {reason}"
    ):
        popxl.export_poplar(ir, tmp_path)
