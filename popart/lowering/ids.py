"""Says what a tensor id stands for, as an anchor or in a setting."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from popart import reserved
from popart.dataflow import AnchorReturnType
from popart.enums import AnchorReturnTypeId, ExchangeStrategy
from popart.lowering.forward import weight_name
from popxl import TileSet
from popxl.errors import CoreError
from popxl.importers.onnx import OnnxModel
from popxl_addons.trainer import Output

_MODES = {AnchorReturnTypeId.Final: "final", AnchorReturnTypeId.Sum: "sum"}
_GRADIENT, _ACCUM = reserved.reservedGradientPrefix(), reserved.reservedAccumPrefix()


class Ids:
    """An id names a tensor of the model or, after a prefix, what training derives from one.

    Args:
        model: The model.
        state_prefixes: By slot of the optimiser's state. It is None in inference.
    """

    def __init__(self, model: OnnxModel, state_prefixes: Mapping[str, str] | None) -> None:
        made = (name for node in model.proto.graph.node for name in node.output if name)
        self._weights, self._is_training = model.initializers, state_prefixes is not None
        self.defined = {*model.inputs, *model.initializers, *made}
        self._slots = {prefix: slot for slot, prefix in (state_prefixes or {}).items()}
        self._roles = {
            _GRADIENT: "gradient",
            _ACCUM + _GRADIENT: "accumulator",
            _ACCUM: "accumulator",
            reserved.reservedUpdatedVarPrefix(): "update",
            **self._slots,
        }

    def parse(self, id: str) -> tuple[str | None, str]:
        """The role that the prefix stands for, which may be a slot of the state, and the rest."""
        for prefix, role in self._roles.items():
            name = id.removeprefix(prefix)
            is_saved_state = prefix in self._slots and id in self._weights and name in self._weights
            if name != id and (id not in self.defined or is_saved_state):
                return role, name
        return None, id

    def check(self, subject: str, id: str) -> None:
        """Refuse what is not a tensor of the model."""
        if id not in self.defined:
            similar = difflib.get_close_matches(id, self.defined, 1)
            advice = f". Did you mean {similar[0]!r}?" if similar else ""
            raise CoreError(f"{subject} {id!r} is not a tensor of the model{advice}")

    def output(self, id: str, art: AnchorReturnType) -> Output:
        """An anchor in the trainer's terms."""
        role, name = self.parse(id)
        if role is not None and not self._is_training:
            raise CoreError(f"the anchor {id!r} is a tensor's {role}, which only a TrainingSession computes")
        self.check("the anchor", name)
        if role not in (None, "gradient") and name not in self._weights:
            raise CoreError(f"the anchor {id!r} needs a weight, which {name!r} is not")
        sources: dict[str | None, dict[str, Any]] = {
            None: {},
            "gradient": {"gradient_of": name},
            "accumulator": {"gradient_of": name, "accumulated": True},
            "update": {"value_of": name, "after_update": True},
        }
        is_early = art.exchangeStrategy() is not ExchangeStrategy.JustInTime
        return Output(
            _MODES.get(art.id(), "all"),
            art.rp() if art.id() is AnchorReturnTypeId.EveryN else 1,
            overlap=is_early and art.tileSet() is TileSet.IO,
            **sources.get(role, {"state_of": (weight_name(name), role)}),
        )

    def location_key(self, id: str, weights: Collection[str]) -> str | tuple[str, str] | None:
        """The trainer's key for a weight, its state or its accumulator. Any other id gives None."""
        role, name = self.parse(id)
        if name not in weights or role in ("gradient", "update"):
            return None
        return weight_name(name) if role is None else (weight_name(name), role)
