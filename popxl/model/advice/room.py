"""How to make room on an IPU that overflows: the remedies for its largest roles, each with what it saves."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from popxl import dtypes
from popxl._ir import Placement
from popxl._ir.display.listing import printable
from popxl._ir.op import MICRO_BATCH_TAG, RECOMPUTED_TAG, SCALED_TAG
from popxl._ir.roles import Role
from popxl.compiler.legalise import query_of
from popxl.dtype_sets import FLOAT8, NARROW_FLOATS
from popxl.hardware.products import PRODUCTS, product_cost, proportion_of
from popxl.model.memory import Memory
from popxl.model.results import MEMORY_ERROR, LiveTensor, format_bytes

_MOST_REMEDIES = 4
_WORTH_SAYING = 0.1  # of the overshoot
_NOTICEABLE = 0.02  # of the peak, unless less is enough
_CHUNK_BYTES = 16 * 2**20  # what an optimiser has on the chip at a time, if its state is off it
_PROPORTIONS = 0.4, 0.2, 0.1
_LEAST_PROPORTION = 0.05  # so slow that it is worth it only if the program then fits


def spare_tile_bytes(memory: Memory, place: Placement) -> float:
    """What the fullest tile can take before its verdict is marginal. It is negative from there on."""
    return (1 - MEMORY_ERROR) * memory.layout.chip.tile_bytes - memory.peak(place).figure("tile_bytes")


def leaves_room(memory: Memory, io_tiles: int) -> bool:
    """Whether every IPU's compute tiles have room to spare beside so many IO tiles."""
    chip = memory.layout.chip
    growth = (chip.tiles - memory.layout.io_tiles) / max(chip.tiles - io_tiles, 1) - 1
    places = (place for place in memory.layout.places if place.tile_set == "compute")
    return all(spare_tile_bytes(memory, p) >= growth * memory.peak(p).tile_bytes for p in places)


class _Remedy(NamedTuple):
    role: Role
    action: str
    nbytes: float
    bound: str = "about"


def making_room(memory: Memory, place: Placement, live: list[LiveTensor], overshoot: int) -> str:
    """A sentence for each remedy that would save enough, starting with those of the largest role."""
    if place.tile_set == "io":
        count = 2 * math.ceil((memory.layout.io_tiles + overshoot / memory.layout.chip.tile_bytes) / 1.8)
        more = f"raise ir.options.numIOTiles to {count}, or " * leaves_room(memory, count)
        return f"To make room, {more}transfer less at a time."
    peak = _Peak(memory, place, live, overshoot)
    least = max(_WORTH_SAYING * overshoot, min(_NOTICEABLE * peak.roles.total(), overshoot))
    found = [
        *peak.state(),
        *peak.activations(),
        *peak.weights(),
        *peak.narrower(),
        *peak.scratch(),
        *peak.rest(),
    ]
    found.sort(key=lambda remedy: (-peak.roles[remedy.role], -min(remedy.nbytes, overshoot)))
    chosen = [remedy for remedy in found if remedy.nbytes >= least][:_MOST_REMEDIES]
    actions = [f"{each.action} (saves {each.bound} {format_bytes(each.nbytes)})" for each in chosen]
    return f"To make room, {'. Or '.join(actions) or 'split the largest of these, or use more IPUs'}."


class _Peak:
    """Each method gives the remedies of one kind that the program does not use yet."""

    def __init__(self, memory: Memory, place: Placement, live: list[LiveTensor], overshoot: int) -> None:
        self.memory, self.layout, self.place, self.overshoot = memory, memory.layout, place, overshoot
        self.live, self.tiles = live, memory.layout.tiles(place)
        self.ops = [op for graph in memory.layout.ir.graphs for op in graph.ops]
        self.roles = Counter[Role | None]()
        for t in live:
            self.roles[t.role] += t.nbytes

    def _tensors(self, *roles: Role) -> list[LiveTensor]:
        return [t for t in self.live if t.role in roles and t.spec]

    def _bytes(self, *roles: Role, dtype: dtypes.dtype | None = None) -> int:
        return sum(t.nbytes for t in self._tensors(*roles) if not dtype or t.spec.startswith(dtype.name))

    def _largest(self, *roles: Role) -> Role:
        return max(roles, key=self.roles.__getitem__)

    def state(self) -> Iterator[_Remedy]:
        """State that is off the chip already is there only as temporaries."""
        how = "sharded" if self.layout.program.replicas > 1 else "remote"
        nbytes = sum(t.nbytes for t in self._tensors("optimiser state") if t.kind == "variable")
        action = f'move the optimiser\'s state off the chip with its argument offload="{how}"'
        yield _Remedy("optimiser state", action, nbytes - _CHUNK_BYTES, "up to")

    def activations(self) -> Iterator[_Remedy]:
        """Fewer stashes, recomputation, and a smaller micro-batch."""
        # Only under the grouped schedule is each stage one micro-batch behind the stage before it.
        tags = [
            op.tags[MICRO_BATCH_TAG] for op in self.ops if op.called_graphs and MICRO_BATCH_TAG in op.tags
        ]
        if len({tag.first + tag.stage for tag in tags if tag.in_loop and tag.stage is not None}) == 1:
            nbytes = self._bytes("stashes") / 2
            yield _Remedy("stashes", 'give the pipeline schedule="interleaved"', nbytes)
        role, kept = self._largest("stashes", "temporaries"), self._bytes("stashes", "temporaries")
        if any(SCALED_TAG in op.tags for op in self.ops) and not any(
            op.tag(RECOMPUTED_TAG) for op in self.ops
        ):
            action = "recompute activations, with a StepPlan's recompute or addons.recompute_graph"
            yield _Remedy(role, action, sum(t.nbytes for t in self._tensors(role)[1:]), "up to")
        inputs = [stream.shape for stream in self.layout.program.inputs if stream.shape]
        if not inputs or any(shape[0] > 1 for shape in inputs):
            yield _Remedy(role, "use a smaller micro-batch, of half the size", kept / 2, "up to")

    def weights(self) -> Iterator[_Remedy]:
        """Other IPUs or remote buffers. A weight must be whole on the chip while it is used."""
        roles: tuple[Role, ...] = "weights", "gradients", "optimiser state"
        weights = self._tensors("weights")
        if not weights:
            return
        largest, total = weights[0], self._bytes("weights")
        if largest.nbytes > total / 2:
            action = f"split {printable(largest.name)} in two or more, over IPUs or in remote buffers"
            yield _Remedy("weights", action, largest.nbytes / 2)
        movable = self._bytes(*roles) * (1 - largest.nbytes / total)
        spare = {p: spare_tile_bytes(self.memory, p) for p in self.layout.places if p.tile_set == "compute"}
        target = max(spare, key=spare.__getitem__)
        if sum(spare.values()) > 0 and (room := spare[target] * self.tiles.number) >= self.overshoot:
            action = f"move layers to IPU {target.ipu}, as popxl.tune does with a popxl.Split"
            yield _Remedy(self._largest("weights", "gradients"), action, min(movable, room), "up to")
        else:
            action = "spread the layers over twice as many IPUs, for which popxl.tune finds the split"
            yield _Remedy(
                self._largest("weights", "gradients"), action, min(movable, self._bytes(*roles) / 2)
            )
        action = "keep the weights in remote buffers (popxl.remote_variable), and load each when it is needed"
        stored = sum(t.nbytes for t in weights if t.kind != "temporary")
        yield _Remedy("weights", action, stored - largest.nbytes, "up to")

    def narrower(self) -> Iterator[_Remedy]:
        """In a program that computes in float16, activations are float32 only where they need to be."""
        roles: tuple[Role, ...] = "weights", "gradients", "stashes", "temporaries"
        products = (i for f in self.layout.program.functions for i in f.body if i.kind in PRODUCTS)
        wide = self._bytes(*roles, dtype=dtypes.float32)
        narrow = sum(self._bytes("weights", "temporaries", dtype=dtype) for dtype in NARROW_FLOATS)
        if wide > 4 * narrow and not any(i.operands[0].dtype in NARROW_FLOATS | FLOAT8 for i in products):
            yield _Remedy(self._largest(*roles), "use float16", wide / 2)
            return
        yield _Remedy(
            "weights",
            "store the float32 weights in 16 bits",
            self._bytes("weights", dtype=dtypes.float32) / 2,
        )
        sums = sum(t.nbytes for t in self._tensors("gradients") if t.spec.startswith(dtypes.float32.name))
        yield _Remedy("gradients", "add the gradients up in 16 bits (accumulator_dtype)", sums / 2, "up to")

    def scratch(self) -> Iterator[_Remedy]:
        """The product at the peak, planned again."""
        for frame, position in self.memory.main.path_to_peak(self.place, "tile_bytes")[-1:]:
            instruction = frame.function.body[position]
            if instruction.kind not in PRODUCTS:
                return

            def scratch(**changes: object) -> int:
                changed = instruction._replace(attributes={**instruction.attributes, **changes})  # noqa: B023
                return product_cost(query_of(changed), self.tiles).tile_scratch * self.tiles.number

            now, proportion = scratch(), proportion_of(instruction.kind, instruction.attributes, self.tiles)
            lower = [p for p in (*_PROPORTIONS, _LEAST_PROPORTION) if p < proportion]
            saved = {p: now - scratch(available_memory_proportion=p) for p in lower}
            enough = [p for p in lower if saved[p] >= self.overshoot]
            for p in enough[:1] or [p for p in lower if 2 * _LEAST_PROPORTION <= p < proportion / 2][-1:]:
                action = f"lower the available_memory_proportion of {instruction.origin} and its like to {p}"
                yield _Remedy("temporaries", action, saved[p])
            action = f"give {instruction.origin} and its like float16 partials"
            yield _Remedy("temporaries", action, now - scratch(partials_type=dtypes.float16))

    def rest(self) -> Iterator[_Remedy]:
        """Code that is there several times, and IO tiles that do nothing."""
        seen, repeated = set(), 0
        for body in self.layout.functions.values():
            for instruction, places, cost, *_ in body:
                if self.place in places and not instruction.origin.micro_batch:
                    key = instruction.origin.source, instruction.kind, cost
                    repeated += cost.code * (key in seen)
                    seen.add(key)
        action = "call one graph from several places, or use ops.repeat instead of unrolling"
        yield _Remedy("code", action, min(repeated, self.roles["code"]), "up to")
        if all(place.tile_set == "compute" for place in self.layout.places):
            nbytes = self.layout.io_tiles * self.layout.chip.tile_bytes
            yield _Remedy("temporaries", "set ir.options.numIOTiles to 0, since nothing uses them", nbytes)
