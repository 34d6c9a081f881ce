"""What the model finds, as plain data. Times are cycles of the tile clock, for one run of one replica."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from popxl._ir.context import TileSetName
from popxl._ir.roles import ROLES, Role
from popxl.hardware.chips import Chip

FORMAT_VERSION = 1  # of `to_dict`. It rises only if a key goes or changes its meaning

# How far the estimate of an IPU's fullest tile may be out, as a share of the tile. Within it, a verdict is marginal.
MEMORY_ERROR = 0.10

Verdict = Literal["fits", "marginal", "does not fit"]
Activity = Literal["compute", "exchange", "host", "remote", "collective", "sync"]
TripBasis = Literal["argument", "run", "default"]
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
        name: The tensor's id, or a description. A stash has the name and the line of its activation.
        kind: `"scratch"` is an op's working memory, and `"other"` sums a line's tensors that are too small to list.
        nbytes: The size over all tiles.
        source: The `file:line` that made it, or `""`.
        tile_set: Where it is.
        spec: A tensor's dtype and shape, as in `float16[8, 64]`, or `""`.
        role: What it is for. None in a file that has no roles.
        count: How many tensors it sums.
    """

    name: str
    kind: MemoryKind
    nbytes: int
    source: str = ""
    tile_set: TileSetName = "compute"
    spec: str = ""
    role: Role | None = None
    count: int = 1


def largest_first(tensors: Iterable[LiveTensor]) -> list[LiveTensor]:
    """Those that take any memory, sorted."""
    return sorted((t for t in tensors if t.nbytes), key=lambda t: -t.nbytes)


def grouped_by_line(tensors: Iterable[LiveTensor]) -> list[LiveTensor]:
    """One sum for each line, role and tile set, largest first. It is named after its largest tensor."""
    groups: dict[object, list[LiveTensor]] = defaultdict(list)
    for t in sorted(largest_first(tensors), key=lambda t: t.kind == "other"):
        groups[t.source or t.name, t.role or t.kind, t.tile_set].append(t)
    return largest_first(
        dataclasses.replace(group[0], nbytes=sum(t.nbytes for t in group), count=sum(t.count for t in group))
        for group in groups.values()
    )


def verdict_of(tile_bytes: int, chip: Chip, is_certain: bool) -> Verdict:
    """The verdict on a fullest tile. An overflow that `is_certain` is never marginal."""
    if not is_certain and abs(tile_bytes - chip.tile_bytes) <= MEMORY_ERROR * chip.tile_bytes:
        return "marginal"
    return "fits" if tile_bytes <= chip.tile_bytes else "does not fit"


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
        verdict: `"marginal"` if the fullest tile is within the model's error of its limit, on either side.
        overshoot_bytes: How much must go for it to fit: the fullest tile's excess, on every tile of its set. If
            `popxl.tiles` overfills some tiles, it is the sum of their excesses.
        tile_bytes: If the program uses `popxl.tiles`, the most that each tile holds. The IO tiles come last.
        tile_cycles: Likewise, how long each tile computes and exchanges, without its waits.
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
    verdict: Verdict = "fits"
    overshoot_bytes: int = 0
    tile_bytes: tuple[int, ...] = field(default=(), repr=False)
    tile_cycles: tuple[int, ...] = field(default=(), repr=False)

    @property
    def memory_by_role(self) -> dict[str, int]:
        """The bytes of each role, which add up to `peak_bytes`. A file that has no roles adds `"unknown"`."""
        totals: dict[str, int] = dict.fromkeys(ROLES, 0)
        for t in self.live_at_peak:
            role = t.role or ("code" if t.kind == "code" else "unknown")
            totals[role] = totals.get(role, 0) + t.nbytes
        return totals

    @property
    def memory_by_line(self) -> tuple[LiveTensor, ...]:
        """`live_at_peak`, summed by line and role."""
        return tuple(grouped_by_line(self.live_at_peak))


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
class LoopTrips:
    """The trips that an estimate takes a while loop to make, each time that it is entered.

    Attributes:
        name: The id of its body. The loops of its gradient add `reversed` or `recomputed`.
        source: The user's `file:line`.
        trips: The count.
        basis: Where that comes from: the argument `trips`, the Session's last run, or the default of one trip.
        entries: How often that run entered the loop. `trips` is the rounded mean, on the replica that made the most.
        mean: `trips` before it was rounded, which the cycles are for.
    """

    name: str
    source: str
    trips: int
    basis: TripBasis
    entries: int = 0
    mean: float = 0.0


@dataclass(frozen=True)
class ComputeSet:
    """One `tiles.map`. Its cycles are those of one execution, on average if they vary.

    Attributes:
        name: The id of its kernel.
        source: The user's `file:line`.
        ipu: The IPU.
        tiles: How many tiles have a row.
        executions: How many times it runs.
        cycles: Those of the slowest tile, which all wait for.
        slowest_tile: Its number. If that changes between executions, the tile that works the most.
        mean_cycles: The mean of its tiles.
        basis: Where the counts of its while loops and conditionals come from, or None if it has none. By
            `"default"` a loop makes one trip, and a conditional takes its slower branch.
    """

    name: str
    source: str
    ipu: int
    tiles: int
    executions: int
    cycles: int
    slowest_tile: int
    mean_cycles: int
    basis: TripBasis | None = None

    @property
    def imbalance(self) -> float:
        """The slowest tile's cycles over the mean."""
        return self.cycles / max(self.mean_cycles, 1)


@dataclass(frozen=True)
class Finding:
    """Something that the user may want to act on.

    Attributes:
        topic: What it is about. `"dtype"` means that the program uses one that no IPU has.
        severity: `"warning"` if the program probably does not do what its author meant.
        message: Full sentences, which name the lines concerned.
        ipu: The IPU, if it is about one.
        source: The `file:line` to look at first, or `""`.
        certain: For memory, whether the overflow is certain rather than probable.
        ipus: For memory, every IPU that overflows. `ipu` is the worst of them.
        dtype: For a dtype that the chip lacks, its name.
    """

    topic: Literal["dtype", "memory", "pipeline", "overlap", "merging", "program"]
    severity: Literal["warning", "note"]
    message: str
    ipu: int | None = None
    source: str = ""
    certain: bool = False
    ipus: tuple[int, ...] = ()
    dtype: str = ""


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
        quotes: The code at each `file:line`, as it was then, where the file could be read.
        loops: The trips that were assumed for each while loop.
        compute_sets: Each `tiles.map`, the costliest first.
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
    quotes: dict[str, str] = field(default_factory=dict, repr=False, hash=False)
    loops: tuple[LoopTrips, ...] = field(default=(), repr=False)
    compute_sets: tuple[ComputeSet, ...] = field(default=(), repr=False)

    @property
    def missing_dtypes(self) -> tuple[str, ...]:
        """The names of the dtypes that the program uses and no IPU has: bfloat16, float64 and the complex ones."""
        # A finding from a file that names none is about bfloat16.
        return tuple(finding.dtype or "bfloat16" for finding in self.findings if finding.topic == "dtype")

    @property
    def needs_bfloat16(self) -> bool:
        """Whether the program uses bfloat16, and so cannot run on IPUs. The figures are then those of float16."""
        return "bfloat16" in self.missing_dtypes

    @property
    def fits(self) -> bool:
        """Whether every IPU is estimated to have enough memory, and the chip has all the program's dtypes."""
        return all(ipu.fits for ipu in self.ipus) and not self.missing_dtypes

    @property
    def verdict(self) -> Verdict:
        """`"fits"`, `"marginal"` or `"does not fit"`: the worst of the IPUs'. If marginal, `fits` gives the side."""
        if self.missing_dtypes:
            return "does not fit"
        return max((ipu.verdict for ipu in self.ipus), key=get_args(Verdict).index)

    def to_dict(self) -> dict[str, Any]:
        """Everything, as the dicts, lists, strings and numbers that `json.dump` takes."""
        data = {"format_version": FORMAT_VERSION, **_plain(self), "fits": self.fits, "verdict": self.verdict}
        for plain, ipu in zip(data["ipus"], self.ipus, strict=True):
            plain["memory_by_role"] = ipu.memory_by_role
        return data


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, dict):
        return dict(value)
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


def format_bytes(nbytes: float) -> str:
    """A size in the largest binary unit that it fills."""
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= size:
            return f"{nbytes / size:.1f} {unit}"
    return f"{nbytes:.0f} B"


def format_ipus(indices: Iterable[int]) -> str:
    """Sorted, with runs shortened, as in `0, 2-5`."""
    runs: list[list[int]] = []
    for index in sorted(indices):
        if runs and runs[-1][-1] == index - 1:
            runs[-1][1:] = [index]
        else:
            runs.append([index])
    return ", ".join("-".join(map(str, run)) for run in runs)
