"""Element types."""

from __future__ import annotations

import builtins
import sys
from typing import Any, TypeAlias

import numpy as np

__all__ = [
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
_BY_NUMPY: dict[np.dtype[Any], dtype] = {}
_POPART_NAMES = {"FLOAT": "float32", "DOUBLE": "float64"}


class dtype:
    """The type of a tensor's elements. Each is a singleton, such as `popxl.float32`."""

    _name: str
    _numpy: np.dtype[Any]

    def __init__(self) -> None:
        raise TypeError("dtypes cannot be constructed: use one such as popxl.float32, or dtype.as_dtype")

    @property
    def name(self) -> str:
        """The canonical name, such as `"float32"`."""
        return self._name

    @property
    def itemsize(self) -> int:
        """Bytes per element."""
        return self._numpy.itemsize

    @property
    def is_complex(self) -> builtins.bool:
        """Whether this is complex64 or complex128."""
        return self._numpy.kind == "c"

    @property
    def is_int(self) -> builtins.bool:
        """Whether this is a signed or unsigned integer. bool is not."""
        return self._numpy.kind in "iu"

    @property
    def is_floating_point(self) -> builtins.bool:
        """Whether this is a real floating-point type, float8 included."""
        return self._numpy.kind in "fV"

    @property
    def is_signed(self) -> builtins.bool:
        """Whether values can be negative."""
        return self._numpy.kind in "ifVc"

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
        """The NumPy dtype. For float8 it is a structured dtype of one byte."""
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
        return _BY_NUMPY.get(numpy.newbyteorder("=")) or FLOAT8_BY_STANDARD_NAME.get(numpy.name)
    except (TypeError, ValueError, SyntaxError):  # NumPy parses strings
        return None


def _define(name: str, numpy: np.dtype[Any] | None = None) -> dtype:
    defined = object.__new__(dtype)
    defined._name = name
    defined._numpy = np.dtype(name) if numpy is None else numpy
    _BY_NAME[name] = _BY_NUMPY[defined._numpy] = defined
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
float8_143 = _define("float8_143", np_dtype_float8_143)
float8_152 = _define("float8_152", np_dtype_float8_152)
float16 = half = _define("float16")
float32 = float = _define("float32")
float64 = double = _define("float64")
complex64 = _define("complex64")
complex128 = _define("complex128")

# What torch, JAX and ml_dtypes call the same two formats.
FLOAT8_BY_STANDARD_NAME = {"float8_e4m3fnuz": float8_143, "float8_e5m2fnuz": float8_152}
