"""Marks the inputs and results whose transfers overlap with compute."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.utils import _pytree as pytree

from poptorch.enums import OverlapMode
from poptorch.errors import Error
from poptorch.tracing import state
from popxl import Tensor, ops
from popxl.extending import user_line

if TYPE_CHECKING:
    from poptorch.tracing import Traced


def _copies(t: Tensor) -> list[Tensor]:
    """A tensor, and those that it is a copy of, back to the original. The importer adds copies of its own."""
    chain = [t]
    while (op := chain[-1].producer) and op.is_a(ops.identity):
        chain.append(op.inputs[0])
    return chain


class _Mark:
    """One tensor's mark, which is checked once the graph is built."""

    def __init__(self, mode: OverlapMode) -> None:
        self._overlaps, self._line = mode is not OverlapMode.NoOverlap, user_line()
        self._marked: Tensor | None = None  # if it is used

    def build(self, t: Tensor) -> Tensor:
        self._marked = ops.identity(t)
        return self._marked

    def on_input(self, traced: Traced) -> None:
        if self._marked is None:
            return
        sources = _copies(self._marked)[1:]
        name = next((name for name, t in traced.model.inputs.items() if t is sources[-1]), None)
        if name is None:
            raise Error("set_overlap_for_input must be applied directly to an input of the model", self._line)
        if any(len(t.consumers) > 1 or t in t.graph.outputs for t in sources):
            raise Error(
                f"set_overlap_for_input must be the only use of {name}. Use what it returns instead",
                self._line,
            )
        if self._overlaps:
            traced.overlapped_inputs.add(name)

    def on_output(self, traced: Traced) -> None:
        results = {name: _copies(traced.model.outputs[name]) for name in traced.outputs}
        name = next((name for name, chain in results.items() if self._marked in chain), None)
        if name is None:
            raise Error("the model must return what set_overlap_for_output returns, as it is", self._line)
        if sum(results[other][-1] is results[name][-1] for other in traced.outputs) > 1:
            raise Error(
                "set_overlap_for_output cannot be applied to a tensor that is returned twice", self._line
            )
        if self._overlaps:
            traced.overlapped_outputs.add(name)


def _marked(tensors: Any, mode: OverlapMode, check: Any) -> Any:
    if not isinstance(mode, OverlapMode):
        raise Error(f"the mode of an overlap must be an OverlapMode, not {mode!r}")
    if not any(map(torch.is_tensor, pytree.tree_leaves(tensors))):
        raise Error(f"an overlap needs a tensor, or a structure that has some, not {tensors!r}")
    if not (trace := state.current()):
        return tensors

    def marked(t: Any) -> Any:
        mark = _Mark(mode)
        trace.finishers.append(lambda traced: check(mark, traced))
        return state.built(mark.build, [t])[0]

    return pytree.tree_map_only(torch.Tensor, marked, tensors)


def set_overlap_for_input(input_tensors: Any, mode: OverlapMode) -> Any:
    """Load these inputs of the model while the previous micro-batch computes. Use only what it returns."""
    return _marked(input_tensors, mode, _Mark.on_input)


def set_overlap_for_output(output_tensors: Any, mode: OverlapMode) -> Any:
    """Store these results while the next micro-batch computes. The model must return each once."""
    return _marked(output_tensors, mode, _Mark.on_output)
