"""Strided views of buffers, and their algebra."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from popxl import dtypes
from popxl._base.arguments import Shape

if TYPE_CHECKING:
    from popxl._ir.tensor.base import Tensor

Role = Literal["temporary", "parameter", "variable", "remote", "constant", "joined", "positions"]


@functools.lru_cache(maxsize=4096)
def row_major(shape: Shape) -> Shape:
    """The strides, in elements, of a contiguous array. An axis of size 1 has stride 0, as in every View."""
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step if size != 1 else 0)
        step *= size
    return tuple(reversed(strides))


@functools.lru_cache(maxsize=4096)
def _reach(shape: Shape, strides: Shape) -> tuple[int, int]:
    """The extent of a view whose offset is 0."""
    spans = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    low = sum([span for span in spans if span < 0])
    return (0, 0) if 0 in shape else (low, sum(spans) - low + 1)


class Buffer:
    """A contiguous run of elements. `tensor` is the one that it was made for, if any."""

    __slots__ = ("dtype", "role", "shape", "size", "tensor")

    def __init__(
        self, dtype: dtypes.dtype, shape: Shape, role: Role = "temporary", tensor: Tensor | None = None
    ) -> None:
        self.dtype = dtype
        self.shape = shape
        self.size = math.prod(shape)
        self.role = role
        self.tensor = tensor

    @property
    def nbytes(self) -> int:
        """The size in bytes."""
        return self.size * self.dtype.itemsize

    def whole(self) -> View:
        """A view of everything, in the buffer's own shape."""
        return View(self, 0, self.shape, row_major(self.shape))


class Joined(Buffer):
    """Stands for views laid end to end along an axis, where no strides can reach their elements in order.

    It has no memory. The compiler gathers the parts before a read and scatters them after a write.
    """

    __slots__ = ("axis", "parts", "plain", "roots")

    def __init__(self, parts: Sequence[View], axis: int) -> None:
        first = parts[0].shape
        length = sum(part.shape[axis] for part in parts)
        super().__init__(parts[0].dtype, (*first[:axis], length, *first[axis + 1 :]), "joined")
        self.parts = tuple(parts)
        self.axis = axis
        self.roots: frozenset[Buffer] = frozenset().union(*(part.roots for part in parts))
        separate = len(self.roots) == sum(len(part.roots) for part in parts)
        # True if it is certain, without looking at elements, that each is writable and occurs once.
        self.plain: bool = separate and all(part.plainly_writable for part in parts)

    def places(self, whole: View) -> list[tuple[View, View]]:
        """Each part with its place in `whole`, which has this buffer's shape."""
        places, start = [], 0
        for part in self.parts:
            stop = start + part.shape[self.axis]
            places.append((part, whole.slice(self.axis, range(start, stop))))
            start = stop
        return places


class View(NamedTuple):
    """Elements of a buffer, picked by an offset and strides. Both count elements."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape

    @property
    def dtype(self) -> dtypes.dtype:
        """The element type."""
        return self.buffer.dtype

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size in bytes of a copy."""
        return self.size * self.buffer.dtype.itemsize

    @property
    def contiguous(self) -> bool:
        """Whether the elements are adjacent and in row-major order."""
        return self.strides == row_major(self.shape) or 0 in self.shape

    @property
    def is_whole(self) -> bool:
        """Whether this is all of the buffer, in order."""
        buffer, _, shape, strides = self
        return (shape == buffer.shape or self.size == buffer.size) and (
            strides == row_major(shape) or 0 in shape
        )

    @property
    def broadcasts(self) -> bool:
        """Whether an axis repeats its elements."""
        return 0 in self.strides and any(
            size > 1 and not stride for size, stride in zip(self.shape, self.strides, strict=True)
        )

    @property
    def roots(self) -> frozenset[Buffer]:
        """The buffers with memory that the view may reach."""
        return self.buffer.roots if isinstance(self.buffer, Joined) else frozenset((self.buffer,))

    @property
    def plainly_writable(self) -> bool:
        """Whether it is certain at a glance that no element is constant or occurs twice."""
        open_buffer = self.buffer.plain if isinstance(self.buffer, Joined) else self.buffer.role != "constant"
        return open_buffer and not self.broadcasts

    def extent(self) -> tuple[int, int]:
        """The lowest position in the buffer, and one past the highest."""
        low, high = _reach(self.shape, self.strides)
        return self.offset + low, self.offset + high

    def transpose(self, permutation: Sequence[int]) -> View:
        """Reorder the axes."""
        shape = tuple([self.shape[axis] for axis in permutation])
        return View(self.buffer, self.offset, shape, tuple([self.strides[axis] for axis in permutation]))

    def slice(self, axis: int, positions: range) -> View:
        """Keep some positions of one axis."""
        count, stride = len(positions), self.strides[axis]
        return View(
            self.buffer,
            self.offset + (positions.start * stride if count else 0),
            (*self.shape[:axis], count, *self.shape[axis + 1 :]),
            (*self.strides[:axis], stride * positions.step if count > 1 else 0, *self.strides[axis + 1 :]),
        )

    def broadcast(self, shape: Shape) -> View:
        """Repeat along new leading axes and axes of size 1."""
        if shape == self.shape:
            return self
        return View(self.buffer, self.offset, shape, (0,) * (len(shape) - len(self.shape)) + self.strides)

    def strided_reshape(self, shape: Shape) -> View | None:
        """The same elements in another shape, if strides can express that."""
        return self if shape == self.shape else self.select(0, shape, row_major(shape))

    def reshape(self, shape: Shape) -> View:
        """The same elements in another shape, through a Joined if need be."""
        return self.strided_reshape(shape) or View(Joined([self], 0), 0, shape, row_major(shape))

    def select(self, offset: int, shape: Shape, strides: Shape) -> View | None:
        """Pick from this view as if it were a contiguous buffer, if strides can express the result."""
        if 0 in shape:
            return View(self.buffer, 0, shape, row_major(shape))
        if self.strides == row_major(self.shape):
            return View(self.buffer, self.offset + offset, shape, strides)
        picked = _select(self.shape, self.strides, offset, shape, strides)
        return picked and View(self.buffer, self.offset + picked[0], shape, picked[1])


def concatenate(parts: Sequence[View], axis: int) -> View:
    """The parts end to end."""
    return parts[0] if len(parts) == 1 else Joined(parts, axis).whole()


def _merged_axes(shape: Shape, strides: Shape) -> list[tuple[int, int]]:
    """The (size, stride) of the fewest axes that reach the same elements, innermost first."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = (axes[-1][0] * size, axes[-1][1])
        elif size != 1:
            axes.append((size, stride))
    return axes


@functools.lru_cache(maxsize=4096)
def _select(
    base_shape: Shape, base_strides: Shape, offset: int, shape: Shape, strides: Shape
) -> tuple[int, Shape] | None:
    """Split each position into one digit per base axis. Strides exist if no step ever carries over."""
    start, composed = 0, [0] * len(shape)
    steps = [abs(stride) for stride in strides]
    for size, base_stride in _merged_axes(base_shape, base_strides):
        offset, first = divmod(offset, size)
        start += first * base_stride
        low = high = first
        for axis, stride in enumerate(strides):
            steps[axis], digit = divmod(steps[axis], size)
            if stride < 0:
                low -= digit * (shape[axis] - 1)
                composed[axis] -= digit * base_stride
            else:
                high += digit * (shape[axis] - 1)
                composed[axis] += digit * base_stride
        if low < 0 or high >= size:
            return None
    return start, tuple(composed)
