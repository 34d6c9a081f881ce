import numpy as np
import pytest
from numpy.testing import assert_array_equal

from popxl_addons import array_munging as munging

X = np.arange(4 * 6 * 2).reshape(4, 6, 2)


@pytest.mark.parametrize("axis", [1, -2])
def test_shards_are_slices_and_join_again(axis):
    shards = munging.shard(X, 3, axis)
    assert_array_equal(shards, [X[:, 0:2], X[:, 2:4], X[:, 4:6]])
    assert_array_equal(munging.unshard(shards, axis), X)
    assert_array_equal(munging.unshard_arrays([piece[None] for piece in shards], axis), X)


def test_shards_of_a_transposed_array_are_contiguous():
    assert munging.shard(X.T, 2, 0).flags.c_contiguous


def test_shards_in_two_dimensions():
    shards = munging.shard2D(X, 2, 3, 0, -2)
    assert_array_equal(shards[1 * 3 + 2], X[2:4, 4:6])
    assert_array_equal(munging.split2D(X, 2, 3, 0, -2)[0][1], X[0:2, 2:4])
    assert_array_equal(munging.unshard2D(shards, 2, 3, 0, -2), X)


def test_repeats():
    assert munging.repeat(np.array([1, 2]), 2).tolist() == [[1, 2], [1, 2]]
    assert munging.repeat(np.array([1, 2]), 3, -1).tolist() == [[1, 1, 1], [2, 2, 2]]
    assert munging.repeat_axis(np.array([[1, 2]]), 2, -1).tolist() == [[1, 2, 1, 2]]


@pytest.mark.parametrize(
    ("repeats", "shards", "mode", "rows"),
    [
        (2, 3, "contiguous", [0, 1, 2, 0, 1, 2]),
        (2, 2, "strided", [0, 0, 1, 1]),
        (2, 3, "strided", [0, 2, 1, 1, 0, 2]),
    ],
)
def test_repeated_shards(repeats, shards, mode, rows):
    assert munging.repeat_shard(np.arange(shards), repeats, shards, 0, mode).tolist() == [[r] for r in rows]


def test_tensor_parallel_data_goes_to_neighbours_and_comes_back():
    items = np.array([[10], [20], [30], [40]])
    laid_out = munging.tensor_parallel_input(items, 2, 4, lambda copy, rank: copy.__isub__(rank))
    assert laid_out[..., 0].tolist() == [[10, 9, 20, 19], [30, 29, 40, 39]]
    assert_array_equal(munging.tensor_parallel_output(laid_out, 2, 2, 4, (1,)), items)
    assert munging.tensor_parallel_output(laid_out, 2, 2, 4, (), False, 1).tolist() == [[10, 9], [20, 19]]
    assert munging.tensor_parallel_input(items[:1], 2, 2).shape == (2, 1)
    assert munging.tensor_parallel_input(items[:1], 1, 1).shape == (1,)


def test_padding_and_squeezing():
    assert munging.pad_axis(np.array([[1], [2]]), 2, -1, 7).tolist() == [[1, 7], [2, 7]]
    assert munging.squeeze_safe(np.ones((1, 2, 1)), [0, 1]).shape == (2, 1)
    assert munging.squeeze_safe(np.ones((1, 2, 1))).shape == (2,)
    assert munging.handle_negative_axis(X, -1) == 2
    for array, axis in ((X, 3), (X, -4), (np.array(1), 0)):
        with pytest.raises(IndexError, match=f"no axis {axis}"):
            munging.handle_negative_axis(array, axis)
    with pytest.raises(AssertionError, match="longer than 3"):
        munging.pad_axis(X, 3, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: munging.shard(X, 4, 1), "4 equal pieces"),
        (lambda: munging.shard(X, 2, 3), "no axis 3"),
        (lambda: munging.unshard2D(X, 2, 3, 0, 1), "6 rows"),
        (lambda: munging.repeat_shard(X, 2, 2, 0, "other"), "contiguous"),
        (lambda: munging.tensor_parallel_input(X, 3, 4), "must divide"),
        (lambda: munging.tensor_parallel_input(X, 1, 3), "there are 4"),
        (lambda: munging.tensor_parallel_output(X, 1, 8, 4, ()), "must divide"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
