"""Writes the reductions and sorts of popops, and the layers of popnn."""

from __future__ import annotations

import math
from collections.abc import Callable

from popxl import dtypes, ops
from popxl._ir import OpKind, View
from popxl.backends.poplar import library_ops
from popxl.backends.poplar.cpp import TYPES, braces, inverse, literal, option_flags, reshaped, shuffled
from popxl.backends.poplar.writer import Writer, as_matrix
from popxl.compiler import Instruction
from popxl.compiler.program import for_ops
from popxl.ops.activations import gelu_grad, softmax_grad
from popxl.ops.norms import group_norm_grad
from popxl.ops.pooling import average_pool_grad, max_pool_grad

_OPERATIONS = {ops.sum.kind: "ADD", ops.prod.kind: "MUL", ops.max.kind: "MAX", ops.min.kind: "MIN"}
_ON_BOOL = {"MAX": "LOGICAL_OR", "MIN": "LOGICAL_AND"}
_NON_LINEARITIES = {ops.gelu.kind: "GELU", ops.swish.kind: "SWISH", ops.softmax.kind: "SOFTMAX_STABLE"}

_LEAST_HALF_EPS = 1e-8  # below it, the inverse of a standard deviation could overflow float16


def _reduce(w: Writer, instruction: Instruction) -> None:
    (t, result), given = instruction.operands, instruction.attributes
    name = _OPERATIONS.get(instruction.kind) or given["operation"].upper()
    operation = _ON_BOOL[name] if t.dtype is dtypes.bool else name
    dtype = t.dtype.compute_dtype if name in ("ADD", "MUL") else t.dtype
    axes = sorted(given["axis"])
    call = (
        f"popops::reduce({w.graph}, {w.tensor(t)}, {TYPES[dtype]}, {braces(axes)}, "
        f"popops::ReduceParams(popops::Operation::{operation}), prog, {w.debug})"
    )
    kept = tuple(size for axis, size in enumerate(t.shape) if axis not in axes)
    w.assign(result, w.cast(call, dtype, t.dtype), kept)


def _pool(w: Writer, instruction: Instruction) -> None:
    kind, given, result = instruction.kind, instruction.attributes, instruction.results[0]
    batch, channels, *sizes = instruction.named.get("t", result).shape
    padding, is_max = given["padding"], (kind.gradient_of or kind) is ops.max_pool.kind
    lists = (sizes, given["kernel_size"], given["stride"], padding[: len(sizes)], padding[len(sizes) :])
    params = (
        f"popnn::pooling::PoolParams(popnn::PoolingType::{'MAX' if is_max else 'AVG'}, "
        f"{', '.join(map(braces, lists))}, {channels}, {batch}, {TYPES[result.dtype]})"
    )
    tensors = [w.tensor(view) for view in instruction.operands[:-1]]
    if kind is average_pool_grad.kind:  # it needs only the shapes of the forward tensors
        tensors = [w.variable(result.dtype, result.shape), *tensors * 2]
    name, flags = ("poolInputGradient", ["false"]) if kind.gradient_of else ("pool", [])
    arguments = ", ".join([w.graph, params, *tensors, *flags, "prog", w.debug])
    pooled = f"popnn::pooling::{name}({arguments})"
    covers_field = all(k >= n for k, n in zip(given["kernel_size"], sizes, strict=True))
    if kind is ops.max_pool.kind and (result.dtype is dtypes.float16 or covers_field):
        pooled = _with_infinities(w, params, tensors[0], pooled, result.dtype)
    w.assign(result, pooled, result.shape)


def _with_infinities(w: Writer, params: str, t: str, pooled: str, dtype: dtypes.dtype) -> str:
    """Mend a max pool that starts from a finite number: a second one finds the windows that hold only -inf."""
    lowest, tail = w.local("lowest", w.scalar(-math.inf, dtype)), f"prog, {w.debug}"
    is_above = f"Cast(NotEqual(_1, _2), {TYPES[dtype]})"
    marks = w.local("marks", f"popops::map({w.graph}, {is_above}, {braces((t, lowest))}, {tail}, kStepwise)")
    any_above = w.local("any_above", f"popnn::pooling::pool({w.graph}, {params}, {marks}, {tail})")
    operands = braces((w.local("pooled", pooled), lowest, any_above))
    return f"popops::map({w.graph}, Select(_1, _2, Cast(_3, BOOL)), {operands}, {tail}, kFused)"


def _non_linearity(w: Writer, instruction: Instruction) -> None:
    *operands, result = instruction.operands
    kind = instruction.kind.gradient_of or instruction.kind
    shape = (
        as_matrix(result.shape, instruction.attributes["axis"]) if kind is ops.softmax.kind else result.shape
    )
    name = "nonLinearityInputGradient" if len(operands) == 2 else "nonLinearity"
    tensors = ", ".join([w.tensor(view.broadcast(result.shape), shape) for view in operands])
    arguments = f"{w.graph}, popnn::NonLinearityType::{_NON_LINEARITIES[kind]}, {tensors}, prog, {w.debug}"
    w.assign(result, f"popnn::{name}({arguments})", shape)


def _log_softmax(w: Writer, instruction: Instruction) -> None:
    (t, result), axis = instruction.operands, instruction.attributes["axis"]
    order = (*range(axis), *range(axis + 1, len(t.shape)), axis)
    t = t.transpose(order)
    call = f"popnn::logSoftmax({w.graph}, {w.tensor(t)}, prog, {w.debug})"
    w.assign(result, shuffled(call, inverse(order)), result.shape)


def _less_each_group(w: Writer, t: View, groups: int, expression: str, centres: str | None = None) -> str:
    """An expression of each element and of its group's centre, which by default is the first element."""
    is_strided = w.program.options.groupNormStridedChannelGrouping
    shape = (t.shape[0], t.shape[1] // groups if is_strided else 1, groups)
    whole = w.local("groups", w.tensor(t, (*shape, t.size // math.prod(shape))))
    firsts = f"{whole}.slice(0, 1, 1).slice(0, 1, 3)"
    operands = braces((whole, reshaped(centres, None, (shape[0], 1, groups, 1)) if centres else firsts))
    difference = f"popops::map({w.graph}, {expression}, {operands}, prog, {w.debug}, kStepwise)"
    return w.local("centred", reshaped(difference, None, t.shape))


def _group_norm(w: Writer, instruction: Instruction) -> None:
    """PopLibs rounds the statistics to the type of its input, so each group is roughly centred first.

    That is enough for a forward pass in float16. The gradients' sums cancel, so they are in float32.
    """
    named, groups, eps = (
        instruction.named,
        instruction.attributes["num_groups"],
        instruction.attributes["eps"],
    )
    t = named["t"]
    dtype = t.dtype if "dy" not in named and eps >= _LEAST_HALF_EPS else dtypes.float32

    def operand(name: str) -> str:
        view = named[name]
        tensor = w.tensor(view) if name == "dy" else w.broadcast_operand(view, centred, 1)
        return w.local(name, w.cast(tensor, view.dtype, dtype))

    def call(name: str, arguments: str, type: str = "auto") -> str:
        return w.local(name, f"popnn::gn::{name}({w.graph}, {arguments}, {w.debug}, {options})", type)

    def moments_of(tensor: str, is_stable: str = "true") -> str:
        arguments = f"{tensor}, {literal(eps, dtypes.float32)}, prog, {groups}, false, {is_stable}, FLOAT"
        return call("groupNormStatistics", arguments)

    is_strided = literal(w.program.options.groupNormStridedChannelGrouping, dtypes.bool)
    options = w.local("options", option_flags({"groupNormStridedChannelGrouping": is_strided}), "OptionFlags")
    if dtype is dtypes.float16:  # halved, so that no difference overflows
        halves = "Sub(Mul(_1, ConstHalf(0.5f)), Mul(_2, ConstHalf(0.5f)))"
        means = moments_of(w.tensor(t), is_stable="false") + ".first"
        centred = _less_each_group(w, t, groups, halves, means)
        eps /= 4
    else:
        difference = "Sub(_1, _2)" if t.dtype is dtype else "Sub(Cast(_1, FLOAT), Cast(_2, FLOAT))"
        centred = _less_each_group(w, t, groups, difference)
    weight, moments = operand("weight"), moments_of(centred)
    statistics = f"{moments}.first, {moments}.second, prog"
    if "dy" in named:
        whitened, dy = call("groupNormWhiten", f"{centred}, {statistics}", "Tensor"), operand("dy")
        arguments = f"{whitened}, {dy}, {moments}.second, {weight}, prog, FLOAT"
        dt = call("groupNormGradients", arguments, "Tensor")
        others = call("groupNormParamGradients", f"{whitened}, {dy}, prog, FLOAT")
        values = [dt, f"{others}.first", f"{others}.second"]
    else:
        values = [call("groupNormalise", f"{centred}, {weight}, {operand('bias')}, {statistics}") + ".first"]
    for result, value in zip(instruction.results, values, strict=True):
        w.assign(result, w.cast(value, dtype, result.dtype), result.shape)


def _ascending_order(w: Writer, instruction: Instruction) -> None:
    keys, result = instruction.operands
    params = f"popops::TopKParams({instruction.attributes['k']}, false, popops::SortOrder::ASCENDING, true)"
    lines = w.tensor(keys, as_matrix(keys.shape, -1))
    call = f"popops::topKWithPermutation({w.graph}, prog, {lines}, {params}, {w.debug})"
    w.assign(result, f"{call}.second.reinterpret(INT)", as_matrix(result.shape, -1))


LIBRARY_CALLS: dict[OpKind, Callable[[Writer, Instruction], None]] = {
    **for_ops(_reduce, ops.sum, ops.prod, ops.max, ops.min, library_ops.extreme_of_numbers),
    **for_ops(_pool, ops.max_pool, max_pool_grad, ops.average_pool, average_pool_grad),
    **for_ops(_non_linearity, ops.gelu, gelu_grad, ops.swish, ops.softmax, softmax_grad),
    **for_ops(_group_norm, ops.group_norm, ops.layer_norm, group_norm_grad),
    ops.log_softmax.kind: _log_softmax,
    library_ops.ascending_order.kind: _ascending_order,
}
