"""The reverse sweep over a list of ops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from popxl import dtypes, ops
from popxl.context import get_current_graph
from popxl.editing import on_behalf_of
from popxl.editing.cloning import beside
from popxl.errors import GradientError
from popxl.graph import recording
from popxl.op import Op
from popxl.ops.arithmetic import add_n
from popxl.ops.casts import with_meta_shape_
from popxl.ops.composite import expand, zeros_like
from popxl.ops.utils import cast_if_needed
from popxl.tensor import Tensor
from popxl.transforms.autodiff.bookkeeping import is_kept_apart
from popxl.transforms.autodiff.control_flow import Gradients, call_gradients, conditional_gradients
from popxl.transforms.autodiff.workspace import JOINING, Workspace, tagging


def check_no_writes(forward_ops: Iterable[Op], owner: str) -> None:
    """An overwritten value is gone by the time its gradient would need it."""
    for op in forward_ops:
        if seen := [t for t in op.modified_inputs if not is_kept_apart(t)]:
            how = "passes by reference" if op.definition.sites else "overwrites"
            raise GradientError(
                f"{owner} cannot be differentiated: its {op.kind} at {op.source} {how} "
                f"{seen[0].name}. Use the form that is not in place (`x = x + y` for `x += y`), "
                "or move the write out of the graph"
            )


class Backward:
    """Adds gradient ops to the current graph. It adds more than is needed, for the caller to prune.

    Attributes:
        recomputed: The forward ops that were added again, whose effects must not be.
        swept: The ops that a gradient went through, those of expansions included.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self.recomputed: set[Op] = set()
        self.swept: list[Op] = []

    def sweep(
        self,
        forward_ops: Sequence[Op],
        value_of: Callable[[Tensor], Tensor],
        seeds: Iterable[tuple[Tensor, Tensor]],
        wanted: Sequence[Tensor],
    ) -> Gradients:
        """The gradient of each wanted tensor, or None where none arrives.

        `value_of` gives the current graph's stand-in for a forward tensor.
        """
        varying = set(wanted)
        for op in forward_ops:
            if op.differentiable and not varying.isdisjoint(op.inputs):
                varying.update(op.outputs)
        parts: dict[Tensor, list[Tensor]] = {}
        for t, seed in seeds:
            if t.dtype is not dtypes.bool:
                parts.setdefault(t, []).append(seed)
        for op in reversed(forward_ops):
            if not op.differentiable or varying.isdisjoint(op.inputs) or parts.keys().isdisjoint(op.outputs):
                continue
            self.swept.append(op)
            with on_behalf_of(op), tagging(get_current_graph(), op.kind):
                incoming = [_total(t, parts) for t in op.outputs]
                for t, gradient in zip(op.inputs, self._through(op, value_of, incoming), strict=True):
                    if gradient is not None and t in varying and t.dtype is not dtypes.bool:
                        parts.setdefault(t, []).append(_conformed(gradient, t, op))
        with tagging(get_current_graph(), JOINING):
            return [_total(t, parts) for t in wanted]

    def _through(self, op: Op, value_of: Callable[[Tensor], Tensor], incoming: Gradients) -> Gradients:
        """A gradient or None for each operand."""
        kind = op.definition
        if kind.sites:
            through_site = call_gradients if op.kind == "call" else conditional_gradients
            return through_site(op, self._workspace, value_of, incoming)
        if kind.gradient is not None:
            return _apply_rule(op, value_of, incoming)
        if kind.expansion is not None:
            return self._through_expansion(op, value_of, incoming)
        return [None] * len(op.inputs)

    def _through_expansion(
        self, op: Op, value_of: Callable[[Tensor], Tensor], incoming: Gradients
    ) -> Gradients:
        """Recompute a composite from its operands and differentiate that, leaving the forward node whole."""
        # The views keep the operands distinct, even if one tensor is given twice.
        operands = [with_meta_shape_(value_of(t), t.meta_shape) for t in op.inputs]
        arguments = {**op.attributes, **op.definition.group(op.input_names, operands)}
        with recording(get_current_graph()) as expanded:
            results = expand(op.definition, arguments, [t.dtype for t in op.outputs])
        check_no_writes(expanded, f"the {op.kind} at {op.source}, which has no gradient rule,")
        self.recomputed.update(expanded)
        seeds = [(t, gradient) for t, gradient in zip(results, incoming, strict=True) if gradient is not None]
        return self.sweep(expanded, lambda t: t, seeds, operands)


def _total(t: Tensor, parts: dict[Tensor, list[Tensor]]) -> Tensor | None:
    """The sum of the contributions to a tensor's gradient, which then stands for them."""
    if len(parts.get(t, ())) > 1:
        with beside(*(part for part in parts[t] if part.producer), t):
            parts[t] = [add_n(*parts[t])]
    return parts[t][0] if t in parts else None


def _apply_rule(op: Op, value_of: Callable[[Tensor], Tensor], incoming: Gradients) -> Gradients:
    rule = op.definition.gradient
    assert rule is not None
    arguments: dict[str, Any] = dict(op.attributes)
    for name, operand in op.operands.items():
        if rule.wants(name):
            arguments[name] = (
                value_of(operand) if isinstance(operand, Tensor) else tuple(map(value_of, operand))
            )
    seeds = [zeros_like(t) if g is None else g for t, g in zip(op.outputs, incoming, strict=True)]
    results = [value_of(t) for t in op.outputs] if rule.wants("y") else seeds
    several = len(seeds) > 1 or op.definition.returns_sequence
    arguments.update(g=tuple(seeds) if several else seeds[0], y=tuple(results) if several else results[0])
    returned = rule(arguments)
    by_name = returned if isinstance(returned, dict) else {op.input_names[0]: returned}
    streams = {name: iter(value) for name, value in by_name.items() if isinstance(value, list | tuple)}
    return [next(streams[name]) if name in streams else by_name.get(name) for name in op.input_names]


def _conformed(gradient: Tensor, t: Tensor, op: Op) -> Tensor:
    """A gradient with its tensor's spec: summed over the axes that were broadcast, and cast."""
    if not isinstance(gradient, Tensor) or gradient.graph is not get_current_graph():
        raise GradientError(
            f"the gradient rule of the {op.kind} at {op.source} gave {gradient!r} for {t.name}"
        )
    if gradient.shape != t.shape:
        added = gradient.rank - t.rank
        padded = (1,) * added + t.shape
        if added < 0 or any(
            size not in (1, given) for size, given in zip(padded, gradient.shape, strict=True)
        ):
            raise GradientError(
                f"the gradient rule of the {op.kind} at {op.source} gave {gradient.spec} for {t.name}, {t.spec}"
            )
        axes = [axis for axis, size in enumerate(padded) if size != gradient.shape[axis]]
        gradient = (ops.sum(gradient, axes, keepdims=True) if axes else gradient).reshape_(t.shape)
    gradient = cast_if_needed(gradient, t.dtype)
    return gradient if gradient.meta_shape == t.meta_shape else with_meta_shape_(gradient, t.meta_shape)
