"""The front end of `from_torch`, which places ops by the submodule that they are in."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from popxl import DeferredData, Ir, create_seeds, editing
from popxl.extending import as_ipu, open_blocks
from popxl.importers.torch.converters.registry import dtype_of
from popxl.importers.torch.front_end import FrontEnd, Place
from popxl.importers.torch.model import TorchModel
from popxl.transforms import insert_ipu_copies


class SubmoduleIpus(FrontEnd):
    """An op stays on the IPU of the one before unless it is in an assigned submodule. Each move starts a stage."""

    def __init__(self, module: Any, ipus: Mapping[Any, int] | None) -> None:
        self._ipu_by_path = _ipus_by_path(module, ipus)
        self.first_ipu = self._ipu = self._ipu_by_path.get("", open_blocks().ipu)

    def place(self, node: Any, operands: Sequence[Any], paths: Sequence[str]) -> Place:
        """Move to the IPU of the innermost assigned module."""
        for path in paths:
            parts = path.split(".") if path else []
            for length in range(len(parts) + 1):  # a ModuleList is never called, but may be assigned
                self._ipu = self._ipu_by_path.get(".".join(parts[:length]), self._ipu)
        return Place(self._ipu)

    def finish(self, model: TorchModel) -> None:
        """Number the stages, and insert the copies."""
        for stage, (_, run) in enumerate(itertools.groupby(model.graph.ops, lambda op: op.ipu)):
            for op in run:
                op.tags[editing.STAGE_TAG] = stage
        insert_ipu_copies(model.graph, input_ipus=dict.fromkeys(model.inputs.values(), self.first_ipu))


class WithoutData(SubmoduleIpus):
    """For a model that is only estimated. It copies no weight, and draws nothing from PyTorch's generator."""

    def weight_data(self, t: Any) -> Any:
        """The weight, if it is ever asked for."""
        return DeferredData(t.shape, dtype_of(t.dtype), t.detach)

    def seed_data(self, ir: Ir) -> Any:
        """Any seed."""
        return create_seeds(0)


def _ipus_by_path(module: Any, ipus: Mapping[Any, int] | None) -> dict[str, int]:
    """The IPU of each assigned submodule. One that is given as itself may have several paths."""
    if not isinstance(ipus, Mapping | None):
        raise TypeError(f"ipus must map submodules or their paths to IPUs, but is a {type(ipus).__name__}")
    submodules = dict(module.named_modules(remove_duplicate=False))
    assigned = {}
    for key, index in (ipus or {}).items():
        paths = [path for path, submodule in submodules.items() if key is submodule or key == path]
        if not paths:
            wanted = repr(key) if isinstance(key, str | int) else f"this {type(key).__name__}"
            parent = key.rpartition(".")[0] if isinstance(key, str) else ""
            parent = parent if parent in submodules else ""
            known = [path for path in submodules if path and path.rpartition(".")[0] == parent]
            raise ValueError(f"{wanted} is not a submodule of {type(module).__name__}, which has {known}")
        assigned.update(dict.fromkeys(paths, as_ipu(index)))
    return assigned
