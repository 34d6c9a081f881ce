import numpy as np
import scipy.ndimage

import popxl
from examples import tile_mandelbrot, tile_stencil


def test_the_stencil_on_all_tiles_follows_scipy():
    ir, plate, result = tile_stencil.build(block=3, steps=4)
    heat = expected = np.random.default_rng(0).random(plate.shape, np.float32)
    for _ in range(4):
        expected = scipy.ndimage.convolve(
            expected, np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]]) / 4, mode="wrap"
        )
    with popxl.Session(ir, "ipu_model") as session:
        np.testing.assert_allclose(session.run({plate: heat})[result], expected, atol=1e-6)
    profile = session.profile()
    assert {(each.tiles, each.executions, each.imbalance) for each in profile.compute_sets} == {(1472, 4, 1)}
    (halos,) = (share for share in profile.by_op if share.name == "tiles.exchange")
    assert halos.exchange_cycles == 4 * 4 * 3  # a word to a cycle


def test_mandelbrot_follows_numpy_and_its_report_shows_the_imbalance():
    ir, real, imaginary, counts = tile_mandelbrot.build(32, 92, limit=60)
    a, b = tile_mandelbrot.points(32, 92)
    x, y, expected = np.zeros_like(a), np.zeros_like(a), np.zeros(a.shape, int)
    for _ in range(60):
        inside = x * x + y * y <= 4
        x, y = np.where(inside, x * x - y * y + a, x), np.where(inside, 2 * x * y + b, y)
        expected += inside
    with popxl.Session(ir, "ipu_model") as session:
        np.testing.assert_array_equal(session.run({real: a, imaginary: b})[counts], expected)
    profile = session.profile()
    (compute_set,) = profile.compute_sets
    assert compute_set.imbalance > 2
    assert np.corrcoef(profile.ipus[0].tile_cycles, expected.reshape(1472, 2).sum(1))[0, 1] > 0.999
    assert "is imbalanced" in profile.summary()
