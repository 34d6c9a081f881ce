"""The reverse sweep over a list of ops."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import Any

from popxl import dtypes, ops
from popxl._ir import Op, Tensor, get_current_graph
from popxl._ir.graph import recording
from popxl._ir.op_kind import Omitted
from popxl.editing import on_behalf_of
from popxl.editing.cloning import beside
from popxl.errors import GradientError
from popxl.ops.arithmetic import add_n
from popxl.ops.call import CALL
from popxl.ops.casts import with_meta_shape_
from popxl.ops.composite import expand, zeros_like
from popxl.ops.conditional import CONDITIONAL
from popxl.ops.repeat import REPEAT
from popxl.ops.tiles import tile_map
from popxl.ops.utils import cast_if_needed
from popxl.ops.while_loop import WHILE
from popxl.transforms.autodiff.control_flow import call_gradients, conditional_gradients
from popxl.transforms.autodiff.loops import RepeatGradient
from popxl.transforms.autodiff.paths import is_continuous
from popxl.transforms.autodiff.state import (
    DETACH_ADVICE,
    GRADIENT_SUM,
    AutodiffState,
    Gradients,
    Outcomes,
    ValueOf,
    gradient_ops_of,
)
from popxl.transforms.autodiff.tiles import map_gradients
from popxl.transforms.autodiff.while_loops import WhileGradient
from popxl.transforms.autodiff.writes import check_no_writes

_THROUGH_SITE = {
    CALL: call_gradients,
    CONDITIONAL: conditional_gradients,
    REPEAT: RepeatGradient.of,
    WHILE: WhileGradient.of,
}


class Backward:
    """Adds gradient ops to the current graph. It adds more than is needed, for the caller to prune.

    Attributes:
        recomputed: The forward ops that were added again, whose effects must not be.
        swept: The ops that a gradient went through, those of expansions included.
        unknown: The tensors that stand for gradients that could not be made, each with the reason.
    """

    def __init__(self, state: AutodiffState) -> None:
        self._state = state
        self.recomputed: set[Op] = set()
        self.swept: list[Op] = []
        self.unknown: dict[Tensor, GradientError] = {}

    def sweep(
        self,
        forward_ops: Sequence[Op],
        value_of: ValueOf,
        seeds: Iterable[tuple[Tensor, Tensor]],
        wanted: Sequence[Tensor],
    ) -> Gradients:
        """The gradient of each wanted tensor, or None where none arrives."""
        reloaded = self._state.reloads.among(forward_ops, wanted)
        varying = {*wanted, *reloaded}
        for op in forward_ops:
            if op.differentiable and not varying.isdisjoint(op.inputs):
                varying.update(op.outputs)
        parts: dict[Tensor, list[Tensor]] = {}
        for t, seed in seeds:
            if t.dtype is not dtypes.bool:
                parts.setdefault(t, []).append(seed)
        for op in reversed(forward_ops):
            for loaded in filter(parts.__contains__, op.outputs if reloaded else ()):
                for t, lost in reloaded.get(loaded, {}).items():
                    parts.setdefault(t, []).append(self._as_gradient(lost, t, op))
            if not op.differentiable or varying.isdisjoint(op.inputs) or parts.keys().isdisjoint(op.outputs):
                continue
            self.swept.append(op)
            with on_behalf_of(op), gradient_ops_of(op.kind) as added:
                incoming = [_total(t, parts) for t in op.outputs]
                try:
                    outcomes = self._operand_gradients(op, value_of, incoming, varying)
                except GradientError as error:
                    outcomes = [error if is_continuous(t) else None for t in op.inputs]
                    self.recomputed.update(added)
                earlier = next((self.unknown[g] for g in incoming if g in self.unknown), None)
                for t, outcome in zip(op.inputs, outcomes, strict=True):
                    outcome = earlier if earlier and isinstance(outcome, GradientError) else outcome
                    if outcome is not None and t in varying and t.dtype is not dtypes.bool:
                        parts.setdefault(t, []).append(self._as_gradient(outcome, t, op))
        with gradient_ops_of(GRADIENT_SUM):
            return [_total(t, parts) for t in wanted]

    def _as_gradient(self, outcome: Tensor | GradientError, t: Tensor, op: Op) -> Tensor:
        if not isinstance(outcome, GradientError):
            return _to_spec_of(outcome, t, op)
        stand_in = zeros_like(t)
        self.unknown[stand_in] = outcome
        return stand_in

    def _operand_gradients(
        self, op: Op, value_of: ValueOf, incoming: Gradients, varying: Container[Tensor]
    ) -> Outcomes:
        """What each operand gets."""
        kind = op.definition
        if kind is tile_map.kind:
            return map_gradients(op, self._state, value_of, incoming, varying)
        if kind.sites:
            return _THROUGH_SITE[kind](op, self._state, value_of, incoming, varying)
        if kind.gradient is None and kind.expansion is not None:
            return self._through_expansion(op, value_of, incoming, varying)
        given: list[Any] = (
            _apply_rule(op, value_of, incoming) if kind.gradient else [Omitted] * len(op.inputs)
        )
        # Integers and bools are steps, whose slope is zero.
        is_smooth = any(g is not None and is_continuous(t) for t, g in zip(op.outputs, incoming, strict=True))
        for index, t in enumerate(op.inputs):
            if given[index] is Omitted:
                given[index] = _no_rule(op, t) if is_smooth and is_continuous(t) else None
        return given

    def _through_expansion(
        self, op: Op, value_of: ValueOf, incoming: Gradients, varying: Container[Tensor]
    ) -> Gradients:
        """Recompute a composite from its operands and differentiate that, leaving the forward node whole."""
        # The views keep the operands distinct, even if one tensor is given twice.
        operands = [with_meta_shape_(value_of(t), t.meta_shape) for t in op.inputs]
        arguments = {**op.attributes, **op.definition.group(op.input_names, operands)}
        with recording(get_current_graph()) as expanded:
            results = expand(op.definition, arguments, [t.dtype for t in op.outputs])
        try:
            check_no_writes(expanded, f"the {op.kind} at {op.source}, which has no gradient rule,")
        except GradientError as error:
            raise GradientError(f"{error}. {DETACH_ADVICE}") from None
        self.recomputed.update(expanded)
        seeds = [(t, gradient) for t, gradient in zip(results, incoming, strict=True) if gradient is not None]
        wanted = [operand for operand, t in zip(operands, op.inputs, strict=True) if t in varying]
        found = dict(zip(wanted, self.sweep(expanded, lambda t: t, seeds, wanted), strict=True))
        return [found.get(operand) for operand in operands]


def _no_rule(op: Op, operand: Tensor) -> GradientError:
    return GradientError(
        f"a gradient reaches the {op.kind} at {op.source}, which has none for {operand.name}. "
        f"{DETACH_ADVICE}. Otherwise give the gradient yourself, with popxl.custom_op"
    )


def _total(t: Tensor, parts: dict[Tensor, list[Tensor]]) -> Tensor | None:
    """The sum of the contributions to a tensor's gradient, which then stands for them."""
    if len(parts.get(t, ())) > 1:
        with beside(*(part for part in parts[t] if part.producer), t):
            parts[t] = [add_n(*parts[t])]
    return parts[t][0] if t in parts else None


def _apply_rule(op: Op, value_of: ValueOf, incoming: Gradients) -> list[Any]:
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
    if returned is None:
        return [None] * len(op.inputs)
    by_name = returned if isinstance(returned, dict) else {op.input_names[0]: returned}
    streams = {name: iter(value) for name, value in by_name.items() if isinstance(value, list | tuple)}
    return [next(streams[name]) if name in streams else by_name.get(name, Omitted) for name in op.input_names]


def _to_spec_of(gradient: Tensor, t: Tensor, op: Op) -> Tensor:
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
