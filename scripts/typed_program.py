"""What a type checker must make of a user's program. `make test-install` has mypy read it, and nothing runs it.

mypy reports an `ignore` that is not needed, so each of them asserts that its line is refused.
"""

import numpy as np
from typing_extensions import assert_type

import popxl
import popxl_addons as addons
from popxl import Tensor, ops
from popxl.tensor import Variable
from popxl_addons.layers import Linear


class Pair(addons.Module):
    """A user's module."""

    def build(self, x: Tensor, scale: float = 1) -> tuple[Tensor, Tensor]:
        """Two results."""
        return x, x * scale


def updates() -> None:
    """`+=` keeps a variable."""
    v = popxl.variable(0.0)
    v += 1
    assert_type(v, Variable)
    v -= 1  # type: ignore[misc]  # this makes a new tensor


def modules(x: Tensor, unknown: addons.Module) -> None:
    """A call has the signature of `build`."""
    assert_type(Linear(2)(x), Tensor)
    assert_type(Pair()(x, scale=2), tuple[Tensor, Tensor])
    Pair()(x, factor=2)  # type: ignore[call-arg]
    unknown(x, factor=2)
    popxl.gir().create_graph(Pair(), x)


def gradients(x: Tensor, tree: addons.NamedTensors) -> None:
    """They are arranged as `wrt` is."""
    assert_type(addons.backward(x, x), Tensor)
    assert_type(addons.backward(x, (x, x)), list[Tensor])
    assert_type(addons.backward(x, tree), addons.NamedTensors)


def dtypes(x: Tensor) -> None:
    """NumPy's spellings are accepted."""
    popxl.h2d_stream((2,), np.float32)
    popxl.variable(0, "float16")
    ops.cast(x, np.dtype("int32"))
    ops.cast(x, 32)  # type: ignore[arg-type]


def settings(ir: popxl.Ir) -> None:
    """Misspelt names are refused."""
    ir.num_host_transfer = 3  # type: ignore[attr-defined]
    ir.options.numIoTiles = 3  # type: ignore[attr-defined]
