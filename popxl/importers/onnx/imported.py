"""An imported ONNX model."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl.extending import create_seed_variable, next_seed, register_library
from popxl.importers.model import ImportedModel, ipu_of
from popxl.tensor import Variable

__all__ = ["ImportedOnnx"]


class ImportedOnnx(ImportedModel):
    """The result of `from_onnx`. A call that leaves out `random_seed` takes the next seed from `seed_variable`.

    Attributes:
        has_own_seeds: Whether a node that draws random numbers has the attribute `seed`.
    """

    has_own_seeds = False
    _advanced: Tensor | None = None  # the variable after the last call, which orders the next one

    @functools.cached_property
    def seed_variable(self) -> Variable:
        """Each replica's random state. It starts from `np.random`, unless a node has a `seed` of its own."""
        start = 0 if self.has_own_seeds else int(np.random.randint(2**63, dtype=np.uint64))
        with self.ir.main_graph:
            return create_seed_variable(start)

    def call_with_info(self, *inputs: Any, weights: Mapping[str, Tensor] | None = None) -> ops.CallSiteInfo:
        """As calling the model, but returns the call site, which autodiff's `inputs_dict` takes."""
        name = next((name for name, t in self.inputs.items() if t is self.seed_input), None)
        is_by_name = len(inputs) == 1 and isinstance(inputs[0], Mapping)
        if name is not None and is_by_name and name not in inputs[0]:
            inputs = ({**inputs[0], name: self._next_seed(name)},)
        elif name is not None and not is_by_name and len(inputs) == len(self.inputs) - 1:
            inputs = (*inputs, self._next_seed(name))
        return super().call_with_info(*inputs, weights=weights)

    def _next_seed(self, name: str) -> Tensor:
        if popxl.gcg() is not self.ir.main_graph:
            raise ValueError(
                f"only the main graph can read the model's own seed, so a call from another must give {name!r}"
            )
        state = self.seed_variable if self._advanced is None else self._advanced
        with popxl.ipu(ipu_of(state) or ipu_of(self.inputs[name]) or 0):
            seed, self._advanced = next_seed(state)
        return seed


register_library(__name__)
