"""Finds a module's weights in the files of Hugging Face's `save_pretrained`, which renames, splits and joins some."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from popxl.tensor import Variable
from popxl.utils import Array


def _layer_of(name: str) -> str:
    """Weights are joined only within a layer, which is the name up to its first number."""
    found = re.match(r"(.*?\.)??\d+\.", name)
    return found[0] if found else ""


class _Layout:
    """Finds where each element is stored, by running transformers' own conversion on tensors of positions."""

    def __init__(self, model: Any, prefix: str, convert: Callable[..., dict[str, Any]]) -> None:
        self._shapes = {name: t.shape for name, t in model.state_dict().items()}
        self._prefix, self._convert = prefix, functools.partial(convert, model)

    @functools.cached_property
    def _renamed(self) -> dict[str, str]:
        """The stored name of each weight that is stored whole."""
        probes = {name: torch.empty(shape, device="meta") for name, shape in self._shapes.items()}
        names = {id(probe): name for name, probe in probes.items()}
        return {names[id(t)]: stored for stored, t in self._convert(dict(probes)).items() if id(t) in names}

    def assemble(self, name: str, read: Callable[[str], Array | None]) -> Array | None:
        """The weight's value, unless some of it is not stored."""
        if name in self._renamed:
            return read(self._prefix + self._renamed[name])
        shape, layer = self._shapes[name], _layer_of(name)
        # Its own elements are numbered from 1, and those of the weights that it may be joined to are 0.
        probes = {
            other: torch.zeros((), dtype=torch.int64).expand(self._shapes[other])
            for other in self._shapes
            if other not in self._renamed and _layer_of(other) == layer
        }
        probes[name] = torch.arange(1, shape.numel() + 1).reshape(shape)
        positions, values = [], []
        for stored, probe in self._convert(probes).items():
            if (is_own := probe.numpy() > 0).any():
                array = read(self._prefix + stored)
                if array is None or array.shape != is_own.shape or probe.is_floating_point():
                    return None
                positions.append(probe.numpy()[is_own] - 1)
                values.append(array[is_own])
        if sum(map(len, positions)) != shape.numel() or not values:
            return None
        whole = np.empty(shape.numel(), np.result_type(*values))
        for position, value in zip(positions, values, strict=True):
            whole[position] = value
        return whole.reshape(shape)


def follow_save_pretrained(module: Any, variables: Mapping[str, Variable], prefix: str = "") -> None:
    """Tell the variables of the outermost transformers models in a module how `save_pretrained` stores them."""
    if not hasattr(module, "_keys_to_ignore_on_save"):
        for name, child in module.named_children():
            follow_save_pretrained(child, variables, f"{prefix}{name}.")
        return
    # Before version 5, transformers stores each weight as it is.
    convert = getattr(sys.modules.get("transformers.core_model_loading"), "revert_weight_conversion", None)
    layout = _Layout(module, prefix, convert) if convert else None
    for name in module.state_dict():
        if (variable := variables.get(prefix + name)) is not None:
            variable.persistent &= name not in (module._keys_to_ignore_on_save or ())
            variable.assemble = functools.partial(layout.assemble, name) if layout else None
