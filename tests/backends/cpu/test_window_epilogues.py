"""A map that runs inside a convolution or a pool sees the channels last, which must not show in its values."""

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.building import numbered, values
from tests.compiler.programs import built, optimised, store

IMAGE = numbered(2, 3, 4, 4) + 1

# Our op, and its result for IMAGE.
WINDOWS = {
    "conv": (lambda x: ops.conv(x, popxl.constant(2 * np.eye(3).reshape(3, 3, 1, 1))), 2 * IMAGE),
    "max_pool": (lambda x: ops.max_pool(x, (2, 2), (2, 2)), IMAGE[:, :, 1::2, 1::2]),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_a_bias_is_an_epilogue(name):
    (main,) = optimised(built(lambda x: store(WINDOWS[name][0](popxl.variable(IMAGE)) + 1)))
    assert f"{name}+map" in [instruction.kind.name for instruction in main.body]


@pytest.mark.parametrize("name", WINDOWS)
def test_positions_are_counted_in_the_tensors_own_order(ir, name):
    window, expected = WINDOWS[name]
    y = window(popxl.variable(IMAGE))
    (found,) = values(y + ops.arange(float(y.nelms)).reshape(y.shape))
    np.testing.assert_array_equal(found, expected + numbered(*y.shape))


@pytest.mark.parametrize("name", WINDOWS)
def test_dropout_drops_what_it_would_of_any_other_tensor(ir, name):
    window, expected = WINDOWS[name]
    seed = popxl.variable([1, 2], popxl.uint32)
    fused, alone = (
        ops.dropout(t, seed, 0.5) for t in (window(popxl.variable(IMAGE)), popxl.variable(expected))
    )
    np.testing.assert_array_equal(*values(fused, alone))
