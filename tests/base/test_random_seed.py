import numpy as np
import pytest

import popxl
from popxl.random_seed import two_uint32_to_uint64, uint64_to_two_uint32


@pytest.mark.parametrize(
    ("counts", "shape"), [((1, 1, 1), (2,)), ((3, 1, 4), (3, 4, 2)), ((2, 3, 4), (2, 3, 4, 2))]
)
def test_seeds_are_the_generators_raw_words(counts, shape):
    seeds = popxl.create_seeds(40, 2, *counts)
    assert (seeds.shape, seeds.dtype) == (shape, np.uint32)
    words = np.random.PCG64(42).random_raw(np.prod(counts)).tolist()
    assert seeds.reshape(-1, 2).tolist() == [[word >> 32, word & 0xFFFFFFFF] for word in words]


def test_the_high_word_comes_first():
    assert uint64_to_two_uint32(np.uint64(2**64 - 2)) == (2**32 - 1, 2**32 - 2)
    assert two_uint32_to_uint64(*np.uint32([2**32 - 1, 2**32 - 2])) == 2**64 - 2


@pytest.mark.parametrize(
    "call",
    [
        lambda: uint64_to_two_uint32(-1),
        lambda: uint64_to_two_uint32(2**64),
        lambda: two_uint32_to_uint64(2**32, 0),
        lambda: two_uint32_to_uint64(0, -1),
    ],
)
def test_words_out_of_range(call):
    with pytest.raises(ValueError, match="must lie in"):
        call()
