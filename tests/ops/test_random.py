"""The statistics of the random ops. Their rows in the table fix the exact draws."""

import numpy as np
import pytest
import torch

import popxl
from popxl import ops
from popxl.backends import CpuBackend
from popxl.ops.threefry import random_bits, threefry
from tests.compiler.programs import optimised
from tests.ops import random_oracle
from tests.ops.programs import build, evaluate

SEED = np.uint32([0, 0])
COUNT = 100_000
FOUR_SIGMA = 4 / np.sqrt(COUNT)

# Random123's known answers: counter, key, then the result after 13 and after 20 rounds.
KNOWN = [
    ((0, 0), (0, 0), (0x9D1C5EC6, 0x8BD50731), (0x6B200159, 0x99BA4EFE)),
    ((2**32 - 1,) * 2, (2**32 - 1,) * 2, (0xFD36D048, 0x2D17272C), (0x1CB996FC, 0xBB002BE7)),
    ((0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344), (0xBA3E4725, 0xF27D669E), (0xC4923A9C, 0x483DF7A0)),
]


def drawn(function, seed=SEED, **options):
    return evaluate(function, seed, **options)["engine"]


def distance_from_uniform(fractions):
    """The Kolmogorov-Smirnov statistic, which exceeds 2 about once in 1500 times."""
    return np.abs(np.sort(fractions) - np.linspace(0, 1, fractions.size)).max() * np.sqrt(fractions.size)


@pytest.mark.parametrize(("counter", "key", "after_13", "after_20"), KNOWN)
def test_known_answers(counter, key, after_13, after_20):
    assert random_oracle.threefry(key, counter, rounds=20) == after_20
    for words in evaluate(threefry, np.uint32(key), *np.uint32(counter)).values():
        assert tuple(words) == after_13


def test_uniform_floats():
    (values,) = drawn(lambda seed: ops.random_uniform(seed, [COUNT], -3e38, 3e38))
    fractions = values.astype(float) / 6e38 + 0.5
    assert distance_from_uniform(fractions) < 2
    for lag in (1, 2, 64, 1024):
        assert abs(np.corrcoef(fractions[lag:], fractions[:-lag])[0, 1]) < FOUR_SIGMA


def test_rounding_never_leaves_the_interval():
    narrow, point = drawn(
        lambda seed: [ops.random_uniform(seed, [999], 0.1, high, popxl.float16) for high in (0.1003, 0.1)]
    )
    assert 0.1 <= float(narrow.min()) < float(narrow.max()) <= 0.1003
    assert (point == np.float16(0.1)).all()


def test_uniform_integers_include_both_ends():
    (values,) = drawn(lambda seed: ops.random_uniform(seed, [COUNT], -2, 2, popxl.int32))
    found, counts = np.unique(values, return_counts=True)
    assert found.tolist() == [-2, -1, 0, 1, 2]
    np.testing.assert_allclose(counts / COUNT, 0.2, atol=0.4 * FOUR_SIGMA)


def test_normal():
    (values,) = drawn(lambda seed: ops.random_normal(seed, [COUNT], 3, 2))
    assert distance_from_uniform(torch.special.ndtr(torch.tensor((values - 3) / 2)).numpy()) < 2
    assert 3.7 < np.abs(values - 3).max() / 2 < 6


@pytest.mark.parametrize("p", [0.01, 0.5, 0.9])
def test_dropout_keeps_the_mean(p):
    (values,) = drawn(lambda seed: ops.dropout(popxl.constant(np.ones(COUNT)), seed, p))
    assert np.unique(values).tolist() == [0, np.float32(1 / (1 - p))]
    assert abs(np.mean(values == 0) - p) < FOUR_SIGMA * np.sqrt(p * (1 - p))


def test_neighbouring_seeds_and_children_are_unrelated():
    def streams(seed):
        seeds = [seed, seed + 1, seed + np.uint32([0, 1]), seed + np.uint32([1, 0])]
        children = [child for parent in seeds for child in ops.split_random_seed(parent)]
        return [ops.concat(children), *(ops.random_uniform(s, [COUNT]) for s in seeds + children)]

    words, *values = drawn(streams)
    assert len(set(words.tolist())) == words.size
    assert np.abs(np.corrcoef(values) - np.eye(len(values))).max() < FOUR_SIGMA


def test_a_draw_depends_only_on_the_seed_and_the_position():
    def draws(seed):
        return [
            ops.random_normal(seed, shape).flatten()[:12] for shape in [(12,), (12,), (3, 4), (5, 2, 700)]
        ]

    values = np.stack(drawn(draws, np.stack([SEED, SEED]), replicas=2))
    assert (values == values[0, 0]).all()


def test_a_draw_is_the_same_on_every_run_and_device():
    ir, feeds, (output,) = build(lambda seed: ops.random_uniform(seed, [9]), [SEED])
    expected = random_oracle.fractions(SEED, (9,))[0].astype(np.float32)
    for device in ("cpu", "ipu_model"):
        with popxl.Session(ir, device) as session:
            for _ in range(2):
                np.testing.assert_array_equal(session.run(feeds)[output], expected)


def test_a_split_is_a_tuple_of_any_length():
    def split(seed):
        assert ops.split_random_seed(seed, 0) == ()
        assert type(ops.split_random_seed(seed)) is tuple
        return ops.split_random_seed(seed)

    assert len(drawn(split)) == 2


def test_positions_beyond_32_bits_reach_the_generator():
    ir, _, _ = build(lambda seed: random_bits(seed, (2**33,)), [SEED])
    program = popxl.compiler.compile(ir, popxl.CompilationOptions(backend=CpuBackend()))
    (counter,) = [i.operands[0] for i in program.main.body if i.kind.name == "iota"]
    assert counter.dtype is popxl.uint64


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_dropout_is_one_pass_over_the_tensor(dtype):
    ir, _, _ = build(lambda t, seed: ops.dropout(t, seed, 0.1), [np.zeros((64, 100), dtype), SEED])
    body = optimised(ir)[-1].body
    assert [i.kind.name for i in body if i.operands[-1].size == 6400] == ["host_load", "map", "host_store"]
