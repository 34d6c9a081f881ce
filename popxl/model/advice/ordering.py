"""Finds what the same ops would take in a better order: with the IPUs in step, and their exchanges merged."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator

from popxl._ir import DeviceToHostStream, HostToDeviceStream, Placement, RemoteBuffer
from popxl.compiler.program import READ, Function
from popxl.model.advice.sketch import WORTH_SAYING, Item, Lines, Sketch, item_of, origin_of, saving
from popxl.model.code import CodeLoads, loaded_graph
from popxl.model.results import Finding, format_ipus
from popxl.model.steps import StepBuilder


class Reordering:
    """The gains from moving the user's transfers. Each IPU keeps the order of its own ops.

    Attributes:
        turns: The cycles saved if the IPUs compute at once, by the transfer that keeps them from it.
        merges: The further cycles saved by merging the exchanges that are then neighbours.
    """

    def __init__(self, sketch: Sketch, code: CodeLoads) -> None:
        self._sketch, self.turns, self.merges = sketch, Lines(), Lines()
        self._syncs, self._merged_ipus = 0, set[int]()
        for function, items in sketch.items.items():
            builder = StepBuilder(function, sketch.timing.layout, code)
            for is_free, group in itertools.groupby(items, lambda item: self._is_free(function, item)):  # noqa: B023
                run = list(group)
                if is_free and len(run) > 1 and any(item.activity != "compute" for item in run):
                    self._reorder(function, builder, run)

    def _is_free(self, function: Function, item: Item) -> bool:
        if item.activity == "compute":
            return True
        body = [function.body[position] for position in item.positions]
        if not all(self._sketch.is_users(i.origin) and not loaded_graph(i) for i in body):
            return False
        if item.call:
            return len(self._sketch.ipus.get(item.call.callee, ())) == 1
        assert item.step
        return item.step.blocking and not item.step.implicit and (item.is_copy or item.activity != "exchange")

    def _reorder(self, function: Function, builder: StepBuilder, run: list[Item]) -> None:
        sketch, runs = self._sketch, self._sketch.timing.runs[function]
        before = sketch.duration(run)
        if sketch.share(before * runs) < WORTH_SAYING / 10:
            return
        in_step: list[Item] = []
        for slot in self._slots(function, run):
            in_step += (part for part, whole in slot if not whole.step)
            groups: dict[object, list[int]] = defaultdict(list)
            for part, whole in slot:
                if whole.step:  # neighbouring copies merge unasked
                    groups[whole.is_copy or id(whole)] += part.positions
            transfers = [item_of(builder.merged(positions)) for positions in groups.values()]
            in_step += transfers
            if len(streams := [item for item in transfers if item.is_stream]) > 1:
                merged = item_of(builder.merged([at for item in streams for at in item.positions]))
                saved = sum(item.duration for item in streams) - merged.duration
                self.merges.add(origin_of(function, streams[0]), saved * runs)
                self._syncs += (len(streams) - 1) * runs
                if len(merged.cycles) > 1:
                    self._merged_ipus.update(place.ipu for place in merged.cycles)
        if (saved := before - sketch.duration(in_step)) > 0:
            # The first one with compute on both sides of it is what parts two IPUs' work.
            computing = [at for at, item in enumerate(run) if not item.step] or [0]
            between = [item for item in run[computing[0] : computing[-1] + 1] if item.activity != "compute"]
            self.turns.add(origin_of(function, (between or run)[0]), saved * runs)

    def _slots(self, function: Function, run: list[Item]) -> list[list[tuple[Item, Item]]]:
        """Each op as early as its data allows, with the item that it is from. Compute has the even slots."""
        slots: dict[int, list[tuple[Item, Item]]] = defaultdict(list)
        reached: dict[int, int] = {}
        written: dict[object, int] = {}
        used: dict[object, int] = {}
        for whole in run:
            for part, ipus in self._parts(function, whole):
                reads, writes = _accesses(function, part)
                needs = max([-2, *(written.get(x, -2) for x in reads), *(used.get(x, -2) for x in writes)])
                slot = max([needs + bool(whole.step), *(reached.get(ipu, -1) for ipu in ipus), -1])
                slot += slot % 2 != bool(whole.step)
                slots[slot].append((part, whole))
                reached.update(dict.fromkeys(ipus, slot))
                written.update(dict.fromkeys(writes, slot))
                used.update({x: max(used.get(x, slot), slot) for x in reads | writes})
        return [slots[slot] for slot in sorted(slots)]

    def _parts(self, function: Function, item: Item) -> Iterator[tuple[Item, set[int]]]:
        """What may move separately, with the IPUs in whose order it stays. A copy belongs to its sender."""
        if item.call:
            (ipu,), cycles = self._sketch.ipus[item.call.callee], self._sketch.duration([item])
            yield Item(item.positions, {Placement(ipu): cycles}), {ipu}
        elif item.step:
            for position in item.positions:
                places = self._sketch.timing.layout.functions[function][position].places
                yield Item([position], {}), {place.ipu for place in places[: 1 if item.is_copy else None]}
        else:
            yield item, {place.ipu for place in item.cycles}

    def merging(self) -> Iterator[Finding]:
        """One finding for all the exchanges that could merge."""
        if (share := self._sketch.share(self.merges.total)) < WORTH_SAYING:
            return
        first, ipus = self.merges.largest()[0][0], self._merged_ipus
        subject = f"Several transfers, starting with {first}, synchronise separately"
        if len(ipus) > 1:
            subject += f", though those of IPUs {format_ipus(ipus)} could merge across IPUs and run at once"
        message = (
            f"{subject}.{self.merges.others()} Putting them side by side in popxl.merge_exchange() and "
            f"popxl.in_sequence(False) would save {self._syncs:,} of those synchronisations, and about "
            f"{share:.0%} of the run."
        )
        yield Finding("merging", "note", message, source=str(first.source))

    def taking_turns(self, ipus: int) -> Finding | None:
        """The finding on IPUs that wait for each other with no need to."""
        if (share := self._sketch.share(self.turns.total)) < WORTH_SAYING:
            return None
        first = self.turns.largest()[0][0]
        step = "each step" if first.trips is None else "one loop for all of them"
        message = (
            f"The {ipus} IPUs take turns where they could work at once: {first} makes all of them wait, though the "
            f"next one's compute does not need it.{self.turns.others()} Ordering {step} as every IPU's loads, "
            f"then every IPU's compute, then the stores and copies {saving(share)}."
        )
        return Finding("pipeline", "warning", message, source=str(first.source))


def _accesses(function: Function, item: Item) -> tuple[set[object], set[object]]:
    """What an item reads and writes. A stream's transfers keep their order, so they count as writing it."""
    reads, writes = set[object](), set[object]()
    for instruction in (function.body[position] for position in item.positions):
        for view, mode in zip(instruction.operands, instruction.modes, strict=True):
            (reads if mode == READ else writes).add(view.buffer)
        for channel in instruction.attributes.values():
            if isinstance(channel, HostToDeviceStream | DeviceToHostStream | RemoteBuffer):
                only_reads = isinstance(channel, RemoteBuffer) and instruction.written
                (reads if only_reads else writes).add(channel)
    return reads, writes
