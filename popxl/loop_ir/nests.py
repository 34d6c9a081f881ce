"""Lets neighbouring maps of one shape share their loops."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from popxl._ir import Buffer, View
from popxl._ir.storage.overlap import may_overlap
from popxl.compiler.program import READ
from popxl.loop_ir.steps import Map, Nest, Step, Whole, accesses, moved

_MAX_MAPS = 64  # in a nest, and the steps that one may pass on its way there


class _Placed:
    """A step, with whether it writes each view of each buffer."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.views: dict[Buffer, dict[View, bool]] = defaultdict(dict)
        self.note(step)

    def note(self, step: Step) -> None:
        for view, mode in accesses(step):
            self.views[view.buffer][view] = mode != READ or self.views[view.buffer].get(view, False)

    def conflicts(self, later: Map) -> Iterator[bool]:
        """For each access that must stay before one of a map's, whether it is to the very same view."""
        for view, mode in accesses(later):
            for own, written in self.views.get(view.buffer, {}).items():
                if (written or mode != READ) and may_overlap(own, view):
                    yield own == view and view.shape == later.target.shape

    def takes(self, later: Map) -> bool:
        """Add a map if this is a nest that it can run in, element by element."""
        if not isinstance(self.step, Nest) or len(self.step.maps) >= _MAX_MAPS:
            return False
        first = self.step.maps[0].target
        target = later.target.strided_reshape(first.shape) if later.target.size == first.size else None
        value = target and moved(later.value, lambda view: view.strided_reshape(first.shape))
        if not (target and value) or [s == 1 for s in target.strides] != [s == 1 for s in first.strides]:
            return False
        if not all(self.conflicts(member := Map(target, value))):
            return False
        self.step.maps.append(member)
        self.note(member)
        return True


def nested(steps: list[Step]) -> list[Step]:
    """The steps with each map in the latest nest that takes it, or else in a new one."""
    placed: list[_Placed] = []
    for step in steps:
        if isinstance(step, Whole):
            step = step._replace(bodies=tuple(map(nested, step.bodies)))
        if not isinstance(step, Map):
            placed.append(_Placed(step))
            continue
        position, is_scalar = len(placed), step.target.size == 1
        for earlier in reversed(placed[-_MAX_MAPS:]):
            if earlier.takes(step):
                position = -1
            if position < 0 or next(earlier.conflicts(step), None) is not None:
                break
            position -= 1
        if position >= 0:  # a scalar goes early, where it keeps no larger maps apart
            placed.insert(position if is_scalar else len(placed), _Placed(Nest([step])))
    return [entry.step for entry in placed]
