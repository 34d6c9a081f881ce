"""What the model finds, as plain data. Times are cycles of the tile clock, for one run of one replica."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

from popxl._ir.context import TileSetName
from popxl.hardware.chips import Chip

FORMAT_VERSION = 1  # of `to_dict`. It rises only if a key goes or changes its meaning

Activity = Literal["compute", "exchange", "host", "remote", "collective", "sync"]
MemoryKind = Literal["variable", "constant", "temporary", "scratch", "code", "other"]


@dataclass(frozen=True)
class Span:
    """A stretch of one tile set's time. Its spans never overlap, and it is idle between them.

    Attributes:
        ipu: The IPU.
        tile_set: `"compute"` or `"io"`.
        kind: What the tiles do. `"exchange"` moves data between tiles or IPUs, and `"sync"` is the
            synchronisation before a transfer.
        start: The first cycle.
        cycles: The length.
        name: The user's op, or a description of what a folded span stands for.
        graph: The graph that the op is in, or that a folded span runs.
        source: The user's `file:line`.
        folded: Whether it stands for many steps, such as the rest of a loop. It then includes their
            waits, and `kind` is what takes the longest.
        stage: The outermost called graph that stays on this IPU. Outside one it is the op's outermost name
            scope, or else `graph`.
        call: Which call of that graph this is, from 0, or None outside one. In a pipeline it is the micro-batch.
        iterations: How many iterations of a loop a folded span stands for, or 0.
    """

    ipu: int
    tile_set: TileSetName
    kind: Activity
    start: int
    cycles: int
    name: str
    graph: str
    source: str
    folded: bool = False
    stage: str = ""
    call: int | None = None
    iterations: int = 0


@dataclass(frozen=True)
class MemorySample:
    """An IPU holds `nbytes`, always-live bytes included, from `cycle` until the next sample."""

    cycle: int
    nbytes: int


@dataclass(frozen=True)
class LiveTensor:
    """Something that takes memory.

    Attributes:
        name: The tensor's id, or a description.
        kind: `"scratch"` is an op's working memory, and `"other"` sums what is too small to list.
        nbytes: The size over all tiles.
        source: The `file:line` that made it, or `""`.
        tile_set: Where it is.
        spec: A tensor's dtype and shape, as in `float16[8, 64]`, or `""`.
    """

    name: str
    kind: MemoryKind
    nbytes: int
    source: str = ""
    tile_set: TileSetName = "compute"
    spec: str = ""


@dataclass(frozen=True)
class IpuProfile:
    """One IPU. The seven figures from `compute_cycles` to `idle_cycles` add up to the run's cycles.

    Attributes:
        index: The IPU's number in its replica.
        compute_cycles: Running kernels.
        exchange_cycles: Moving data between tiles, and to or from other IPUs.
        host_cycles: Host transfers on the compute tiles.
        remote_cycles: Remote transfers on the compute tiles.
        collective_cycles: Collectives on the compute tiles.
        sync_cycles: Synchronising, without the wait for others.
        idle_cycles: Waiting for other IPUs or for the IO tiles.
        io_cycles: How long the IO tiles are busy, which may overlap all of the above.
        flops: The operations in matmuls and convolutions, at two per multiply-add.
        capacity_bytes: The IPU's memory.
        peak_bytes: The most that it needs: the peak of the compute tiles plus that of the IO tiles.
        always_live_bytes: Variables, constants and `code_bytes`.
        code_bytes: The code that is always live.
        max_tile_bytes: The most that one tile needs.
        fits: Whether that is within a tile's memory.
        memory: Memory over time, in order of cycle. A folded span is sampled at its peak.
        live_at_peak: What makes up `peak_bytes`, largest first.
    """

    index: int
    compute_cycles: int
    exchange_cycles: int
    host_cycles: int
    remote_cycles: int
    collective_cycles: int
    sync_cycles: int
    idle_cycles: int
    io_cycles: int
    flops: int
    capacity_bytes: int
    peak_bytes: int
    always_live_bytes: int
    code_bytes: int
    max_tile_bytes: int
    fits: bool
    memory: tuple[MemorySample, ...] = field(repr=False)
    live_at_peak: tuple[LiveTensor, ...] = field(repr=False)


@dataclass(frozen=True)
class Share:
    """The part of a run that one op kind, line, name scope or graph takes.

    Cycles are summed over tile sets and IPUs, so with overlap the shares exceed the run's cycles.

    Attributes:
        name: The op kind, the `file:line`, the scopes joined by `/` (`""` for none) or the graph.
        executions: How many times its ops run.
        cycles: The sum of the next four.
        compute_cycles: Running kernels.
        exchange_cycles: Moving data between tiles and IPUs.
        transfer_cycles: Host transfers, remote transfers and collectives.
        sync_cycles: Synchronising.
        flops: The operations in matmuls and convolutions.
        max_bytes: The most memory that one of its ops allocates, in results and scratch.
    """

    name: str
    executions: int
    cycles: int
    compute_cycles: int
    exchange_cycles: int
    transfer_cycles: int
    sync_cycles: int
    flops: int
    max_bytes: int


@dataclass(frozen=True)
class Finding:
    """Something that the user may want to act on.

    Attributes:
        topic: What it is about. `"dtype"` means that the program uses bfloat16, which no IPU has.
        severity: `"warning"` if the program probably does not do what its author meant.
        message: Full sentences, which name the lines concerned.
        ipu: The IPU, if it is about one.
        source: The `file:line` to look at first, or `""`.
        certain: For memory, whether the overflow is certain rather than probable.
    """

    topic: Literal["dtype", "memory", "pipeline", "overlap", "merging", "program"]
    severity: Literal["warning", "note"]
    message: str
    ipu: int | None = None
    source: str = ""
    certain: bool = False


@dataclass(frozen=True)
class ProfileData:
    """An estimate of one run. Every replica does the same, so it describes one.

    Attributes:
        chip: The chip that was modelled.
        cycles: The length of the run.
        seconds: The same at the chip's clock.
        replicas: The number of replicas.
        io_tiles: How many of each IPU's tiles are IO tiles.
        ipus: Each IPU of the replica.
        by_op: The shares of each kind of op, largest first.
        by_line: The same by the user's line.
        by_scope: The same by name scope.
        by_graph: The same by graph, without the graphs that it calls.
        timeline: A bounded number of spans, ordered by IPU, tile set and start.
        findings: Warnings, and then notes.
    """

    chip: Chip = field(repr=False)
    cycles: int
    seconds: float
    replicas: int
    io_tiles: int
    ipus: tuple[IpuProfile, ...]
    by_op: tuple[Share, ...] = field(repr=False)
    by_line: tuple[Share, ...] = field(repr=False)
    by_scope: tuple[Share, ...] = field(repr=False)
    by_graph: tuple[Share, ...] = field(repr=False)
    timeline: tuple[Span, ...] = field(repr=False)
    findings: tuple[Finding, ...] = field(repr=False)

    @property
    def needs_bfloat16(self) -> bool:
        """Whether the program uses bfloat16, and so cannot run on IPUs. The figures are then those of float16."""
        return any(finding.topic == "dtype" for finding in self.findings)

    @property
    def fits(self) -> bool:
        """Whether every IPU is estimated to have enough memory, and the program does without bfloat16."""
        return all(ipu.fits for ipu in self.ipus) and not self.needs_bfloat16

    def to_dict(self) -> dict[str, Any]:
        """Everything, as the dicts, lists, strings and numbers that `json.dump` takes."""
        return {"format_version": FORMAT_VERSION, **_plain(self), "fits": self.fits}


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


def format_bytes(nbytes: float) -> str:
    """A size in the largest binary unit that it fills."""
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= size:
            return f"{nbytes / size:.1f} {unit}"
    return f"{nbytes:.0f} B"
