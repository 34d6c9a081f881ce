"""The settings that an Ir carries to its Sessions."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class SessionOptions:
    """Options under the names that existing programs use. Any other name is stored and ignored."""

    engineOptions: dict[str, str] = field(default_factory=dict)
    numIOTiles: int = 0
    partialsTypeMatMuls: str = ""
    enableStochasticRounding: bool = False
    enableInplaceAmbiguityChecking: bool = True
