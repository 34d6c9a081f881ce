"""What each set of tiles holds over time."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from popxl import ops
from popxl._ir import Buffer, Placement
from popxl.compiler.program import WRITE, Function, Instruction
from popxl.model.code import CodeLoads
from popxl.model.elementwise import is_elementwise
from popxl.model.layout import Layout, Priced
from popxl.model.roles import Roles
from popxl.ops.call import CALL
from popxl.utils import Array

_MAX_FRAMES = 8  # per function

Lifetime = tuple[int, int]  # the first and the last position, inclusive


class Level(NamedTuple):
    """An amount of memory."""

    nbytes: int = 0
    tile_bytes: Any = (
        0  # on the fullest tile. Where tensors lie on chosen tiles, it is an array with each tile's
    )
    tensor_bytes: int = 0  # in the user's tensors alone

    def plus(self, other: Level, sign: int = 1) -> Level:
        """The sum, or with a sign of -1 the difference."""
        return Level(self[0] + sign * other[0], self[1] + sign * other[1], self[2] + sign * other[2])

    def at_least(self, other: Level) -> Level:
        """The larger of each figure."""
        if type(self[1]) is type(other[1]) is int:
            return Level(*map(max, self, other))
        return Level(max(self[0], other[0]), np.maximum(self[1], other[1]), max(self[2], other[2]))

    def figure(self, name: str, tile: int | None = None) -> int:
        """One of the figures. `tile_bytes` is that of the tile, by default the fullest."""
        value = getattr(self, name)
        return int((value.max() if tile is None else value[tile]) if isinstance(value, np.ndarray) else value)


NOTHING = Level()


class Frame:
    """A function's own memory when it is called in a certain way.

    A caller *lends* an argument that it no longer needs, or a result that it does not have yet. The callee
    counts those as its own, so that saved activations build up over a forward graph and drain over a backward.
    """

    def __init__(self, function: Function, lent: frozenset[Buffer]) -> None:
        self.function, self.lent = function, lent
        self.lives: dict[Buffer, Lifetime] = {}
        self.places: dict[Buffer, Placement] = {}
        self.inner: dict[int, list[Frame]] = {}  # the callees' frames, by position
        self.uncounted: dict[int, list[Buffer]] = {}  # what is lent to a callee or overwritten by a result
        self.levels: list[dict[Placement, Level]] = []  # during each instruction, without its callees
        self.peaks: dict[Placement, Level] = {}

    def live_at(self, position: int, place: Placement) -> list[Buffer]:
        """The buffers that the level at a position counts."""
        uncounted = set(self.uncounted.get(position, ()))
        return [
            buffer
            for buffer, (first, last) in self.lives.items()
            if first <= position <= last and self.places[buffer] == place and buffer not in uncounted
        ]

    def totals(self, position: int) -> Iterator[tuple[Placement, Level]]:
        """The most that each place holds during an instruction, with its callees."""
        for place, level in self.levels[position].items():
            deeper = NOTHING
            for frame in self.inner.get(position, ()):
                deeper = deeper.at_least(frame.peaks.get(place, NOTHING))
            yield place, level if deeper is NOTHING else level.plus(deeper)

    def path_to_peak(self, place: Placement, figure: str, tile: int | None = None) -> list[tuple[Frame, int]]:
        """The position in each frame, from this one inwards, at which a figure of Level is last at its highest."""
        path, frames = [], [self]
        while frames := [frame for frame in frames if place in frame.peaks]:
            frame = max(frames, key=lambda f: f.peaks[place].figure(figure, tile))
            peak = frame.peaks[place].figure(figure, tile)
            position = next(
                position
                for position in reversed(range(len(frame.levels)))
                for where, level in frame.totals(position)
                if where == place and level.figure(figure, tile) == peak
            )
            path.append((frame, position))
            frames = frame.inner.get(position, [])
        return path


class Memory:
    """The always-live memory of each place, and the frame of the main function."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.code = layout, CodeLoads(layout)
        self.stored = _stored(layout)
        self.main = Frame(layout.program.main, frozenset())
        self._frames: dict[Function, dict[frozenset[Buffer], Frame]] = defaultdict(dict)
        self._frames[self.main.function][self.main.lent] = self.main
        for function in reversed(layout.program.functions):
            for frame in self._frames[function].values():
                self._find_lives(frame)
        for function in layout.program.functions:
            for frame in self._frames[function].values():
                self._find_levels(frame)
        self.always_live = {place: self._always_live(place) for place in layout.places}

    @functools.cached_property
    def roles(self) -> Roles:
        """What each tensor's memory is for."""
        return Roles(self.layout.ir.main_graph)

    def peak(self, place: Placement) -> Level:
        """The most that a place holds."""
        level = self.always_live[place].plus(self.main.peaks.get(place, NOTHING))
        return level._replace(tile_bytes=level.figure("tile_bytes"))

    def peak_by_tile(self, place: Placement) -> Array:
        """The most that each tile of a place holds."""
        level = self.always_live.get(place, NOTHING).plus(self.main.peaks.get(place, NOTHING))
        return np.broadcast_to(level.tile_bytes, self.layout.tiles(place).number)

    def by_tile(self, buffer: Buffer, place: Placement) -> Array | None:
        """The bytes of a buffer on each tile, if it lies on chosen ones."""
        tiled = self.layout.tiled
        if tiled is None or buffer not in tiled.mapping or place.tile_set != "compute":
            return None
        return _whole_bytes(tiled.held(buffer.whole()))

    def _level(self, buffer: Buffer, place: Placement) -> Level:
        tensor_bytes = 0 if buffer.tensor is None else buffer.nbytes
        if self.layout.tiled and (held := self.by_tile(buffer, place)) is not None:
            return Level(buffer.nbytes, held, tensor_bytes)
        return Level(buffer.nbytes, self.layout.tiles(place).footprint(buffer.nbytes), tensor_bytes)

    def _always_live(self, place: Placement) -> Level:
        code = self.code.resident[place]
        bodies = self.layout.functions.values() if self.layout.tiled else ()
        own = [p.by_tile.code for body in bodies for p in body if p.by_tile and p.places[0] == place]
        level = Level(code, self.layout.tiles(place).footprint(max(code - int(np.sum(own)), 0)))
        level = level.plus(Level(0, _whole_bytes(np.sum(own, axis=0)))) if own else level
        for buffer in self.stored[place]:
            level = level.plus(self._level(buffer, place))
        return level

    def _find_lives(self, frame: Frame) -> None:
        function, lives = frame.function, frame.lives
        for position, priced in enumerate(self.layout.functions[function]):
            for view in priced.touched:
                buffer = view.buffer
                if buffer in lives:
                    lives[buffer] = lives[buffer][0], position
                elif buffer.role == "temporary" or buffer in frame.lent:
                    lives[buffer] = position, position
        for buffer in frame.lent & lives.keys():
            first, last = lives[buffer]
            is_result = function.parameters[buffer] == WRITE
            lives[buffer] = (first, len(function.body)) if is_result else (-1, last)
        frame.places = {buffer: self.layout.placement[buffer] for buffer in lives}
        for position, priced in enumerate(self.layout.functions[function]):
            if priced.instruction.callees:
                self._enter(frame, position, priced)
            elif priced.touched and _may_overwrite_operand(priced.instruction):
                *operands, result = (view.buffer for view in priced.touched)
                if result in lives and lives[result][0] == position:
                    dying = [b for b in operands if b in lives and lives[b][1] == position]
                    frame.uncounted[position] = [b for b in dying if b.nbytes == result.nbytes][:1]
        for buffer, place, life in self.code.lives[function]:
            frame.places[buffer], lives[buffer] = place, life

    def _enter(self, frame: Frame, position: int, priced: Priced) -> None:
        """Find the frame of each callee of a call site."""
        call, lent = priced.instruction, {}
        if call.kind is CALL:
            uses, parameters = Counter(view.buffer for view in call.operands), call.callees[0].parameters
            bound = zip(parameters, call.operands, call.modes, priced.operand_places, strict=True)
            for parameter, view, mode, place in bound:
                life = frame.lives.get(view.buffer)
                if life is None or not view.is_whole or uses[view.buffer] > 1:
                    continue
                first, last = life
                if position == (first if mode == WRITE else last) and place == frame.places[view.buffer]:
                    lent[parameter] = view.buffer
        frame.inner[position] = []
        for callee in call.callees:
            frames = self._frames[callee]
            if len(frames) >= _MAX_FRAMES and frozenset(lent) not in frames:
                lent = {}
            frame.inner[position].append(frames.setdefault(frozenset(lent), Frame(callee, frozenset(lent))))
        frame.uncounted[position] = list(lent.values())

    def _find_levels(self, frame: Frame) -> None:
        body = self.layout.functions[frame.function]
        sizes = {buffer: self._level(buffer, frame.places[buffer]) for buffer in frame.lives}
        born, dying = defaultdict(list), defaultdict(list)
        for buffer, (first, last) in frame.lives.items():
            born[max(first, 0)].append(buffer)
            dying[last].append(buffer)
        needed = _last_needs(body, frame)
        held = dict.fromkeys(self.layout.places, NOTHING)
        for position, priced in enumerate(body):
            places = list(priced.places)
            for buffer in born.get(position, ()):
                places.append(place := frame.places[buffer])
                held[place] = held[place].plus(sizes[buffer])
            for inner in frame.inner.get(position, ()):
                places += inner.peaks
            levels = {place: held[place] for place in places}
            for buffer in frame.uncounted.get(position, ()):
                if (place := frame.places[buffer]) in levels:
                    levels[place] = levels[place].plus(sizes[buffer], -1)
            if priced.cost.scratch:
                on_tile = _whole_bytes(priced.by_tile.scratch) if priced.by_tile else priced.cost.tile_scratch
                scratch = Level(priced.cost.scratch, on_tile)
                levels[places[0]] = levels[places[0]].plus(scratch)
            frame.levels.append(levels)
            for place, total in frame.totals(position):
                frame.peaks[place] = total.at_least(frame.peaks.get(place, NOTHING))
            for buffer in needed.get(position, ()):
                place, only_fused = frame.places[buffer], sizes[buffer]._replace(tensor_bytes=0)
                held[place], sizes[buffer] = held[place].plus(sizes[buffer], -1).plus(only_fused), only_fused
            for buffer in dying.get(position, ()):
                held[frame.places[buffer]] = held[frame.places[buffer]].plus(sizes[buffer], -1)


def _whole_bytes(sizes: Array) -> Array:
    return np.asarray(np.ceil(sizes), np.int64)


def _last_needs(body: list[Priced], frame: Frame) -> dict[int, list[Buffer]]:
    """The buffers that only fusion keeps beyond each position. A compiler need not fuse, so that is not certain."""
    last = {view.buffer: at for at, priced in enumerate(body) for view in priced.instruction.operands}
    found = defaultdict(list)
    for buffer, position in last.items():
        if buffer in frame.lives and position < frame.lives[buffer][1] < len(body):
            found[position].append(buffer)
    return found


def _may_overwrite_operand(instruction: Instruction) -> bool:
    """Whether an IPU compiler would put the result in the place of an operand that is no longer needed."""
    kind = instruction.kind
    can_reuse = is_elementwise(kind) or kind in (ops.softmax.kind, ops.dynamic_update.kind)
    return can_reuse and instruction.modes.endswith(WRITE)


def _stored(layout: Layout) -> dict[Placement, dict[Buffer, None]]:
    """The variables that each place holds, and the constants that it uses."""
    stored: dict[Placement, dict[Buffer, None]] = {place: {} for place in layout.places}
    for body in layout.functions.values():
        for priced in body:
            for view, place in zip(priced.instruction.operands, priced.operand_places, strict=True):
                if view.buffer.role in ("variable", "constant"):
                    stored[layout.placement.get(view.buffer, place)][view.buffer] = None
    return stored
