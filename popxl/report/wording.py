"""Figures and names, as the summary and the page both put them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PurePath

from popxl._ir.roles import ROLES
from popxl.model.results import MEMORY_ERROR, IpuProfile, LoopTrips, ProfileData, format_bytes

_LONGEST_NAME, _LONGEST_SENTENCE = 160, 2000
_MOST_COUNTS = 3
_BASES = {"argument": "as given", "run": "from the last run", "default": "a guess"}
_TRACED_GRAPH = re.compile(r"^(?:\w+\.)*(?P<function>.+)_subgraph(?P<number>\(\d+\))")

# Each kind of time, and what the reader sees it called.
ACTIVITIES = {
    "compute": "Compute",
    "exchange": "Exchange",
    "host": "Host",
    "remote": "Remote",
    "collective": "Collective",
    "sync": "Sync",
    "idle": "Idle",
}

# The classes of `page.css` for each role, in the order of the tables, and for each verdict.
ROLE_CLASSES = {role: role.replace(" ", "-") for role in (*ROLES, "unknown")}
VERDICT_CLASSES = {"fits": "good", "marginal": "marginal", "does not fit": "bad"}


def trip_count(loop: LoopTrips) -> str:
    """The trips that a while loop is priced for."""
    return (
        f"{loop.trips:,}"
        if not loop.mean % 1
        else f"{loop.mean:,.1f}"
        if loop.mean > 10
        else f"{loop.mean:.3g}"
    )


def assumed_trips(profile: ProfileData) -> str:
    """The trips that an estimate is for, in a few words, or `""` if it has no while loop."""
    counts = list(dict.fromkeys(f"{trip_count(loop)} ({_BASES[loop.basis]})" for loop in profile.loops))
    more = f" and {len(counts) - _MOST_COUNTS:,} more" * (len(counts) > _MOST_COUNTS)
    return ", ".join(counts[:_MOST_COUNTS]) + more


def trips_sentence(profile: ProfileData) -> str:
    """The same as a sentence, to follow another."""
    return f" Trips of while loops: {assumed_trips(profile)}." * bool(profile.loops)


def trip_basis(loop: LoopTrips) -> str:
    """Where the count of a while loop came from."""
    if loop.basis != "run":
        return "the argument" if loop.basis == "argument" else "the default, since no count is known"
    if loop.entries == 1:
        return "the last run"
    return (
        f"the last run: the mean of {loop.entries:,} entries"
        if loop.entries
        else "the last run, which skipped it"
    )


def legible(text: str, limit: int = _LONGEST_NAME) -> str:
    """A user's text on one line of bounded length, with control characters spelt out."""
    shown = text if len(text) <= limit else text[: limit - 3] + "..."
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in shown)


def counted(number: int, noun: str) -> str:
    """As in `1 IPU` and `4 IPUs`."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def duration(seconds: float) -> str:
    """A time to three figures."""
    for unit, size in (("ns", 1e-9), ("us", 1e-6), ("ms", 1e-3), ("s", 1)):
        if seconds < 999.5 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:,.0f} s"


def percent(part: float, whole: float) -> str:
    """A share, which is 0% or 100% only if it is exactly so."""
    if not part or not whole:
        return "0%"
    text = f"{part / whole:.0%}"
    if text == "100%" and part != whole:
        return ">99%" if part < whole else ">100%"
    return "<1%" if text == "0%" else text


def flop_rate(profile: ProfileData) -> str:
    """The rate of one replica's matmuls and convolutions over the whole run."""
    rate = sum(ipu.flops for ipu in profile.ipus) / (profile.seconds or 1)
    for prefix, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if rate >= size:
            return f"{rate / size:,.1f} {prefix}FLOP/s"
    return f"{rate:.0f} FLOP/s"


def machine(profile: ProfileData) -> str:
    """The hardware that was modelled."""
    text = f"{counted(len(profile.ipus), 'IPU')} ({legible(profile.chip.name)})"
    if profile.replicas > 1:
        text = f"{profile.replicas:,} replicas of {text}"
    return f"{text} with {counted(profile.io_tiles, 'IO tile')}" if profile.io_tiles else text


def available_cycles(profile: ProfileData) -> int:
    """All the IPUs' time, which is what shares of time are out of."""
    return profile.cycles * len(profile.ipus)


def idle_share(profile: ProfileData) -> str:
    """The part of all the IPUs' time in which they wait."""
    return percent(sum(ipu.idle_cycles for ipu in profile.ipus), available_cycles(profile))


def busy_seconds(profile: ProfileData, ipu: IpuProfile | None) -> float:
    """How long an IPU's compute tiles do not wait."""
    return max(profile.cycles - ipu.idle_cycles, 0) / profile.chip.clock_hz if ipu else 0


def memory_scale(ipus: Sequence[IpuProfile]) -> int:
    """Where bars of memory end: at the capacity or beyond, unless the peaks would be too small to see."""
    peak, capacity = max(ipu.peak_bytes for ipu in ipus), max(ipu.capacity_bytes for ipu in ipus)
    return peak if 10 * peak < capacity else max(peak, capacity)


def roles_in_use(profile: ProfileData) -> list[str]:
    """The roles that hold anything."""
    used = {role for ipu in profile.ipus for role, nbytes in ipu.memory_by_role.items() if nbytes}
    return [role for role in ROLE_CLASSES if role in used]


def fullest(profile: ProfileData) -> IpuProfile:
    """The IPU that the verdict comes from: the one that a finding explains, or that comes nearest to overflowing."""
    merged = {finding.ipu for finding in profile.findings if finding.ipus}
    rank = list(VERDICT_CLASSES).index
    return max(profile.ipus, key=lambda ipu: (rank(ipu.verdict), ipu.index in merged, ipu.max_tile_bytes))


def verdict(profile: ProfileData) -> str:
    """The verdict, to follow "it"."""
    memory = {"marginal": "is marginal"}.get(worst := fullest(profile).verdict, worst)
    if not profile.missing_dtypes:
        return memory
    otherwise = "in float16" if profile.missing_dtypes == ("bfloat16",) else "otherwise"
    rest = f"but would fit {otherwise}" if worst == "fits" else f"and {memory}"
    return f"needs {' and '.join(profile.missing_dtypes)}, which the chip lacks, {rest}"


def fullness(profile: ProfileData) -> str:
    """How the fullest IPU stands, in a few words."""
    ipu = fullest(profile)
    if ipu.overshoot_bytes and ipu.tile_bytes:
        excess = format_bytes(ipu.max_tile_bytes - profile.chip.tile_bytes)
        return f"tile {ipu.tile_bytes.index(max(ipu.tile_bytes))} of IPU {ipu.index} is over by {excess}"
    if ipu.overshoot_bytes:
        return f"IPU {ipu.index} is over by {format_bytes(ipu.overshoot_bytes)}"
    return f"IPU {ipu.index} needs {percent(ipu.max_tile_bytes, profile.chip.tile_bytes)} of its fullest tile"


def caveat(profile: ProfileData) -> str:
    """Why the verdict is marginal, or `""`."""
    return f", which is within the model's error of {MEMORY_ERROR:.0%}" * (
        fullest(profile).verdict == "marginal"
    )


def headline(profile: ProfileData) -> str:
    """The answers in two sentences, and what they assume."""
    ipu = fullest(profile)
    needs = f"needs {format_bytes(ipu.max_tile_bytes)} of {format_bytes(profile.chip.tile_bytes)}"
    detail = fullness(profile) if ipu.overshoot_bytes else f"the fullest tile, on IPU {ipu.index}, {needs}"
    return (
        f"One run takes about {duration(profile.seconds)} ({profile.cycles:,} cycles) on {machine(profile)}. "
        f"It {verdict(profile)}: {detail}{caveat(profile)}.{trips_sentence(profile)}"
    )


def cycles_by_activity(ipu: IpuProfile) -> dict[str, int]:
    """The parts of an IPU's time, which add up to the run."""
    return {activity: getattr(ipu, f"{activity}_cycles") for activity in ACTIVITIES}


class ShortNames:
    """The names of a profile's files and graphs, without the folders and numbers that tell none of them apart."""

    def __init__(self, profile: ProfileData) -> None:
        self._quotes = profile.quotes
        sources = {share.name for share in profile.by_line} | {span.source for span in profile.timeline}
        sources.update(finding.source for finding in profile.findings)
        sources.update(tensor.source for ipu in profile.ipus for tensor in ipu.live_at_peak)
        self._files = _shortest_suffixes({source.rpartition(":")[0] for source in sources} - {""})
        graphs = {share.name for share in profile.by_graph}
        graphs.update(compute_set.name for compute_set in profile.compute_sets)
        graphs.update(name for span in profile.timeline for name in (span.graph, span.stage))
        bare = {graph: _TRACED_GRAPH.sub(r"\g<function>", graph) for graph in graphs}
        uses = Counter(bare.values())
        self._graphs = {
            graph: name if uses[name] == 1 else _TRACED_GRAPH.sub(r"\g<function>\g<number>", graph)
            for graph, name in bare.items()
        }

    def source(self, source: str) -> str:
        """A `file:line`."""
        file, colon, line = source.rpartition(":")
        return legible(self._files.get(file, file)) + legible(colon + line)

    def code(self, source: str) -> str:
        """The code at a `file:line`, or `""`. No file is read, since it may have changed or be another machine's."""
        return legible(self._quotes.get(source, ""))

    def graph(self, name: str) -> str:
        """A graph or a stage."""
        return legible(self._graphs.get(name, name))

    def sentences(self, message: str) -> list[str]:
        """The lines of a finding."""
        for file in sorted(self._files, key=len, reverse=True):
            message = message.replace(f"{file}:", f"{self._files[file]}:")
        if named := re.search(r"(?<=in the graph )\S+(?=\. )", message):
            message = message.replace(named[0], self.graph(named[0]))
        return [legible(line, _LONGEST_SENTENCE) for line in message.split("\n")]


def _shortest_suffixes(files: Iterable[str]) -> dict[str, str]:
    """For each path, the fewest last parts that no other ends with."""
    left, found, length = {file: PurePath(file).parts for file in files}, {}, 1
    while left:
        uses = Counter(parts[-length:] for parts in left.values())
        for file, parts in list(left.items()):
            if uses[parts[-length:]] == 1 or length >= len(parts):
                found[file] = file if length >= len(parts) else str(PurePath(*parts[-length:]))
                del left[file]
        length += 1
    return found
