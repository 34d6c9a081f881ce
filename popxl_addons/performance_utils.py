"""Counts of floating-point operations, at two for a multiply-add. `popxl.estimate` gives cycles and memory."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache

import popxl
from popxl import Graph, Op, Tensor, extending, ops
from popxl.editing import Family, callees_first, expansion_of
from popxl_addons.graph import GraphWithNamedArgs, wrapped

__all__ = ["evaluate_FLOPs", "total_FLOPs"]


def _convolution(features: Tensor, weight: Tensor) -> int:
    """Each element on the side of the weight's first axis meets the rest of the weight."""
    return 2 * features.nelms * math.prod(weight.shape[1:])


def _per_element(count: int) -> Callable[[Op], int]:
    return lambda op: count * op.outputs[0].nelms


# Per element, a norm takes 1 for the mean, 3 for the variance and 3 to scale and shift. Its gradient takes those
# 4 again, 1 to scale, 3 for the parameters and 7 for the input. Without a mean or a shift there are fewer.
_RULES: dict[tuple[object, ...], Callable[[Op], int]] = {
    (ops.add, ops.sub, ops.mul, ops.div, ops.add_): _per_element(1),
    (ops.group_norm, ops.layer_norm, ops.batch_norm_training): _per_element(7),
    (extending.group_norm_grad, extending.batch_norm_training_grad): _per_element(15),
    (ops.rms_norm,): _per_element(4),
    (extending.rms_norm_grad,): _per_element(11),
    (ops.matmul, ops.matmul_pow2scaled): lambda op: 2 * op.outputs[0].nelms * op.inputs[0].shape[-1],
    (ops.sparse_matmul,): lambda op: 2 * op.operands["values"].nelms * op.outputs[0].shape[1],
    (ops.conv, ops.conv_pow2scaled): lambda op: _convolution(op.outputs[0], op.inputs[1]),
    (ops.conv_transpose, ops.conv_transpose_pow2scaled): lambda op: _convolution(*op.inputs[:2]),
    (extending.conv_input_grad,): lambda op: _convolution(*op.inputs[:2]),
    (extending.conv_weight_grad,): lambda op: _convolution(op.inputs[1], op.outputs[0]),
}


def _bodies(op: Op) -> tuple[Graph, ...]:
    """The graphs that a call, loop, conditional, einsum or custom op stands for."""
    inside = expansion_of(op) if op.is_a(ops.einsum) or op.family is Family.CUSTOM else None
    return op.called_graphs if inside is None else (inside,)


def _count(op: Op, bodies: list[Counter[str]]) -> Mapping[str, int]:
    if bodies:
        costliest = max(bodies, key=Counter.total)
        return {kind: count * op.attributes.get("count", 1) for kind, count in costliest.items()}
    if not op.outputs or not op.outputs[0].dtype.is_floating_point:
        return {}
    rule = next((rule for functions, rule in _RULES.items() if op.is_a(*functions)), None)
    return {op.kind: rule(op)} if rule else {}


def evaluate_FLOPs(graph: Graph | GraphWithNamedArgs) -> dict[str, int]:
    """The operations in one run of a graph on one replica, by kind of op, with their sum under `"TOT"`.

    Only matmuls (also those of an einsum), convolutions, norms and `+ - * /` count. A called graph counts each time
    that it runs, and a conditional as its costlier branch.
    """
    root = wrapped(graph).graph
    known: dict[Graph, Counter[str]] = {}
    bodies = cache(_bodies)
    for current in callees_first(root, lambda caller: (body for op in caller.ops for body in bodies(op))):
        known[current] = Counter()
        for op in current.ops:
            known[current].update(_count(op, [known[body] for body in bodies(op)]))
    return {**known[root], "TOT": known[root].total()}


def total_FLOPs(ir: popxl.Ir) -> dict[str, int]:
    """`evaluate_FLOPs` of the main graph."""
    return evaluate_FLOPs(ir.main_graph)
