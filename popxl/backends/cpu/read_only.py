"""Finds the weights that only the host can change, and chooses those of which the engine may keep packed copies."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

from popxl._ir import Buffer, Constant, Variable, View
from popxl.backends.cpu.kernels import KERNELS
from popxl.backends.cpu.map_steps import MAP
from popxl.compiler import Function, Instruction

# The packed copies may take this share of the read-only weights, or so many bytes if that is more.
_SHARE, _LEAST_BYTES = 1 / 16, 4 << 20
_FEW_ROWS = 4  # a product of so few reads its weights as they are
_SMALL_ROW_BYTES = 4096  # a loop may step through millions of smaller rows, so they count as one
_WINOGRAD_GROWTH = {"conv": 16 / 9, "conv_input_grad": 36 / 9}

_Source = tuple[Buffer, int]  # a constant or a variable, and an element of it


def _sources(functions: Sequence[Function]) -> dict[Buffer, set[_Source]]:
    """Constants, unwritten variables and the parameters that are given nothing else, with where each may start."""
    written = {view.buffer for function in functions for i in function.body for view in i.written}
    used = (view.buffer for function in functions for i in function.body for view in i.operands)
    sources = {b: {(b, 0)} for b in used if b.role in ("constant", "variable") and b not in written}
    for function in reversed(functions):
        for parameter in written.intersection(function.parameters):
            sources.pop(parameter, None)
        for site, (callee, arguments) in (
            (i, call) for i in function.body if i.callees for call in i.calls()
        ):
            rows = itertools.chain(site.attributes.get("rows", ()), itertools.repeat((0, 0)))
            for parameter, view, (first, step) in zip(callee.parameters, arguments, rows, strict=False):
                if view.buffer in sources:
                    trips = range(site.most_trips if step and parameter.nbytes >= _SMALL_ROW_BYTES else 1)
                    offsets = [view.offset + first + trip * step for trip in trips]
                    given = {(buffer, start + at) for buffer, start in sources[view.buffer] for at in offsets}
                    sources.setdefault(parameter, set()).update(given)
                else:
                    written.add(parameter)
    return sources


def _packable(instruction: Instruction) -> Iterator[tuple[int, View, float, bool]]:
    """Each read that a kernel may pack: its number, its view, its packed bytes, and whether packing is likely."""
    name, reads, *_ = KERNELS[instruction.kind].call(instruction)
    if name == "matmul":
        depth = max(1, reads[0].shape[-1])
        for index, view in enumerate(reads[:2]):
            yield index, view, 4 * math.prod(view.shape[-2:]), reads[1 - index].size > _FEW_ROWS * depth
    elif name in _WINOGRAD_GROWTH:
        growth = _WINOGRAD_GROWTH[name] if reads[1].shape[1:-1] == (3, 3) else 1
        yield 1, reads[1], 4 * reads[1].size * growth, True


def packed_reads(functions: Sequence[Function], replicas: int) -> dict[tuple[Function, int], list[int]]:
    """By function and position, the reads whose packed form may be kept. Callees come first in `functions`.

    A copy saves packing once for each use, so those that a run uses most often come first.
    """
    sources = _sources(functions)

    def values(buffer: Buffer) -> int:
        if isinstance(buffer.tensor, Variable):
            return min(replicas, buffer.tensor.replica_grouping.num_groups)
        return 1 if isinstance(buffer.tensor, Constant) else replicas

    passes, candidates = Counter({functions[-1]: 1}), []
    for function in reversed(functions):
        for position, instruction in enumerate(function.body):
            passes.update(
                dict.fromkeys(instruction.callees, min(passes[function] * instruction.most_trips, 2**40))
            )
            kind = instruction.kind
            if (
                kind is MAP
                or kind not in KERNELS
                or all(v.buffer not in sources for v in instruction.operands)
            ):
                continue
            for index, view, nbytes, is_likely in _packable(instruction):
                copies = {
                    (buffer, start + view.offset, view.shape[-2:], view.strides[-2:]): nbytes * values(buffer)
                    for buffer, start in sources.get(view.buffer, ())
                }
                if copies:
                    candidates.append(
                        (is_likely, passes[function] / len(copies), (function, position), index, copies)
                    )
    uses: dict[Hashable, float] = defaultdict(float)
    for is_likely, count, _, _, copies in candidates:
        for copy in copies:
            uses[copy] += count * is_likely
    weights = sum(b.nbytes * values(b) for b in sources if b.role in ("constant", "variable"))
    room, kept = max(_SHARE * weights, _LEAST_BYTES), set[Hashable]()
    chosen: dict[tuple[Function, int], list[int]] = {}
    for _, _, place, index, copies in sorted(
        candidates, key=lambda c: -c[0] * min(map(uses.__getitem__, c[-1]))
    ):
        if (needed := sum(nbytes for copy, nbytes in copies.items() if copy not in kept)) <= room:
            room -= needed
            kept.update(copies)
            chosen.setdefault(place, []).append(index)
    return chosen
