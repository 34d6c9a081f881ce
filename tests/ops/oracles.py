"""Pieces of oracles that several families share."""

import numpy as np
import torch

from tests.ops.table import Input, between

# A few dtypes of each size and kind, for ops that only move elements.
MOVED = ("bool", "float8_143", "int16", "uint64", "complex128")


def rearranged(function):
    """A differentiable oracle from a NumPy function that only picks and moves its first input's elements."""

    def oracle(t, *others):
        places = function(np.arange(t.numel()).reshape(t.shape), *[other.numpy() for other in others])
        return t.flatten()[torch.from_numpy(np.array(places))]

    return oracle


def indices(shape, size, dtype="int32"):
    """An operand of positions on an axis of this size."""
    return Input(shape, between(0, size), dtype, differentiable=False)
