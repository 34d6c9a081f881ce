"""An imported PyTorch module."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from popxl import ops
from popxl.extending import peek_variables, register_library, release_pages
from popxl.graph import Graph
from popxl.importers.model import ImportedModel, ipu_of
from popxl.importers.torch.pytrees import arguments_by_name, leaves_by_path
from popxl.importers.torch.save_pretrained import follow_save_pretrained
from popxl.importers.torch.tracing.export import to_torch
from popxl.importers.torch.tracing.exported import Exported, weights_of
from popxl.tensor import Tensor, Variable
from popxl.utils import Array

if TYPE_CHECKING:
    from popxl.session import Session

__all__ = ["TorchModel"]

SEED = "<random seed>"  # no attribute is likely to have this name


class TorchModel(ImportedModel):
    """The result of `from_torch`. Its weights are the module's parameters and buffers, under their own names.

    Attributes:
        module: The module that was imported.
    """

    def __init__(
        self,
        graph: Graph,
        weights: Mapping[str, Array],
        module: Any,
        exported: Exported,
        updated: Sequence[str],
    ) -> None:
        names = [
            path if path[:1].isidentifier() else f"output.{path}".rstrip(".")
            for path in exported.outputs.paths
        ]
        super().__init__(graph, weights, exported.inputs.paths, names, updated, list(exported.new_inputs))
        self.module, self.seed_input = module, self.weight_inputs.get(SEED)
        self._fixed, self._outputs = exported.inputs.fixed, exported.outputs
        self._trainable = [name for name, t in module.named_parameters() if t.requires_grad]

    def variables(self) -> dict[str, Variable]:
        """A variable of the main graph for each weight. The first call makes them, and later ones share them."""
        if self._variables is None:
            tensors, saved = weights_of(self.module, with_ties=True), self.module.state_dict(keep_vars=True)
            names: dict[int, list[str]] = {}
            for name, t in tensors.items():
                names.setdefault(id(t), []).append(name)
            for name, variable in super().variables().items():
                tied = names.get(id(tensors.get(name)), [])
                variable.aliases = tuple(tied)
                variable.persistent = any(alias in saved for alias in tied)
            follow_save_pretrained(self.module, super().variables())
        return super().variables()

    @property
    def ipus(self) -> dict[str, int]:
        """The IPU of each weight by name, which `auto_shard` may change. An unused one is on IPU 0."""
        return {name: ipu_of(t) or 0 for name, t in self.weight_inputs.items()}

    def call_with_info(
        self, *inputs: Any, weights: Mapping[str, Tensor] | None = None, **kwargs: Any
    ) -> ops.CallSiteInfo:
        """As calling the model, but returns the call site, which autodiff's `inputs_dict` takes."""
        return super().call_with_info(self._flattened(inputs, kwargs), weights=weights)

    def __call__(self, *inputs: Any, weights: Mapping[str, Tensor] | None = None, **kwargs: Any) -> Any:
        """Call the graph from the current one, with arguments and results arranged as the module's are.

        Arguments that are not tensors were fixed by the import, and may be left out. `weights` replaces some of
        `variables()`, which only the main graph can read, so a call from another graph must give them all.
        """
        return self.structured(self.call_with_info(*inputs, weights=weights, **kwargs).outputs)

    def structured(self, outputs: Sequence[Tensor]) -> Any:
        """A tensor for each of `output_names`, arranged as the module's results are."""
        return self._outputs.filled(outputs)

    def copy_weights_to_module(self, session: Session, weights: Mapping[str, Tensor] | None = None) -> None:
        """Overwrite the module's parameters and buffers with their values in a session.

        They are read from `variables()`, or if `weights` is given from just the variables that it names.
        """
        if weights is None and self._variables is None:
            raise ValueError("the model was never called with its own variables(): pass yours as `weights`")
        variables: dict[str, Any] = dict(self.variables() if weights is None else weights)
        variables.pop(SEED, None)
        targets = weights_of(self.module, with_ties=True)
        if unknown := [name for name in variables if name not in targets]:
            raise ValueError(f"the module has no weights named {unknown}")
        values = peek_variables(session, variables.values())
        for name, t in variables.items():
            if values[t].shape != tuple(targets[name].shape):
                raise ValueError(f"{name} has the shape {tuple(targets[name].shape)}, not {values[t].shape}")
        with torch.no_grad():
            for name, t in variables.items():
                targets[name].copy_(to_torch(values[t]))
                release_pages(values[t])

    def copy_weights_from_module(self, session: Session) -> None:
        """Overwrite `variables()` in a session with the module's present parameters and buffers."""
        variables, sources = self.variables(), weights_of(self.module)
        session.write_variables_data({variables[name]: t for name, t in sources.items()})

    def _flattened(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Mapping[str, Any]:
        only = args[0] if len(args) == 1 and not kwargs else None
        if isinstance(only, Mapping) and set(only) == set(self.inputs):
            return only
        flat = leaves_by_path(arguments_by_name(self.module, args, kwargs))
        for path in [path for path in flat if path in self._fixed]:
            value, fixed = flat.pop(path), self._fixed[path]
            if isinstance(value, Tensor | np.ndarray | torch.Tensor) or value != fixed:
                raise ValueError(f"{path} was fixed at {fixed!r} by the import, so it cannot be {value!r}")
        return flat


register_library(__name__)
