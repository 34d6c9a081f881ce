"""The PyTorch importer. Only calling `from_torch` loads torch."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from popxl.ir import Ir

if TYPE_CHECKING:
    from popxl.importers.torch.model import TorchModel

__all__ = ["from_torch"]


def from_torch(
    module: Any,
    example_inputs: Any = (),
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    ipus: Mapping[Any, int] | None = None,
    ir: Ir | None = None,
) -> TorchModel:
    """Turn a `torch.nn.Module`, in its present mode, into a graph and its named weights.

    Args:
        module: Any module that `torch.export` can trace. It is left as it was.
        example_inputs: A tensor, a tuple of positional arguments, or a dict of keyword arguments. Each tensor,
            array or `TensorSpec` among them becomes an input of its shape and dtype. Other values are fixed.
        example_kwargs: Keyword arguments to go with positional ones.
        ipus: The IPU of some submodules, each given by its path or as itself. An op outside them all stays on
            the IPU of the op before it. Each move to another IPU starts a pipeline stage, and the copies between
            IPUs are inserted.
        ir: The Ir to add the graph to. By default it is the current one, or else a new one.

    Raises:
        CoreError: It cannot be traced, or its result depends on Python state that it changes.
        UnsupportedOpError: It lists every op that cannot be converted, with the model's line.
    """
    if importlib.util.find_spec("torch") is None:
        raise ImportError("from_torch needs PyTorch: install torch, or popxl with its `torch` extra")
    import torch

    if torch.__version__ < "2.13":  # which compares as a version, not as text
        raise ImportError(
            f"PyTorch {torch.__version__} is too old for from_torch: popxl's `torch` extra installs one that works"
        )
    from popxl.importers.torch.translation.model_graph import ModuleTrace, check_module
    from popxl.importers.torch.translation.submodule_ipus import SubmoduleIpus

    check_module(module)
    front_end = SubmoduleIpus(module, ipus)
    return ModuleTrace(module, example_inputs, example_kwargs, front_end).convert(front_end, ir)
