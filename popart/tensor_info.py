"""Describes tensors and inputs."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

import popxl
from popart.enums import DataType, ExchangeStrategy, ReplicatedStreamMode
from popxl import TileSet
from popxl.errors import CoreError

_NAMES = {"float32": "FLOAT", "float64": "DOUBLE"}


def as_dtype(data_type: Any) -> popxl.dtype:
    """The dtype for a name such as `"FLOAT"`, a `DataType`, or anything that NumPy takes for a dtype."""
    is_name = isinstance(data_type, str) and data_type.upper() in DataType.__members__
    try:
        return popxl.dtype.as_dtype(DataType[data_type.upper()] if is_name else data_type)
    except ValueError:
        raise CoreError(f'{data_type!r} is not a supported data type, such as "FLOAT" or np.int32') from None


class TensorInfo:
    """An element type and a shape: `TensorInfo("FLOAT", [2, 3])`, or `TensorInfo(array)`."""

    def __init__(self, dataType: Any, shape: Iterable[int] | None = None) -> None:
        if shape is None and not isinstance(dataType, np.ndarray | np.generic):
            raise TypeError(f"a TensorInfo needs a data type and a shape, or an array, not just {dataType!r}")
        self._dtype = as_dtype(dataType)
        try:
            self._shape = tuple(map(operator.index, dataType.shape if shape is None else shape))
        except TypeError:
            raise TypeError(f"a shape must be a list of integers, not {shape!r}") from None

    def shape(self) -> list[int]:
        """The size of each axis."""
        return list(self._shape)

    def rank(self) -> int:
        """The number of axes."""
        return len(self._shape)

    def nelms(self) -> int:
        """The number of elements."""
        return math.prod(self._shape)

    def nbytes(self) -> int:
        """The size of all the elements."""
        return self.nelms() * self._dtype.itemsize

    def data_type(self) -> str:
        """PopART's name for the element type, such as `"FLOAT"`."""
        return _NAMES.get(self._dtype.name, self._dtype.name.upper())

    def data_type_lcase(self) -> str:
        """NumPy's name for it, such as `"float32"`."""
        return self._dtype.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorInfo) and (self._dtype, self._shape) == (other._dtype, other._shape)

    def __hash__(self) -> int:
        return hash((self._dtype, self._shape))

    def __repr__(self) -> str:
        return f"TensorInfo({self.data_type()!r}, {self.shape()})"


class InputShapeInfo:
    """The types of the inputs whose shapes a model leaves open."""

    def __init__(self) -> None:
        self._infos: dict[str, TensorInfo] = {}

    def add(self, id: str, tensorInfo: TensorInfo) -> None:
        """Give an input its type."""
        if not isinstance(tensorInfo, TensorInfo):
            raise TypeError(f"the type of {id!r} must be a TensorInfo, not {tensorInfo!r}")
        self._infos[id] = tensorInfo

    def has(self, id: str) -> bool:
        """Whether an input has been given a type."""
        return id in self._infos

    def get(self, id: str) -> TensorInfo:
        """The type that an input was given."""
        if id not in self._infos:
            raise CoreError(f"the InputShapeInfo has no entry for {id!r}")
        return self._infos[id]

    def getAllTensorIds(self) -> list[str]:
        """The inputs that have been given a type."""
        return list(self._infos)


class InputSettings:
    """How an input is streamed: a `TileSet`, an `ExchangeStrategy` and a `ReplicatedStreamMode`, each optional."""

    def __init__(self, *settings: Any, **named_settings: Any) -> None:
        defaults = (TileSet.Compute, ExchangeStrategy.JustInTime, ReplicatedStreamMode.Replicate)
        self._settings: dict[type, Any] = {type(each): each for each in defaults}
        for setting in (*settings, *named_settings.values()):
            if type(setting) not in self._settings:
                raise TypeError(f"{setting!r} is not a ReplicatedStreamMode, TileSet or ExchangeStrategy")
            self._settings[type(setting)] = setting

    def tileSet(self) -> TileSet:
        """The tiles that receive the input."""
        return TileSet(self._settings[TileSet])

    def exchangeStrategy(self) -> ExchangeStrategy:
        """Whether receiving it overlaps computation."""
        return ExchangeStrategy(self._settings[ExchangeStrategy])

    def replicatedStreamMode(self) -> ReplicatedStreamMode:
        """Whether the replicas share the input's data."""
        return ReplicatedStreamMode(self._settings[ReplicatedStreamMode])
