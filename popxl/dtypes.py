"""Element types."""

from __future__ import annotations

import builtins
import functools
import sys
from typing import Any, TypeAlias

import numpy as np

__all__ = [
    "bfloat16",
    "bool",
    "complex64",
    "complex128",
    "double",
    "dtype",
    "float",
    "float8_143",
    "float8_152",
    "float16",
    "float32",
    "float64",
    "half",
    "int8",
    "int16",
    "int32",
    "int64",
    "np_dtype_float8_143",
    "np_dtype_float8_152",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]

np_dtype_float8_143 = np.dtype([("float8_143", "u1")])
np_dtype_float8_152 = np.dtype([("float8_152", "u1")])

_BY_NAME: dict[str, dtype] = {}
_STRUCTURED = {"float8_143": np_dtype_float8_143, "float8_152": np_dtype_float8_152}
_POPART_NAMES = {"FLOAT": "float32", "DOUBLE": "float64"}


class dtype:
    """The type of a tensor's elements. Each is a singleton, such as `popxl.float32`."""

    _name: str
    _kind: str  # NumPy's letter, which is f for every real float
    _itemsize: int

    def __init__(self) -> None:
        raise TypeError("dtypes cannot be constructed: use one such as popxl.float32, or dtype.as_dtype")

    @property
    def name(self) -> str:
        """The canonical name, such as `"float32"`."""
        return self._name

    @property
    def itemsize(self) -> int:
        """Bytes per element."""
        return self._itemsize

    @property
    def is_complex(self) -> builtins.bool:
        """Whether this is complex64 or complex128."""
        return self._kind == "c"

    @property
    def is_int(self) -> builtins.bool:
        """Whether this is a signed or unsigned integer. bool is not."""
        return self._kind in "iu"

    @property
    def is_floating_point(self) -> builtins.bool:
        """Whether this is a real floating-point type, float8 and bfloat16 included."""
        return self._kind == "f"

    @property
    def is_signed(self) -> builtins.bool:
        """Whether values can be negative."""
        return self._kind in "ifc"

    @property
    def compute_dtype(self) -> dtype:
        """What arithmetic on this dtype is done in: float32 for the narrower floats, and otherwise itself."""
        return float32 if self.is_floating_point and self._itemsize < float32.itemsize else self

    @functools.cached_property
    def _numpy(self) -> np.dtype[Any]:
        if self is bfloat16:
            import ml_dtypes  # noqa: F401 (it teaches NumPy the name)
        return _STRUCTURED.get(self._name) or np.dtype(self._name)

    @classmethod
    def from_name(cls, name: str) -> dtype:
        """The dtype with this canonical name."""
        if name not in _BY_NAME:
            raise ValueError(f"there is no dtype named {name!r}; the names are {', '.join(_BY_NAME)}")
        return _BY_NAME[name]

    @classmethod
    def as_dtype(cls, type_value: Any) -> dtype:
        """The dtype for a name, a NumPy, torch, popart or Python type, or an array. It never downcasts."""
        if isinstance(type_value, dtype):
            return type_value
        found = _find(type_value)
        if found is None:
            raise ValueError(f"popxl has no dtype for {type_value!r}")
        return found

    def as_numpy(self) -> np.dtype[Any]:
        """The NumPy dtype. For float8 it is a structured dtype of one byte, and bfloat16 is that of `ml_dtypes`."""
        return self._numpy

    def as_torch(self) -> Any:
        """The torch dtype."""
        import torch

        if self in (uint16, uint32, uint64, float8_143, float8_152):
            raise TypeError(f"{self} has no torch equivalent")
        return getattr(torch, self._name)

    def __repr__(self) -> str:
        return f"popxl.dtypes.{self._name}"

    def __reduce__(self) -> str:
        return self._name


# An argument that goes through `as_dtype`: `popxl.float32`, `np.float32`, `np.dtype("f4")` or `"float32"`.
DTypeLike: TypeAlias = dtype | np.dtype[Any] | type | str


def _find(value: Any) -> dtype | None:
    torch = sys.modules.get("torch")
    if isinstance(value, np.ndarray | np.generic) or (torch and isinstance(value, torch.Tensor)):
        value = value.dtype
    if torch and isinstance(value, torch.dtype):
        name = str(value).removeprefix("torch.")
        return _BY_NAME.get(name) or FLOAT8_BY_STANDARD_NAME.get(name)
    if type(value).__name__ == "DataType":
        return _BY_NAME.get(_POPART_NAMES.get(value.name, value.name.lower()))
    if value is builtins.float or value is int:
        return float32 if value is builtins.float else int64
    if isinstance(value, str) and value in _BY_NAME:
        return _BY_NAME[value]
    if not isinstance(value, str | type | np.dtype):
        return None
    try:
        numpy = np.dtype(value)
        name = next((name for name, known in _STRUCTURED.items() if numpy == known), numpy.name)
        return _BY_NAME.get(name) or FLOAT8_BY_STANDARD_NAME.get(name)
    except (TypeError, ValueError, SyntaxError):  # NumPy parses strings
        return None


def _define(name: str, kind: str = "", itemsize: int = 0) -> dtype:
    """Only a dtype that NumPy lacks needs its kind and size spelt out."""
    defined = _BY_NAME[name] = object.__new__(dtype)
    defined._name = name
    defined._kind, defined._itemsize = kind or np.dtype(name).kind, itemsize or np.dtype(name).itemsize
    return defined


bool = _define("bool")
int8 = _define("int8")
int16 = _define("int16")
int32 = _define("int32")
int64 = _define("int64")
uint8 = _define("uint8")
uint16 = _define("uint16")
uint32 = _define("uint32")
uint64 = _define("uint64")
float8_143 = _define("float8_143", "f", 1)
float8_152 = _define("float8_152", "f", 1)
bfloat16 = _define("bfloat16", "f", 2)
float16 = half = _define("float16")
float32 = float = _define("float32")
float64 = double = _define("float64")
complex64 = _define("complex64")
complex128 = _define("complex128")

# What torch, JAX and ml_dtypes call the same two formats.
FLOAT8_BY_STANDARD_NAME = {"float8_e4m3fnuz": float8_143, "float8_e5m2fnuz": float8_152}
