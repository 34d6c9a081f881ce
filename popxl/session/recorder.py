"""Connects what a Session was asked to record to its Program."""

from __future__ import annotations

from popxl._ir import Ir
from popxl.compiler import CompilationOptions, Program
from popxl.compiler.driver import with_probes
from popxl.compiler.tensor_paths import TensorPaths
from popxl.compiler.watching import Watch
from popxl.session.watched import Patterns, Watched, as_patterns, chosen_paths


class Recorder:
    """Holds the records of the last run. Each run starts new ones, so those that the user has kept stay whole."""

    def __init__(self, ir: Ir, watch: Patterns | None) -> None:
        self._ir, self._watch, self.watched = ir, None, Watched()
        if patterns := as_patterns(watch):
            paths = TensorPaths(ir)
            chosen = chosen_paths(paths, patterns)
            self._watch, self.watched = Watch(paths), Watched(chosen, ir.instance_replicas)
            self._watch.add(chosen, lambda *value: self.watched.record(*value))

    def probed(self, whole: Program, options: CompilationOptions) -> Program:
        """The Program in which the watched tensors survive every pass."""
        return whole if self._watch is None else with_probes(whole, self._ir, options, self._watch.tensors)

    def connected(self, probed: Program) -> Program:
        """That Program, reporting to this recorder."""
        return probed if self._watch is None else self._watch.connect(probed)

    def begin_run(self) -> None:
        """Start new records."""
        if self.watched:
            self.watched = self.watched.emptied()
