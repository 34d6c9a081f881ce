import numpy as np
import pytest

from tests.engine.harness import run_kernel
from tests.engine.layouts import (
    ONE_OF_EACH_SIZE,
    assert_same_bits,
    random_array,
    random_input,
    random_output,
    random_shape,
)


def check_copy(x):
    y = np.zeros(x.shape, x.dtype)
    run_kernel("copy", [x], [y])
    assert_same_bits(y, x)


@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
def test_any_layouts(dtype):
    rng = np.random.default_rng(0)
    for _ in range(200):
        shape = random_shape(rng)
        x, y = random_input(rng, shape, dtype), random_output(rng, shape, dtype)
        run_kernel("copy", [x], [y])
        assert_same_bits(y, x)


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
def test_transposes_write_only_their_target(isa, dtype):
    rng = np.random.default_rng(0)
    sides = [2, 3, 4, 5, 7, 8, 9, 16, 31, 67, 130]
    for rows in sides:
        for columns in sides:
            x = random_array(rng, (columns, rows), dtype).T
            check_copy(x)
            frame = np.zeros((rows + 2, columns + 2), dtype)
            run_kernel("copy", [x], [frame[1:-1, 1:-1]])
            assert_same_bits(frame, np.pad(x, 1))


def test_rows_of_every_short_length():
    x = random_array(np.random.default_rng(0), (5, 80), "uint8")
    for length in range(1, 80):
        check_copy(x[:, :length])


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_large(set_threads, threads, dtype):
    set_threads(threads)
    x = random_array(np.random.default_rng(0), (9, 3, 70, 101), dtype)
    channels_last = x.transpose(0, 2, 3, 1)
    for view in [x, x.T, x[..., ::-1], channels_last, channels_last.copy().transpose(0, 3, 1, 2)]:
        check_copy(view)
    check_copy(np.broadcast_to(x[:1, :1, :1, :1], x.shape))


def test_a_broadcast_target_takes_the_last_value(set_threads):
    set_threads(3)
    x, y = np.arange(300_000), np.zeros(1, np.int64)
    run_kernel("copy", [x], [np.broadcast_to(y, x.shape)])
    assert y[0] == x[-1]


@pytest.mark.parametrize(
    ("reads", "message"),
    [([np.zeros(4)], "one shape"), ([np.zeros(3, "int64")], "and dtype"), ([], "reads one")],
)
def test_refusals(reads, message):
    with pytest.raises(ValueError, match=f"copy: .*{message}"):
        run_kernel("copy", reads, [np.zeros(3)])
