"""Which tensors a run returns, and for which micro-batches."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from popart.enums import AnchorReturnTypeId, ExchangeStrategy
from popxl import TileSet
from popxl.errors import CoreError
from popxl.extending import as_int

_KINDS = {kind.name.lower(): kind for kind in AnchorReturnTypeId}


class AnchorReturnType:
    """`"All"` micro-batches, the `"Final"` one, their `"Sum"`, or `"EveryN"` with a period. Case is ignored.

    It takes `(name, [N], tileSet, exchangeStrategy)`. The last two say how the anchor leaves the IPU.
    """

    def __init__(
        self,
        artString: str,
        returnPeriod: Any = None,
        tileSet: Any = None,
        exchangeStrategy: ExchangeStrategy | None = None,
    ) -> None:
        if isinstance(returnPeriod, TileSet) and None in (tileSet, exchangeStrategy):
            returnPeriod, tileSet, exchangeStrategy = None, returnPeriod, tileSet or exchangeStrategy
        self._tile_set = TileSet.Compute if tileSet is None else tileSet
        self._strategy = ExchangeStrategy.JustInTime if exchangeStrategy is None else exchangeStrategy
        if not isinstance(self._tile_set, TileSet) or not isinstance(self._strategy, ExchangeStrategy):
            raise TypeError(
                f"an anchor takes a TileSet and an ExchangeStrategy, not {tileSet!r} and {exchangeStrategy!r}"
            )
        if not isinstance(artString, str) or artString.lower() not in _KINDS:
            raise CoreError(f"an anchor return type is All, Final, EveryN or Sum, not {artString!r}")
        self._id = _KINDS[artString.lower()]
        is_periodic = self._id is AnchorReturnTypeId.EveryN
        if is_periodic and returnPeriod is None:
            raise CoreError('EveryN needs a return period, as in AnchorReturnType("EveryN", 2)')
        if not is_periodic and returnPeriod is not None:
            raise CoreError(f"only EveryN takes a return period, not {self._id.name}")
        self._period = 0 if returnPeriod is None else as_int(returnPeriod, "the return period")
        if is_periodic and self._period <= 0:
            raise CoreError(f"the return period must be above 0, not {self._period}")

    def id(self) -> AnchorReturnTypeId:
        """The kind."""
        return self._id

    def rp(self) -> int:
        """The N of EveryN."""
        if not self._period:
            raise CoreError(f"only EveryN has a return period, not {self._id.name}")
        return self._period

    def tileSet(self) -> TileSet:
        """The tiles that send the anchor."""
        return self._tile_set

    def exchangeStrategy(self) -> ExchangeStrategy:
        """Whether sending it overlaps computation."""
        return self._strategy

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AnchorReturnType) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self._id, self._period))

    def __repr__(self) -> str:
        period = f", {self._period}" if self._period else ""
        return f"AnchorReturnType({self._id.name!r}{period})"


class DataFlow:
    """The batches in one run, and its anchors: a dict of return types, or ids that share one (by default All)."""

    def __init__(
        self,
        batchesPerStep: int,
        anchorTensors: Mapping[str, AnchorReturnType] | Iterable[str] = (),
        anchorReturnType: AnchorReturnType | None = None,
        *,
        anchorIds: Iterable[str] | None = None,
    ) -> None:
        self._batches = as_int(batchesPerStep, "batchesPerStep")
        if self._batches <= 0:
            raise CoreError(f"batchesPerStep must be above 0, not {self._batches}")
        anchors = anchorTensors if anchorIds is None else anchorIds
        if isinstance(anchors, str):
            raise TypeError(f"the anchors must be a dict or a list of ids: use [{anchors!r}]")
        if not isinstance(anchors, Mapping):
            anchors = dict.fromkeys(anchors, anchorReturnType or AnchorReturnType("All"))
        elif anchorReturnType is not None:
            raise TypeError("anchorReturnType goes with a list of ids. A dict gives each anchor its own")
        self._anchors = dict(anchors)
        for name, art in self._anchors.items():
            if not isinstance(name, str) or not isinstance(art, AnchorReturnType):
                raise TypeError(
                    f"an anchor is a tensor id with an AnchorReturnType, not {name!r} with {art!r}"
                )
            if art.id() is AnchorReturnTypeId.EveryN and self._batches % art.rp():
                raise CoreError(
                    f"the return period of {name!r}, {art.rp()}, must divide batchesPerStep, {self._batches}"
                )

    def batchesPerStep(self) -> int:
        """The batches in one run. In training, each ends with an update."""
        return self._batches

    def anchors(self) -> list[str]:
        """The ids of the tensors that a run returns."""
        return list(self._anchors)

    def nAnchors(self) -> int:
        """The number of anchors."""
        return len(self._anchors)

    def isAnchored(self, id: str) -> bool:
        """Whether a run returns this tensor."""
        return id in self._anchors

    def art(self, id: str) -> AnchorReturnType:
        """An anchor's return type."""
        if id not in self._anchors:
            raise CoreError(f"{id!r} is not an anchor. The anchors are {self.anchors()}")
        return self._anchors[id]
