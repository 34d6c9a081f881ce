import numpy as np
import torch

from popxl import ops
from popxl.errors import DTypeError, ShapeError
from tests.ops.oracles import MOVED
from tests.ops.table import Case, Input, Reject, given


def places(shape, starts, axes, sizes):
    """The row-major position of each element of the window, and whether the window starts inside."""
    numbers, inside = np.arange(np.prod(shape)).reshape(shape), True
    for start, axis, size in zip(np.ravel(starts).astype(int), axes, sizes, strict=True):
        numbers = np.take(numbers, start + np.arange(size), axis, mode="wrap")
        inside &= bool(0 <= start < shape[axis])
    return torch.from_numpy(numbers), inside


def window(name, shape, starts, axes, sizes, index_dtype="int32", update=None, rejects=(), **fields):
    """The rows of the slice and of the update."""
    picked, inside = places(shape, starts, axes, sizes)

    def read(t, _):
        return t.flatten()[picked] * inside

    def write(t, _, new):
        return t.flatten().index_put((picked.flatten(),), new.flatten()).reshape(shape) if inside else t

    inputs = [shape, given(starts, index_dtype, differentiable=False)]
    kwargs = {"axes": axes, "sizes": sizes, "no_overlap": len(axes) == 1}
    fields = {"name": name, "exact": True, "saves": 1, "twice": False, **fields}
    reading, writing = (kwargs if inside else {**kwargs, key: True} for key in ("zero_OOR", "skip_OOR"))
    yield Case(
        ops.dynamic_slice, read, inputs, reading, rejects=[r for r in rejects if not r.inputs], **fields
    )
    inputs = [*inputs, update or picked.shape]
    yield Case(
        ops.dynamic_update, write, inputs, writing, in_place=ops.dynamic_update_, rejects=rejects, **fields
    )


START = given(1, "int32")

CASES = [
    *window(
        "elements_not_multiples",
        (2, 7, 3),
        2,
        [-2],
        [3],
        also=MOVED,
        twice=True,
        rejects=[
            Reject(ShapeError, axes=[3]),
            Reject(ShapeError, sizes=[8]),
            Reject(ShapeError, sizes=[3, 1]),
            Reject(ShapeError, axes=[0, 1], sizes=[1, 3]),
            Reject(ShapeError, [(2, 7, 3), START, (2, 2, 3)]),
            Reject(ShapeError, [(2, 7, 3), START, (3, 3)]),
            Reject(DTypeError, [(2, 7, 3), START, Input((2, 3, 3), dtype="float16")]),
        ],
    ),
    *window("without_the_leading_one", (4, 5), [3], [0], [1], "uint32", update=(5,)),
    *window("two_axes_that_wrap", (4, 2, 5), [[4], [3]], [2, 0], [3, 2], "int64"),
    *window("float_index", (5,), [3.0], [0], [5], "float32"),
    *window("past_the_end", (4, 3), [1, 3], [0, 1], [2, 2], dtypes=["float32"]),
    *window("beyond_32_bits", (4, 3), 2**32 + 1, [0], [2], "int64", dtypes=["float32"]),
    *window("negative", (4, 3), -1, [0], [2], dtypes=["float32"]),
    *window("negative_single", (4, 3), -1, [0], [1], dtypes=["float32"]),
]
