"""poprand's numbers are not the engine's, so they are held to their distributions and to one mask for a seed."""

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.backends.poplar.test_export import graph_code
from tests.building import store

SHAPE = (48, 100)
RANGES = [(-3, 2, popxl.int32), (250, 255, popxl.uint8), (2**32 - 6, 2**32 - 1, popxl.uint32)]


def load(shape, dtype=popxl.float32):
    return ops.host_load(popxl.h2d_stream(shape, dtype))


def masks(seed):
    """One dropout wherever it can be drawn again, on operands that are laid out in other ways."""
    ir, ones = popxl.gir(), popxl.variable(np.ones(SHAPE, np.float32))
    product = ones @ popxl.constant(np.eye(SHAPE[1], dtype=np.float32))
    forward = ir.create_graph(lambda t, seed: ops.dropout(t, seed, 0.25), ones, seed)
    backward = popxl.transforms.autodiff(forward, grads_required=forward.inputs[:1])
    site = ops.call_with_info(forward, product, seed)
    found = {
        "forward": site.outputs[0],
        "gradient": ops.call(backward.graph, ones, inputs_dict=backward.inputs_dict(site))[0],
        "recomputed": ops.call(forward, ones, seed)[0],
        "transposed": ops.dropout(popxl.variable(np.ones(SHAPE[::-1], np.float32)).T, seed, 0.25),
        "shaped": ops.shaped_dropout(ops.stack([ones, ones]), seed, SHAPE, 0.25)[1],
    }
    sinks = {name: store(t) for name, t in found.items()}
    with popxl.ipu(1):
        sinks["another IPU"] = store(ops.dropout(product.copy_to_ipu(1), seed.copy_to_ipu(1), 0.25))
    with popxl.io_tiles():
        sinks["IO tiles"] = store(ops.dropout(ops.io_tile_copy(ones), ops.io_tile_copy(seed), 0.25))
    return sinks


@pytest.fixture(scope="module")
def runs(sdk):
    """The results for a seed, for that seed again, and for one that differs in a bit."""
    ir = popxl.Ir()
    ir.options.numIOTiles = 32
    with ir.main_graph:
        seed = ops.host_load(source := popxl.h2d_stream((2,), popxl.uint32))
        drawn = {
            "uniform": ops.random_uniform(seed, SHAPE, -1, 3),
            "narrow": ops.random_uniform(seed, SHAPE, 0.1, 0.1003, popxl.float16),
            "normal": ops.random_normal(seed, SHAPE, 2, 3, popxl.float16),
            **{dtype: ops.random_uniform(seed, SHAPE, low, high, dtype) for low, high, dtype in RANGES},
            "children": ops.stack(ops.split_random_seed(seed, 3)),
            "child": ops.create_random_seed(seed, popxl.constant(2, popxl.uint32)),
        }
        sinks = {**masks(seed), **{name: store(t) for name, t in drawn.items()}}
    with popxl.Session(ir, "ipu_hw") as session:
        outputs = [session.run({source: np.array(words, np.uint32)}) for words in ([0, 0], [0, 0], [0, 1])]
    return [{name: output[sink] for name, sink in sinks.items()} for output in outputs]


def test_a_seed_gives_one_mask_everywhere(runs):
    first = runs[0]
    np.testing.assert_allclose(np.unique(first["forward"]), [0, 4 / 3])
    assert np.mean(first["forward"] == 0) == pytest.approx(0.25, abs=0.03)
    for name in ("gradient", "recomputed", "transposed", "shaped", "another IPU", "IO tiles"):
        np.testing.assert_array_equal(first[name], first["forward"], name)


def test_draws_repeat_for_a_seed_and_differ_for_another(runs):
    first, again, other = runs
    for name, values in first.items():
        np.testing.assert_array_equal(again[name], values)
        assert np.mean(other[name] != values) > 0.3, name


def test_draws_follow_their_distributions(runs):
    first = runs[0]
    shares = np.histogram(first["uniform"], 4, (-1, 3))[0] / first["uniform"].size
    assert shares.sum() == pytest.approx(1)
    np.testing.assert_allclose(shares, 0.25, atol=0.03)
    assert 0.1 <= float(first["narrow"].min()) < float(first["narrow"].max()) <= 0.1003
    normal = first["normal"].astype(np.float64)
    np.testing.assert_allclose([normal.mean(), normal.std()], [2, 3], atol=0.2)
    for low, high, dtype in RANGES:
        assert np.unique(first[dtype]).tolist() == list(range(low, high + 1))


def test_children_of_seeds_are_unrelated(runs):
    first, _, other = runs
    np.testing.assert_array_equal(first["child"], first["children"][2])
    assert len({*first["children"].flat, *other["children"].flat, 0, 1}) == 14
    assert 0.35 < np.unpackbits((first["children"] ^ other["children"]).view(np.uint8)).mean() < 0.65


@pytest.mark.parametrize(("asks", "target"), [(False, "ipu"), (True, "ipu"), (False, "ipu_model")])
def test_each_draw_is_one_call_and_a_split_a_few(ir, tmp_path, monkeypatch, asks, target):
    monkeypatch.setenv("POPXL_POPLAR_TARGET", target)
    ir.options.portableRandomNumbers, is_portable = asks, asks or target != "ipu"
    first, second = ops.split_random_seed(load((2,), popxl.uint32))
    code = graph_code(ir, tmp_path, ops.dropout(load(SHAPE), first, 0.1), ops.random_normal(second, SHAPE))
    assert code.count("poprand::dropout") == code.count("poprand::normal") == (not is_portable)
    assert (code.count("popops::map") > 5) == is_portable
