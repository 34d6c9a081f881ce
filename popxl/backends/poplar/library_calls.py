"""Writes the calls of popops, poplin and popnn that are not elementwise maps."""

from __future__ import annotations

import math
from collections.abc import Callable

from popxl import dtypes, ops
from popxl._base.arguments import Shape
from popxl._ir import OpKind, View
from popxl.backends.poplar import library_ops
from popxl.backends.poplar.cpp import TYPES, braces, inverse, literal, option_flags, reshaped, shuffled
from popxl.backends.poplar.writer import Writer, as_matrix
from popxl.compiler import Instruction
from popxl.compiler.program import for_ops
from popxl.ops.activations import gelu_grad, softmax_grad
from popxl.ops.conv import conv_input_grad, conv_weight_grad
from popxl.ops.linear_algebra import matrix_shapes
from popxl.ops.norms import group_norm_grad
from popxl.ops.pooling import average_pool_grad, max_pool_grad

_OPERATIONS = {ops.sum.kind: "ADD", ops.prod.kind: "MUL", ops.max.kind: "MAX", ops.min.kind: "MIN"}
_ON_BOOL = {"MAX": "LOGICAL_OR", "MIN": "LOGICAL_AND"}
_NON_LINEARITIES = {ops.gelu.kind: "GELU", ops.swish.kind: "SWISH", ops.softmax.kind: "SOFTMAX_STABLE"}
_PASSES = {ops.conv.kind: None, conv_input_grad.kind: "TRAINING_BWD", conv_weight_grad.kind: "TRAINING_WU"}


def _cast(w: Writer, tensor: str, old: dtypes.dtype, new: dtypes.dtype) -> str:
    return tensor if old is new else f"popops::cast({w.graph}, {tensor}, {TYPES[new]}, prog, {w.debug})"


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
    w.assign(result, _cast(w, call, dtype, t.dtype), kept)


def _planner_options(
    instruction: Instruction, partials: dtypes.dtype, proportion: float | None, /, **more: str | None
) -> str:
    """`partials` and `proportion` are for an op that names none."""
    given = instruction.attributes
    is_half = (given["partials_type"] or partials) is instruction.operands[0].dtype is dtypes.float16
    if given["available_memory_proportion"] is not None:
        proportion = given["available_memory_proportion"]
    return option_flags(
        {"partialsType": "half" if is_half else "float", "availableMemoryProportion": proportion, **more}
    )


def _matmul(w: Writer, instruction: Instruction) -> None:
    lhs, rhs, result = instruction.operands
    left, right, (*batch, rows, columns) = matrix_shapes(lhs.shape, rhs.shape)
    groups, inner = math.prod(batch), left[-1]
    lhs, rhs = lhs.reshape(left), rhs.reshape(right)
    if math.prod(right[:-2]) == 1:  # one product over all rows
        groups, rows = 1, groups * rows
    else:
        lhs, rhs = lhs.broadcast((*batch, rows, inner)), rhs.broadcast((*batch, inner, columns))
    shapes = (groups, rows, inner), (groups, inner, columns)
    dtype = dtypes.float32 if lhs.dtype is dtypes.float32 else result.dtype
    numerics = w.program.numerics
    options = _planner_options(instruction, numerics.matmul_partials, numerics.matmul_proportion)
    tail = f"{w.debug}, {w.local('options', options, 'OptionFlags')}, m.plans()"
    plan = f"{w.graph}, {TYPES[lhs.dtype]}, {TYPES[dtype]}, {braces(shapes[0])}, {braces(shapes[1])}, {tail}"
    a = w.tensor(lhs, shapes[0], f"poplin::createMatMulGroupedInputLHS({plan})")
    b = w.tensor(rhs, shapes[1], f"poplin::createMatMulGroupedInputRHS({plan})")
    call = f"poplin::matMulGrouped({w.graph}, {a}, {b}, prog, {TYPES[dtype]}, {tail})"
    w.assign(result, _cast(w, call, dtype, result.dtype), (groups, rows, columns))


def _convolution(w: Writer, instruction: Instruction) -> None:
    kind, given, result = instruction.kind, instruction.attributes, instruction.results[0]
    named = {"t": result, "weight": result, **instruction.named}
    (batch, _, *sizes), (filters, channels, *kernel) = named["t"].shape, named["weight"].shape
    groups = given["groups"]
    grouped = (groups, filters // groups, channels, *kernel)
    shape = f"{TYPES[result.dtype]}, {batch}, {braces(sizes)}, {braces(kernel)}, {channels}, {grouped[1]}, {groups}"
    window = ", ".join(braces(given[name]) for name in ("stride", "padding", "dilation"))
    params = w.local("params", f"windowed(poplin::ConvParams({shape}), {window})", "poplin::ConvParams")
    defaults = w.program.numerics.conv_partials, w.program.numerics.conv_proportion
    options = w.local(
        "options", _planner_options(instruction, *defaults, **{"pass": _PASSES[kind]}), "OptionFlags"
    )
    tail = f"{w.debug}, {options}, m.plans()"

    def operand(name: str, creator: str, shape: Shape | None = None) -> str:
        return w.tensor(named[name], shape, f"poplin::{creator}({w.graph}, {params}, {tail})")

    if kind is conv_weight_grad.kind:
        operands = f"{w.tensor(named['dy'])}, {operand('t', 'createInput')}, {params}"
        call = f"poplin::calculateWeightDeltas({w.graph}, {operands}, prog, {tail})"
        return w.assign(result, call, grouped)
    weights = operand("weight", "createWeights", grouped)
    if kind is ops.conv.kind:
        operands = f"{operand('t', 'createInput')}, {weights}, {params}, false"
    else:
        operands = f"{w.tensor(named['dy'])}, {weights}, poplin::getGradientParams({params}), true"
    w.assign(result, f"poplin::convolution({w.graph}, {operands}, prog, {tail})", result.shape)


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
    w.assign(result, f"popnn::pooling::{name}({arguments})", result.shape)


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


def _nearly_centred(w: Writer, t: View, groups: int) -> str:
    """Each group less its first element. No result changes, but a mean that dwarfs the spread does no harm."""
    is_strided = w.program.options.groupNormStridedChannelGrouping
    shape = (t.shape[0], t.shape[1] // groups if is_strided else 1, groups)
    whole = w.local("groups", w.tensor(t, (*shape, t.size // math.prod(shape))))
    first, second = (name if t.dtype is dtypes.float32 else f"Cast({name}, FLOAT)" for name in ("_1", "_2"))
    operands = braces((whole, f"{whole}.slice(0, 1, 1).slice(0, 1, 3)"))
    difference = f"popops::map({w.graph}, Sub({first}, {second}), {operands}, prog, {w.debug})"
    return w.local("centred", reshaped(difference, None, t.shape))


def _group_norm(w: Writer, instruction: Instruction) -> None:
    """In float32, since PopLibs would round the statistics to the type of the input."""
    given, named = instruction.attributes, instruction.named

    def as_float32(name: str) -> str:
        return w.local(name, _cast(w, w.tensor(named[name]), named[name].dtype, dtypes.float32))

    def call(name: str, arguments: str, type: str = "auto") -> str:
        return w.local(name, f"popnn::gn::{name}({w.graph}, {arguments}, {w.debug}, {options})", type)

    is_strided = literal(w.program.options.groupNormStridedChannelGrouping, dtypes.bool)
    options = w.local("options", option_flags({"groupNormStridedChannelGrouping": is_strided}), "OptionFlags")
    t, weight = _nearly_centred(w, named["t"], given["num_groups"]), as_float32("weight")
    eps = literal(given["eps"], dtypes.float32)
    moments = call("groupNormStatistics", f"{t}, {eps}, prog, {given['num_groups']}, false, true, FLOAT")
    statistics = f"{moments}.first, {moments}.second, prog"
    if "dy" in named:
        whitened, dy = call("groupNormWhiten", f"{t}, {statistics}", "Tensor"), as_float32("dy")
        arguments = f"{whitened}, {dy}, {moments}.second, {weight}, prog, FLOAT"
        dt = call("groupNormGradients", arguments, "Tensor")
        others = call("groupNormParamGradients", f"{whitened}, {dy}, prog, FLOAT")
        values = [dt, f"{others}.first", f"{others}.second"]
    else:
        values = [call("groupNormalise", f"{t}, {weight}, {as_float32('bias')}, {statistics}") + ".first"]
    for result, value in zip(instruction.results, values, strict=True):
        w.assign(result, _cast(w, value, dtypes.float32, result.dtype), result.shape)


def _table(w: Writer, table: View, offsets: View, is_planned: bool) -> tuple[str, str]:
    """The table as a matrix, and the plan for its lookups."""
    shape = as_matrix(table.shape, len(offsets.shape))
    if not is_planned or shape[1] == 1:
        return w.tensor(table, shape), "popops::SlicePlan()"
    start = f"{w.graph}, {TYPES[table.dtype]}"
    value = f"popops::embedding::plan({start}, {shape[0]}, {shape[1]}, {{{offsets.size}}}, {{}})"
    plan = w.local("plan", value, "popops::SlicePlan")
    create = f"popops::createSliceableTensor({start}, {braces(shape)}, {{0}}, {{1}}, {plan}, {{}}, {w.debug})"
    return w.tensor(table, shape, create), plan


def _multi_slice(w: Writer, instruction: Instruction) -> None:
    table, offsets, result = instruction.operands
    matrix, plan = _table(w, table, offsets, is_planned=offsets.size > 1)
    if offsets.size == 1:
        call = f"dynamicSlice({w.graph}, {matrix}, {w.tensor(offsets, (1,))}, {{0}}, {{1}}, prog"
    else:
        column = w.tensor(offsets, (offsets.size, 1))
        call = f"multiSlice({w.graph}, {matrix}, {column}, {{0}}, {{1}}, prog, {plan}, {{}}"
    w.assign(result, f"popops::{call}, {w.debug})")


def _multi_update(w: Writer, instruction: Instruction) -> None:
    (table, offsets, rows), combine = instruction.operands, instruction.attributes["combine"]
    count, columns = as_matrix(rows.shape, len(offsets.shape))
    matrix, plan = _table(w, table, offsets, is_planned=combine == "sum")
    if count == 1 and combine == "assign":
        operands = f"{matrix}, {w.tensor(rows, (1, columns))}, {w.tensor(offsets, (1,))}"
        return w.line(f"popops::dynamicUpdate({w.graph}, {operands}, {{0}}, {{1}}, prog, {w.debug});")
    name = {"assign": "multiUpdate", "sum": "multiUpdateAdd", "max": "multiUpdateMax"}[combine]
    operands = f"{matrix}, {w.tensor(rows, (count, 1, columns))}, {w.tensor(offsets, (count, 1))}"
    scale = f", {w.scalar(1, table.dtype)}" if combine == "sum" else ""
    w.line(f"popops::{name}({w.graph}, {operands}{scale}, {{0}}, {{1}}, prog, {plan}, {{}}, {w.debug});")


def _ascending_order(w: Writer, instruction: Instruction) -> None:
    keys, result = instruction.operands
    params = f"popops::TopKParams({instruction.attributes['k']}, false, popops::SortOrder::ASCENDING, true)"
    lines = w.tensor(keys, as_matrix(keys.shape, -1))
    call = f"popops::topKWithPermutation({w.graph}, prog, {lines}, {params}, {w.debug})"
    w.assign(result, f"{call}.second.reinterpret(INT)", as_matrix(result.shape, -1))


LIBRARY_CALLS: dict[OpKind, Callable[[Writer, Instruction], None]] = {
    **for_ops(_reduce, ops.sum, ops.prod, ops.max, ops.min, library_ops.extreme_of_numbers),
    **for_ops(_convolution, ops.conv, conv_input_grad, conv_weight_grad),
    **for_ops(_pool, ops.max_pool, max_pool_grad, ops.average_pool, average_pool_grad),
    **for_ops(_non_linearity, ops.gelu, gelu_grad, ops.swish, ops.softmax, softmax_grad),
    **for_ops(_group_norm, ops.group_norm, ops.layer_norm, group_norm_grad),
    ops.matmul.kind: _matmul,
    ops.log_softmax.kind: _log_softmax,
    library_ops.multi_slice.kind: _multi_slice,
    library_ops.multi_update_.kind: _multi_update,
    library_ops.ascending_order.kind: _ascending_order,
}
