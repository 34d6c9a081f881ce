"""Made-up data for the input streams that a run is not given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from popxl._base.arguments import Shape
from popxl._ir import HostToDeviceStream
from popxl.dtype_sets import numeric_dtype
from popxl.utils import Array

MODES = ("zeros", "random")


class SyntheticData:
    """The same arrays in every run. Random floats are standard normal; integers are 0 or 1, so valid indices."""

    def __init__(self, mode: str, streams: Sequence[HostToDeviceStream]) -> None:
        if mode not in MODES:
            raise ValueError(f'synthetic_data must be "zeros", "random" or None, not {mode!r}')
        self._mode, self._streams = mode, streams
        self._leading: Shape | None = None
        self._arrays: dict[HostToDeviceStream, Array] = {}

    def completed(self, given: Any, leading: Shape) -> Any:
        """The caller's inputs, and an array for each stream that they leave out, with these leading axes."""
        if leading != self._leading:
            rng = np.random.default_rng(0)
            self._arrays = {stream: self._array(stream, leading, rng) for stream in self._streams}
            self._leading = leading
        return {**self._arrays, **given} if isinstance(given, Mapping) else given

    def _array(self, stream: HostToDeviceStream, leading: Shape, rng: np.random.Generator) -> Array:
        array = np.zeros(leading + stream.shape, stream.dtype.as_numpy())
        if self._mode == "random":
            values = array.view(numeric_dtype(stream.dtype))
            is_whole = values.dtype.kind in "biu"
            values[...] = rng.integers(0, 2, array.shape) if is_whole else rng.standard_normal(array.shape)
        return array
