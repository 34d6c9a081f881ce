"""Counts of floating-point operations, at two for a multiply-add. `popxl.estimate` gives cycles and memory."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

import popxl
from popxl import Graph, Op, Tensor, extending, ops
from popxl.editing import Family, callees_first, expansion_of
from popxl.ops.checks import check_choice
from popxl_addons.graph import GraphWithNamedArgs, wrapped

__all__ = ["evaluate_FLOPs", "evaluate_ir_FLOPs", "format_flops_scientific", "print_FLOPs", "total_FLOPs"]

# Every breakdown has these types of op. It has the others only if they occur.
_USUAL_TYPES = ("MatMul", "Add", "Sub", "Mul", "Div", "GroupNormalization")
_EXPONENTS = {"K": 3, "M": 6, "G": 9, "T": 12}


def _convolution(features: Tensor, weight: Tensor) -> int:
    """Each element on the side of the weight's first axis meets the rest of the weight."""
    return 2 * features.nelms * math.prod(weight.shape[1:])


def _per_element(count: int) -> Callable[[Op], int]:
    return lambda op: count * op.outputs[0].nelms


# Per element, a norm takes 1 for the mean, 3 for the variance and 3 to scale and shift. Its gradient takes those
# 4 again, 1 to scale, 3 for the parameters and 7 for the input. Without a mean or a shift there are fewer.
_RULES: list[tuple[str, tuple[object, ...], Callable[[Op], int]]] = [
    ("Add", (ops.add, ops.add_), _per_element(1)),
    ("Sub", (ops.sub,), _per_element(1)),
    ("Mul", (ops.mul,), _per_element(1)),
    ("Div", (ops.div,), _per_element(1)),
    ("GroupNormalization", (ops.group_norm, ops.layer_norm), _per_element(7)),
    ("GroupNormalization", (extending.group_norm_grad,), _per_element(15)),
    ("BatchNormalization", (ops.batch_norm_training,), _per_element(7)),
    ("BatchNormalization", (extending.batch_norm_training_grad,), _per_element(15)),
    ("RMSNormalization", (ops.rms_norm,), _per_element(4)),
    ("RMSNormalization", (extending.rms_norm_grad,), _per_element(11)),
    (
        "MatMul",
        (ops.matmul, ops.matmul_pow2scaled),
        lambda op: 2 * op.outputs[0].nelms * op.inputs[0].shape[-1],
    ),
    ("MatMul", (ops.sparse_matmul,), lambda op: 2 * op.operands["values"].nelms * op.outputs[0].shape[1]),
    ("Conv", (ops.conv, ops.conv_pow2scaled), lambda op: _convolution(op.outputs[0], op.inputs[1])),
    ("Conv", (ops.conv_transpose, ops.conv_transpose_pow2scaled), lambda op: _convolution(*op.inputs[:2])),
    ("Conv", (extending.conv_input_grad,), lambda op: _convolution(*op.inputs[:2])),
    ("Conv", (extending.conv_weight_grad,), lambda op: _convolution(op.inputs[1], op.outputs[0])),
]


def _bodies(op: Op) -> tuple[Graph, ...]:
    """The graphs that a call, loop, conditional, einsum or custom op stands for."""
    inside = expansion_of(op) if op.is_a(ops.einsum) or op.family is Family.CUSTOM else None
    return op.called_graphs if inside is None else (inside,)


def _own_counts(graph: Graph) -> Iterator[tuple[str, str, int]]:
    """The type, result's id and count of each op that has a rule."""
    for op in graph.ops:
        if op.outputs and op.outputs[0].dtype.is_floating_point:
            yield from ((kind, op.outputs[0].id, rule(op)) for kind, of, rule in _RULES if op.is_a(*of))


def _breakdown(root: Graph, times: int) -> dict[str, Any]:
    bodies = cache(_bodies)
    graphs = callees_first(root, lambda caller: (body for op in caller.ops for body in bodies(op)))
    own = {graph: list(_own_counts(graph)) for graph in graphs}
    totals: dict[Graph, int] = {}

    def called(graph: Graph) -> Iterator[tuple[Graph, int]]:
        for op in filter(bodies, graph.ops):
            yield max(bodies(op), key=totals.__getitem__), op.attributes.get("count", 1)

    for graph in graphs:
        totals[graph] = sum(count for *_, count in own[graph]) + sum(totals[g] * n for g, n in called(graph))
    runs, counts = Counter({root: times}), {kind: dict[str, int]() for kind in _USUAL_TYPES}
    for graph in filter(runs.__getitem__, reversed(graphs)):
        for body, trips in called(graph):
            runs[body] += runs[graph] * trips
        for kind, name, count in own[graph]:
            by_op = counts.setdefault(kind, {})
            by_op[name] = by_op.get(name, 0) + count * runs[graph]
    return {**counts, "TOT": totals[root] * times}


def evaluate_FLOPs(graph: Graph | GraphWithNamedArgs) -> dict[str, Any]:
    """The operations in one run of a graph on one replica, with their sum under `"TOT"`.

    Each type of op, such as `"MatMul"`, has a dict of counts by the id of the op's result. Only matmuls (also those
    of an einsum), convolutions, norms and `+ - * /` count. A called graph counts each time that it runs, and a
    conditional as its costlier branch. A `while_loop` counts as one trip.
    """
    return _breakdown(wrapped(graph).graph, 1)


def evaluate_ir_FLOPs(ir: popxl.Ir) -> dict[str, Any]:
    """`evaluate_FLOPs` of the main graph, over all replicas."""
    return _breakdown(ir.main_graph, ir.replication_factor)


def total_FLOPs(ir: popxl.Ir) -> int:
    """The operations in one run, over all replicas."""
    total: int = evaluate_ir_FLOPs(ir)["TOT"]
    return total


def format_flops_scientific(flops: float, numerical_format: str = "nearest3") -> str:
    """A count such as `1.500e6`. The exponent is that of `"K"`, `"M"`, `"G"` or `"T"`, or the `"nearest3"` below."""
    check_choice(numerical_format, (*_EXPONENTS, "nearest3"), "numerical_format")
    exponent = _EXPONENTS.get(numerical_format, (len(str(int(abs(flops)))) - 1) // 3 * 3)
    return f"{flops / 10**exponent:.3f}e{exponent}"


def print_FLOPs(breakdown: Mapping[str, Any], mode: str = "type", numerical_format: str = "nearest3") -> None:
    """Print what `evaluate_FLOPs` gives, largest first: a row for each `"type"` of op or, if `"flat"`, for each op."""
    types = {kind: by_op for kind, by_op in breakdown.items() if kind != "TOT" and by_op}
    if check_choice(mode, ("type", "flat"), "mode") == "type":
        rows = [(kind, sum(by_op.values())) for kind, by_op in types.items()]
    else:
        rows = [(f"{kind} {name}", count) for kind, by_op in types.items() for name, count in by_op.items()]
    total = sum(count for _, count in rows)
    rows = [*sorted(rows, key=lambda row: -row[1]), ("TOT", total)]
    width = max(len(label) for label, _ in rows)
    for label, count in rows:
        print(
            f"{label:{width}}  {format_flops_scientific(count, numerical_format):>12}  {count / (total or 1):6.1%}"
        )
