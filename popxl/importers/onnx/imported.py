"""An imported ONNX model."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

import popxl
from popxl import Tensor, ops
from popxl.extending import register_library
from popxl.importers.model import ImportedModel, ipu_of
from popxl.tensor import Variable
from popxl.utils import Array


@dataclasses.dataclass
class Built:
    """A converted graph, and what its inputs and outputs stand for.

    Attributes:
        updated: The weights whose next values follow the model's outputs.
        seed_name: The input that takes a seed, if there is one.
        has_own_seeds: Whether a node that draws has the attribute `seed`.
    """

    graph: popxl.Graph = dataclasses.field(init=False)
    input_names: list[str] = dataclasses.field(default_factory=list)
    output_names: list[str] = dataclasses.field(default_factory=list)
    updated: list[str] = dataclasses.field(default_factory=list)
    seed_name: str | None = None
    has_own_seeds: bool = False


class ImportedOnnx(ImportedModel):
    """The result of `from_onnx`. A call that leaves out `random_seed` takes the next seed from `seed_variable`."""

    def __init__(self, built: Built, weights: Mapping[str, Array]) -> None:
        super().__init__(built.graph, weights, built.input_names, built.output_names, built.updated)
        self._seed_name, self._has_own_seeds = built.seed_name, built.has_own_seeds
        self.seed_input = None if built.seed_name is None else self.inputs[built.seed_name]
        self._advanced: Tensor | None = None  # the variable after the last call, which orders the next one

    @functools.cached_property
    def seed_variable(self) -> Variable:
        """Each replica's random state. It starts from `np.random`, unless a node has a `seed` of its own."""
        start = 0 if self._has_own_seeds else int(np.random.randint(2**63, dtype=np.uint64))
        with self.ir.main_graph:
            seeds = popxl.create_seeds(start, replicas=self.ir.replication_factor)
            each_replica = self.ir.replica_grouping(group_size=1)
            return popxl.variable(seeds, name="random_seed", replica_grouping=each_replica)

    def call_with_info(self, *inputs: Any, weights: Mapping[str, Tensor] | None = None) -> ops.CallSiteInfo:
        """As calling the model, but returns the site, which autodiff's `inputs_dict` takes."""
        name, is_by_name = self._seed_name, len(inputs) == 1 and isinstance(inputs[0], Mapping)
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
            seed, following = ops.split_random_seed(state)
            self._advanced = ops.var_updates.copy_var_update_(state, following)
        return seed


register_library(__name__)
