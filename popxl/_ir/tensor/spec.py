"""The type of a tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from popxl import dtypes
from popxl._base.arguments import Shape, as_shape

_KEYS = ("shape", "dtype", "meta_shape")


class TensorSpec(Mapping[str, Any]):
    """A shape, a dtype and, for a replica's shard, the shape of the whole (`meta_shape`).

    It is also a mapping of those three names, so `graph_input(**spec)` works.
    """

    _tensor_hint = "A spec has no value: ops.init(**spec) or popxl.graph_input(**spec) makes a tensor"
    __slots__ = _KEYS

    shape: Shape
    dtype: dtypes.dtype
    meta_shape: Shape

    def __init__(
        self, shape: Iterable[int], dtype: dtypes.DTypeLike, meta_shape: Iterable[int] | None = ()
    ) -> None:
        self.shape = as_shape(shape)
        self.dtype = dtypes.dtype.as_dtype(dtype)
        unsharded = meta_shape is None or (type(meta_shape) is tuple and not meta_shape)
        self.meta_shape = () if unsharded else as_shape(meta_shape, "meta_shape")

    def to_dict(self) -> dict[str, Any]:
        """The three fields by name."""
        return dict(self)

    def to_tuple(self) -> tuple[Shape, dtypes.dtype, Shape]:
        """The three fields in order."""
        return self.shape, self.dtype, self.meta_shape

    def __getitem__(self, key: str) -> Any:
        if key not in _KEYS:
            raise KeyError(key)
        return getattr(self, key)

    def __iter__(self) -> Iterator[str]:
        return iter(_KEYS)

    def __len__(self) -> int:
        return len(_KEYS)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, TensorSpec):
            return self is other or self.to_tuple() == other.to_tuple()
        return super().__eq__(other)

    def __hash__(self) -> int:
        return hash(self.to_tuple())

    def __repr__(self) -> str:
        return f"TensorSpec(shape={self.shape}, dtype={self.dtype}, meta_shape={self.meta_shape})"

    def __str__(self) -> str:
        shard = f" shard of {list(self.meta_shape)}" if self.meta_shape else ""
        return f"{self.dtype.name}{list(self.shape)}{shard}"


def nbytes_of(spec: TensorSpec) -> int:
    """The size of a tensor on one replica."""
    return math.prod(spec.shape) * spec.dtype.itemsize
