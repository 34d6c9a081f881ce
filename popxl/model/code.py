"""When code is in memory: always, unless its graph is loaded with `remote_code_load`."""

from __future__ import annotations

from collections import Counter

from popxl import dtypes, ops
from popxl._ir import Buffer, Placement
from popxl.compiler.program import Function, Instruction
from popxl.model.layout import Codelet, Layout


class Code(Buffer):
    """The code of a graph on one set of tiles."""

    __slots__ = ("graph",)

    def __init__(self, graph: str, nbytes: int) -> None:
        super().__init__(dtypes.uint8, (nbytes,))
        self.graph = graph


def loaded_graph(instruction: Instruction) -> str | None:
    """The name of the function whose code an instruction loads, if it loads any."""
    return str(instruction.attributes["graph"].id) if instruction.kind is ops.remote_code_load.kind else None


def _code_of(functions: list[Function], layout: Layout) -> Counter[Placement]:
    """The code of functions that are in memory together, and so share their codelets."""
    code, codelets = Counter[Placement](), Counter[Codelet]()
    for function in functions:
        code += layout.code[function]
        codelets |= layout.codelets[function]
    for (place, _, _), nbytes in codelets.items():
        code[place] += nbytes
    return code


class CodeLoads:
    """Loaded code is live from its load to the last call before the next load.

    Attributes:
        sizes: The code of each graph that is loaded somewhere.
        resident: The code that is always live.
        lives: For each function, the code that it holds, where, and between which positions.
    """

    def __init__(self, layout: Layout) -> None:
        functions = layout.program.functions
        loaded = {loaded_graph(i) for function in functions for i in function.body}
        self.sizes = {f.name: _code_of([f], layout) for f in functions if f.name in loaded}
        self.lives: dict[Function, list[tuple[Code, Placement, tuple[int, int]]]] = {}
        self._needs: dict[Function, set[str]] = {}  # runs it before it loads it
        self._leaves: dict[Function, set[str]] = {}  # loads it for a later caller
        for function in functions:
            self._follow(function, is_main=function is layout.program.main)
        # Code that runs before any load must be there from the start.
        early = self._needs[layout.program.main]
        for function in functions:
            self.lives[function] = [life for life in self.lives[function] if life[0].graph not in early]
        self.resident = _code_of(
            [f for f in functions if f.name in early or f.name not in self.sizes], layout
        )

    def _follow(self, function: Function, is_main: bool) -> None:
        needs = {function.name} & self.sizes.keys()
        intervals: dict[str, list[list[int]]] = {}
        unused: set[str] = set()
        for position, instruction in enumerate(function.body if self.sizes else ()):
            for name in {name for callee in instruction.callees for name in self._needs[callee]}:
                if name in intervals:
                    intervals[name][-1][1] = position
                    unused.discard(name)
                else:
                    needs.add(name)
            loads = {name for callee in instruction.callees for name in self._leaves[callee]}
            for name in loads | (self.sizes.keys() & {loaded_graph(instruction)}):
                if name not in intervals or intervals[name][-1][1] < position:
                    intervals.setdefault(name, []).append([position, position])
                unused.add(name)
        self._needs[function], self._leaves[function] = needs, unused
        held_by_caller = set() if is_main else needs | unused
        self.lives[function] = [
            (Code(name, nbytes), place, (first, last))
            for name in sorted(intervals.keys() - held_by_caller)
            for first, last in intervals[name]
            for place, nbytes in self.sizes[name].items()
        ]
