"""What a builder shares with the builders of its subgraphs."""

from __future__ import annotations

from collections.abc import Mapping

import onnx

from popart.building.graphcore import DOMAIN
from popart.versions import defaultAiGraphcoreOpset, defaultAiOnnxOpset
from popxl.errors import CoreError
from popxl.importers.onnx import plain_domain

_OLDEST_OPSET = 6


class Draft:
    """A model that is being written: its opsets, and the ids that are taken in any of its graphs."""

    def __init__(self, proto: onnx.ModelProto, opsets: Mapping[str, int]) -> None:
        self.proto = proto
        self._taken: dict[str, int] = {}  # with the last suffix that each was given
        self._reserve(proto.graph)
        self._chosen = {plain_domain(each.domain): each.version for each in proto.opset_import}
        for domain, version in opsets.items():
            self.choose(plain_domain(domain), version)

    @property
    def opsets(self) -> dict[str, int]:
        """The version of each domain, whether chosen or not. ONNX's own is `""`."""
        return {"": defaultAiOnnxOpset, DOMAIN: defaultAiGraphcoreOpset, **self._chosen}

    def choose(self, domain: str, version: int) -> None:
        """Fix a domain's version, which cannot change later."""
        known = {"": range(_OLDEST_OPSET, onnx.defs.onnx_opset_version() + 1), DOMAIN: range(1, 2)}
        if domain in self._chosen and self._chosen[domain] != version:
            raise RuntimeError(
                f"opset {version} of {domain or 'ai.onnx'} cannot be used, because the model has opset "
                f"{self._chosen[domain]}"
            )
        if domain not in self._chosen and domain in known and version not in known[domain]:
            versions = known[domain]
            raise CoreError(
                f"{domain or 'ai.onnx'} has opsets {versions[0]} to {versions[-1]}, not {version!r}"
            )
        self._chosen[domain] = int(version)

    def finished(self) -> onnx.ModelProto:
        """The model, with its opsets written."""
        del self.proto.opset_import[:]
        self.proto.opset_import.extend(onnx.helper.make_opsetid(*opset) for opset in self.opsets.items())
        return self.proto

    def new_id(self, wanted: str) -> str:
        """`wanted` or, if that is taken, the same with the first free suffix of `/1`, `/2` and so on."""
        name = wanted
        while name in self._taken:
            self._taken[wanted] += 1
            name = f"{wanted}/{self._taken[wanted]}"
        self._taken[name] = 0
        return name

    def _reserve(self, graph: onnx.GraphProto) -> None:
        sparse = [each.values for each in graph.sparse_initializer]
        self._taken.update((each.name, 0) for each in (*graph.input, *graph.initializer, *sparse))
        for node in graph.node:
            self._taken.update(dict.fromkeys(node.output, 0))
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    self._reserve(attribute.g)
