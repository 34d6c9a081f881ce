"""Finds layer norms and activations that an exporter spelt out, and puts one op in their place."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import popxl
from popxl import Op, Tensor, editing, ops
from popxl.extending import recording
from popxl.ops.define import OpFunction
from popxl.tensor import Constant

Replacement = Callable[[], Tensor]

# A constant's rounding, relative to its value.
_TOLERANCE = {popxl.bfloat16: 4e-3, popxl.float16: 1e-3, popxl.float32: 1e-6}


def _operands(t: Tensor | None, kind: OpFunction[..., Any]) -> Sequence[Tensor]:
    """The operands of a tensor's producer if that is of this kind, and otherwise none."""
    return t.producer.inputs if t is not None and t.producer and t.producer.is_a(kind) else ()


def _only(t: Tensor | None, kind: OpFunction[..., Any]) -> Tensor | None:
    return next(iter(_operands(t, kind)), None)


def _number(t: Tensor) -> float | None:
    return float(t.data.item()) if isinstance(t, Constant) and t.nelms == 1 else None


def _is_close(value: float | None, wanted: float, like: Tensor) -> bool:
    return value is not None and math.isclose(value, wanted, rel_tol=_TOLERANCE[like.dtype])


def _both_ways(t: Tensor | None, kind: OpFunction[..., Any]) -> list[tuple[Tensor, Tensor]]:
    operands = _operands(t, kind)
    return [(operands[0], operands[1]), (operands[1], operands[0])] if operands else []


def _plus_number(t: Tensor | None) -> tuple[Tensor | None, float | None]:
    return next(((x, _number(c)) for x, c in _both_ways(t, ops.add) if _number(c) is not None), (None, None))


def _factors(t: Tensor, atom: Tensor | None = None, depth: int = 3) -> tuple[float, list[Tensor]]:
    """`t` as a number times a product of tensors, however it was bracketed. `atom` is never taken apart."""
    if (number := _number(t)) is not None:
        return number, []
    if t is not atom and depth:
        if operands := _operands(t, ops.mul):
            (a, left), (b, right) = (_factors(each, atom, depth - 1) for each in operands)
            return a * b, left + right
        if (operands := _operands(t, ops.div)) and (divisor := _number(operands[1])):
            number, tensors = _factors(operands[0], atom, depth - 1)
            return number / divisor, tensors
        if (operands := _operands(t, ops.pow)) and _number(operands[1]) == 3:
            return 1, [operands[0]] * 3
    return 1, [t]


def _is_product(t: Tensor | None, number: float, x: Tensor, power: int = 1) -> bool:
    if t is None:
        return False
    found, tensors = _factors(t, x)
    return _is_close(found, number, x) and tensors == [x] * power


def _is_tanh_argument(t: Tensor | None, x: Tensor) -> bool:
    """`sqrt(2 / pi) * (x + 0.044715 * x**3)`, with or without `x` taken out of the sum."""
    if t is None:
        return False
    number, tensors = _factors(t, x)
    others = [each for each in tensors if each is not x]
    if not _is_close(number, math.sqrt(2 / math.pi), x) or len(others) != 1 or len(tensors) > 2:
        return False
    if len(tensors) == 1:
        return any(a is x and _is_product(b, 0.044715, x, 3) for a, b in _both_ways(others[0], ops.add))
    square, one = _plus_number(others[0])
    return one == 1 and _is_product(square, 0.044715, x, 2)


def _halved_pairs(t: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each `(a, b)` for which `t` is `0.5 * a * b`."""
    pairs = []
    for outer, inner in _both_ways(t, ops.mul):
        if _number(outer) == 0.5:
            pairs += _both_ways(inner, ops.mul)
        for half, other in _both_ways(inner, ops.mul):
            if _number(half) == 0.5:
                pairs += [(outer, other), (other, outer)]
    return pairs


def _activation(t: Tensor) -> Replacement | None:
    for x, gate in _halved_pairs(t):
        curve, one = _plus_number(gate)
        if one == 1 and x.spec == t.spec:
            if _is_product(_only(curve, ops.erf), math.sqrt(0.5), x):
                return partial(ops.geluerf, x)
            if _is_tanh_argument(_only(curve, ops.tanh), x):
                return partial(ops.gelu, x)
    for x, gate in _both_ways(t, ops.mul):
        if _only(gate, ops.sigmoid) is x:
            return partial(ops.swish, x)
    return None


def _row_mean_of(t: Tensor | None) -> Tensor | None:
    """`x`, if `t` is its mean along the last axis."""
    x = _only(t, ops.mean)
    if t is None or x is None or t.producer is None:
        return None
    return x if t.producer.attributes["axis"] == (x.rank - 1,) and t.rank == x.rank else None


def _deviation_of(t: Tensor) -> Tensor | None:
    """`x`, if `t` is `x` less the mean of each row."""
    operands = _operands(t, ops.sub)
    return operands[0] if operands and _row_mean_of(operands[1]) is operands[0] else None


def _over_root_mean_square(t: Tensor) -> tuple[Tensor, float] | None:
    """`(x, eps)`, if `t` is `x / sqrt(mean(x * x) + eps)` along the last axis."""
    quotients = _both_ways(t, ops.div)[:1]
    for x, inverse in _both_ways(t, ops.mul):
        quotients += [(x, root) for root in _operands(inverse, ops.reciprocal)]
        quotients += [(x, root) for one, root in _both_ways(inverse, ops.div)[:1] if _number(one) == 1]
    for x, root in quotients:
        mean_square, eps = _plus_number(_only(root, ops.sqrt))
        for a, b in _both_ways(_row_mean_of(mean_square), ops.mul)[:1]:
            # Some exporters subtract the mean twice, once for each use.
            is_alike = a is x or (_deviation_of(a) is not None and _deviation_of(a) is _deviation_of(x))
            if a is b and is_alike and eps is not None and x.spec == t.spec:
                return x, eps
    return None


def _scaled_norm(t: Tensor) -> tuple[Tensor, Tensor, float] | None:
    for normalised, weight in _both_ways(t, ops.mul):
        fits = weight.shape == t.shape[-1:] and normalised.spec == t.spec
        if fits and (found := _over_root_mean_square(normalised)):
            return found[0], weight, found[1]
    return None


def last_axis_layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """A layer norm over the last elements of `x`, as many as the weight has."""
    rows = x.reshape((x.nelms // max(weight.nelms, 1), weight.nelms))
    return ops.layer_norm(rows, weight, bias, eps).reshape(x.shape)


def _norm(t: Tensor) -> Replacement | None:
    for scaled, bias in _both_ways(t, ops.add):
        found = _scaled_norm(scaled) if bias.shape == t.shape[-1:] and scaled.spec == t.spec else None
        if found and (x := _deviation_of(found[0])) is not None:
            return partial(last_axis_layer_norm, x, found[1], bias, found[2])
    if (rms := _scaled_norm(t)) is None:
        return None
    if (x := _deviation_of(rms[0])) is None:
        return partial(ops.rms_norm, *rms)
    weight = rms[1]
    return lambda: last_axis_layer_norm(x, weight, ops.init(weight.shape, weight.dtype), rms[2])


def _is_unused(op: Op, outputs: set[Tensor]) -> bool:
    is_pure = bool(op.outputs) and not op.has_effect and not op.modified_inputs
    return is_pure and not op.called_graphs and not any(t.consumers or t in outputs for t in op.outputs)


def erase_unused(graph: popxl.Graph) -> None:
    """Erase the ops of an imported graph that its outputs do not need, such as those read only for a shape."""
    outputs = set(graph.outputs)
    for op in reversed(graph.ops):
        if _is_unused(op, outputs):
            editing.erase_ops(op)


def fuse_patterns(graph: popxl.Graph) -> None:
    """Replace each spelt-out layer norm, RMS norm, GELU and swish in a graph by the op that computes it.

    Axes, shapes and constants must match exactly, and a step that something else reads is kept. The other steps
    are erased, so mark the tensors that you need as outputs first. A graph with in-place writes is left alone.
    """
    listed = graph.ops
    if any(op.modified_inputs for op in listed):
        return
    outputs, erased = set(graph.outputs), set[Op]()
    for op in reversed(listed):  # so that the longest match is found first
        if op in erased or not op.is_a(ops.add, ops.mul) or op.outputs[0].dtype not in _TOLERANCE:
            continue
        (old,) = op.outputs
        replacement = (_activation(old) or _norm(old)) if old.nelms else None
        if replacement is None:
            continue
        with editing.inserting(before=op), editing.on_behalf_of(op), recording(graph) as created:
            new = replacement()
        for made in created:
            made.tags.update(op.tags)
        pending = [t.producer for t in op.inputs]
        editing.replace_op(op, [new])
        if old in outputs:
            outputs.add(new)
        while pending:
            step = pending.pop()
            if step is not None and step not in erased and _is_unused(step, outputs):
                pending += [t.producer for t in step.inputs]
                editing.erase_ops(step)
                erased.add(step)
