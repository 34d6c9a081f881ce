"""Turns each function into steps: which tiles wait for each other, and what each then does."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from popxl import ops
from popxl._ir import Buffer, Family, Placement
from popxl.compiler.placement import only_fills
from popxl.compiler.program import READ, WRITE, Function
from popxl.model import links
from popxl.model.code import CodeLoads, loaded_graph
from popxl.model.layout import Layout, Priced
from popxl.model.results import Activity


class Work(NamedTuple):
    """One instruction's cycles on one set of tiles. A transfer's data counts as `moving`, as an exchange's does."""

    place: Placement
    position: int
    activity: Activity
    compute: int
    moving: int
    sync: int
    flops: int = 0

    @property
    def cycles(self) -> int:
        """The whole duration."""
        return self.compute + self.moving + self.sync


class Step(NamedTuple):
    """The places of `barrier` wait for each other, then each does its works in turn, then a callee may run."""

    position: int
    works: tuple[Work, ...] = ()
    barrier: tuple[Placement, ...] = ()
    blocking: bool = False  # the places of the barrier also wait for the end
    is_call: bool = False
    implicit: bool = False  # it moves a tensor that the user did not ask to move


class _Part(NamedTuple):
    """A transfer that waits for others to merge with."""

    position: int
    places: tuple[Placement, ...]
    transfer: links.Transfer


def _merge_key(priced: Priced) -> object:
    """Equal for transfers that may share an exchange, and None for one that stands alone."""
    kind = priced.instruction.kind
    if kind.family is Family.DEVICE_COPY:
        return kind, priced.places[0].ipu if kind is ops.io_tile_copy.kind else None
    return priced.instruction.origin.exchange


class StepBuilder:
    """Finds the steps of one function, merging adjacent transfers that may share an exchange."""

    def __init__(self, function: Function, layout: Layout, code: CodeLoads) -> None:
        self.layout, self.code, self.body = layout, code, layout.functions[function]
        self.steps: list[Step] = []
        self.parts: list[_Part] = []
        self.key: object = None
        self.arriving: set[Buffer] = set()  # what the open exchange writes
        self.moved: dict[Buffer, set[Placement]] = {}

    def build(self) -> list[Step]:
        """The steps, in order."""
        for position, priced in enumerate(self.body):
            instruction, key = priced.instruction, priced.transfer and _merge_key(priced)
            continues = (key is not None and key == self.key) or only_fills(instruction)
            if not continues or any(view.buffer in self.arriving for view in instruction.operands):
                self._close()
            self._fetch_operands(position, priced)
            if instruction.callees:
                self.steps.append(Step(position, is_call=True))
            elif priced.transfer:
                self._open(position, priced, priced.transfer, key)
            else:
                cost = priced.cost
                cycles = round(cost.compute), round(cost.exchange), round(cost.sync)
                works = [Work(place, position, "compute", *cycles, cost.flops) for place in priced.places]
                self.steps.append(Step(position, tuple(works)))
        self._close()
        return self.steps

    def merged(self, positions: Sequence[int]) -> Step:
        """The step that the transfers at these positions would be, if they shared an exchange."""
        priced = ((position, self.body[position]) for position in positions)
        return self._exchange([_Part(at, each.places, each.transfer) for at, each in priced if each.transfer])

    def _fetch_operands(self, position: int, priced: Priced) -> None:
        """Move what an instruction needs from elsewhere. A transfer sends its data from where that is."""
        instruction, parts = priced.instruction, []
        uses = zip(instruction.operands, instruction.modes, priced.operand_places, strict=True)
        for view, mode, place in uses:
            source = self.layout.placement.get(view.buffer, place)
            if mode != READ:
                self.moved.pop(view.buffer, None)
            if source == place or mode == WRITE or priced.transfer:
                continue
            if place not in self.moved.setdefault(view.buffer, set()):
                self.moved[view.buffer].add(place)
                transfer = links.copy(view.nbytes, source, place, self.layout.tiles(source, place))
                parts.append(_Part(position, (source, place), transfer))
        if parts:
            self.steps.append(self._exchange(parts)._replace(implicit=True))

    def _open(self, position: int, priced: Priced, transfer: links.Transfer, key: object) -> None:
        instruction, self.key = priced.instruction, key
        if (graph := loaded_graph(instruction)) in self.code.sizes:
            for place, nbytes in self.code.sizes[graph].items():
                loading = links.stream("remote", nbytes, self.layout.tiles(place))
                receiver = place._replace(tile_set=priced.places[0].tile_set)
                self.parts.append(_Part(position, (receiver,), loading))
        else:
            self.parts.append(_Part(position, priced.places, transfer))
        self.arriving.update(view.buffer for view in instruction.written)

    def _close(self) -> None:
        if self.parts:
            self.steps.append(self._exchange(self.parts))
        self.parts, self.key, self.arriving = [], None, set()

    def _exchange(self, parts: Sequence[_Part]) -> Step:
        """One synchronisation, and then all the transfers."""
        sync, slowdowns = round(max(part.transfer.sync for part in parts)), self._slowdowns(parts)
        works, places = [], dict[Placement, None]()
        for position, ends, transfer in parts:
            for place in ends:
                cycles = round(transfer.cycles * slowdowns.get((place, transfer.activity), 1))
                waiting = 0 if place in places else sync
                works.append(Work(place, position, transfer.activity, 0, cycles, waiting))
                places[place] = None
        last = parts[-1].position
        both_sets = tuple(dict.fromkeys([*places, *(Placement(place.ipu) for place in places)]))
        if all(place.tile_set == "io" for place in places) and all(len(part.places) == 1 for part in parts):
            # The compute tiles must get this far before it can start. Adjacent transfers queue behind it.
            previous = self.steps[-1] if self.steps else Step(last)
            queued = not previous.blocking and set(previous.barrier) >= places.keys()
            return Step(last, tuple(works), tuple(places) if queued else both_sets)
        on_chip = all(
            p.transfer.activity == "exchange" and p.places[0].ipu == p.places[-1].ipu for p in parts
        )
        return Step(last, tuple(works), both_sets if on_chip else self.layout.places, blocking=True)

    def _slowdowns(self, parts: Sequence[_Part]) -> dict[tuple[Placement, Activity], float]:
        """IPU-Links carry both directions at once, and the IPUs of a machine share its host link."""
        chip, program = self.layout.chip, self.layout.program
        sent, received, hosted = Counter[Placement](), Counter[Placement](), Counter[Placement]()
        for _, ends, transfer in parts:
            if transfer.activity == "exchange" and len(ends) > 1:
                sent[ends[0]] += round(transfer.cycles)
                received[ends[-1]] += round(transfer.cycles)
            elif transfer.activity == "host":
                hosted[ends[0]] += round(transfer.cycles)
        factors: dict[tuple[Placement, Activity], float] = {
            (place, "exchange"): max(sent[place], received[place]) / (sent[place] + received[place])
            for place in sent & received
        }
        replicas = min(program.replicas, max(chip.ipus_per_machine // program.ipus, 1))
        for place in +hosted:
            machine = place.ipu // chip.ipus_per_machine
            sharing = [cycles for p, cycles in hosted.items() if p.ipu // chip.ipus_per_machine == machine]
            shared = sum(sharing) * replicas * chip.host_bytes_per_second / chip.machine_bytes_per_second
            factors[place, "host"] = max(1, shared / max(sharing))
        return factors
