"""An imported PyTorch module."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from popxl import ops
from popxl.context import ipu
from popxl.extending import names_user_line
from popxl.graph import Graph
from popxl.importers.model import ImportedModel, ipu_of, on_ipu
from popxl.importers.torch.exporting import Exported, by_parameter, leaves_by_path
from popxl.tensor import Tensor, constant
from popxl.utils import Array

if TYPE_CHECKING:
    from popxl.session import Session

SEED = "<random seed>"  # no attribute is likely to have this name


def tensors_of(module: Any, with_ties: bool = False) -> dict[str, Any]:
    """A module's parameters and then its buffers. One with several names comes under the first, or under all."""
    once = not with_ties
    return dict(
        [*module.named_parameters(remove_duplicate=once), *module.named_buffers(remove_duplicate=once)]
    )


class TorchModel(ImportedModel):
    """The result of `from_torch`. Its weights are the module's parameters and buffers, under their own names.

    A graph that writes cannot be differentiated, so after the module's outputs the graph returns a new value for
    each weight in `updated`. Calling the model stores those.

    Attributes:
        module: The module that was imported.
        updated: The weights that a call changes: running statistics, and the seed if the module draws numbers.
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
        super().__init__(graph, weights, exported.inputs.paths, names)
        self.module = module
        self.updated = tuple(updated)
        self._fixed, self._outputs = exported.inputs.fixed, exported.outputs
        self._trainable = [name for name, t in module.named_parameters() if t.requires_grad]

    @property
    def ipus(self) -> dict[str, int]:
        """The IPU of each weight by name, which `auto_shard` may change. An unused one is on IPU 0."""
        return {name: ipu_of(t) or 0 for name, t in self.weight_inputs.items()}

    @names_user_line
    def call_with_info(
        self, *inputs: Any, weights: Mapping[str, Tensor] | None = None, **kwargs: Any
    ) -> ops.CallSiteInfo:
        """As calling the model, but returns the site, which autodiff's `inputs_dict` takes."""
        given = self._by_name([self._flattened(inputs, kwargs)])
        site = super().call_with_info(
            {name: self._fitted(name, given[name]) for name in given}, weights=weights
        )
        for name, value in zip(self.updated, site.outputs[len(self.output_names) :], strict=False):
            weight = site.graph_to_parent(self.weight_inputs[name])
            update = on_ipu(value, ipu_of(weight))
            with ipu(update.ipu):
                ops.var_updates.copy_var_update_(weight, update)
        return site

    def __call__(self, *inputs: Any, weights: Mapping[str, Tensor] | None = None, **kwargs: Any) -> Any:
        """Call the graph from the current one, with arguments and results arranged as the module's are.

        Arguments that are not tensors were fixed by the import, and may be left out. `weights` replaces some of
        `variables()`, which only the main graph can read, so a call from another graph must give them all.
        """
        site = self.call_with_info(*inputs, weights=weights, **kwargs)
        return self._outputs.filled(site.outputs)

    @names_user_line
    def copy_weights_to_module(self, session: Session, weights: Mapping[str, Tensor] | None = None) -> None:
        """Overwrite the module's parameters and buffers with their values in a session.

        They are read from `variables()`, or if `weights` is given from just the variables that it names.
        """
        if weights is None and self._variables is None:
            raise ValueError("the model was never called with its own variables(): pass yours as `weights`")
        variables: dict[str, Any] = dict(self.variables() if weights is None else weights)
        variables.pop(SEED, None)
        targets = tensors_of(self.module, with_ties=True)
        if unknown := [name for name in variables if name not in targets]:
            raise ValueError(f"the module has no weights named {unknown}")
        values = session.get_tensors_data(list(variables.values()))
        for name, t in variables.items():
            if values[t].shape != tuple(targets[name].shape):
                raise ValueError(f"{name} has the shape {tuple(targets[name].shape)}, not {values[t].shape}")
        with torch.no_grad():
            for name, t in variables.items():
                targets[name].copy_(torch.from_numpy(np.array(values[t])))

    @names_user_line
    def copy_weights_from_module(self, session: Session) -> None:
        """Overwrite `variables()` in a session with the module's present parameters and buffers."""
        variables, sources = self.variables(), tensors_of(self.module)
        session.write_variables_data({variables[name]: t.numpy(force=True) for name, t in sources.items()})

    def _flattened(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Mapping[str, Any]:
        only = args[0] if len(args) == 1 and not kwargs else None
        if isinstance(only, Mapping) and set(only) == set(self.inputs):
            return only
        flat = leaves_by_path(by_parameter(self.module, args, kwargs))
        for path in [path for path in flat if path in self._fixed]:
            value, fixed = flat.pop(path), self._fixed[path]
            if isinstance(value, Tensor | np.ndarray | torch.Tensor) or value != fixed:
                raise ValueError(f"{path} was fixed at {fixed!r} by the import, so it cannot be {value!r}")
        return flat

    def _fitted(self, name: str, value: Any) -> Tensor:
        """Streams and variables are usually int32 where PyTorch has int64, and may be on another IPU."""
        wanted = self.inputs[name]
        if not isinstance(value, Tensor):
            return constant(value, wanted.dtype)
        destination = ipu_of(wanted)
        moved = on_ipu(value, destination)
        if not (wanted.dtype.is_int and moved.dtype.is_int):
            return moved
        with ipu((ipu_of(moved) if destination is None else destination) or 0):
            return ops.utils.cast_if_needed(moved, wanted.dtype)
