"""Connects what a Session was asked to record to its Program."""

from __future__ import annotations

from collections.abc import Sequence

from popxl._ir import Ir, Tensor
from popxl.compiler import CompilationOptions, Program
from popxl.compiler.driver import with_probes
from popxl.compiler.exponents import loss_scales, scaled_ops, with_exponents
from popxl.compiler.tensor_paths import TensorPaths
from popxl.compiler.watching import Watch
from popxl.session.exponent_counts import ExponentCounts
from popxl.session.watched import Patterns, Watched, as_patterns, chosen_paths


class Recorder:
    """Holds the records of the last run. Each run starts a new `watched`, so one that the user has kept stays whole."""

    counts_all = False  # whether every Session counts exponents, as under `popxl profile --ranges`

    def __init__(self, ir: Ir, watch: Patterns | None, ranges: bool) -> None:
        if not isinstance(ranges, bool):
            raise TypeError(f"ranges must be True or False, not {ranges!r}")
        self._ir, self.watched = ir, Watched()
        self.counts = ExponentCounts(scaled_ops(ir.main_graph)) if ranges or self.counts_all else None
        patterns, scales = as_patterns(watch), loss_scales(ir.main_graph) if self.counts else []
        self._watch = self._watch_of(patterns, scales) if patterns or scales else None

    def _watch_of(self, patterns: Sequence[str | Tensor], scales: Sequence[Tensor]) -> Watch:
        paths = TensorPaths(self._ir)
        watch, chosen = Watch(paths), chosen_paths(paths, patterns)
        self.watched = Watched(chosen, self._ir.instance_replicas)
        watch.add(chosen, lambda *value: self.watched.record(*value))
        if self.counts:
            watch.add((path for path in paths.paths if path.tensor in scales), self.counts.note_scale)
        return watch

    def probed(self, whole: Program, options: CompilationOptions) -> Program:
        """The Program in which the watched tensors survive every pass."""
        return whole if self._watch is None else with_probes(whole, self._ir, options, self._watch.tensors)

    def connected(self, probed: Program) -> Program:
        """That Program, reporting to this recorder."""
        program = probed if self._watch is None else self._watch.connect(probed)
        return program if self.counts is None else with_exponents(program, self.counts.handler_for)

    def begin_run(self) -> None:
        """Start new records."""
        if self.watched:
            self.watched = self.watched.emptied()
        if self.counts:
            self.counts.clear()
