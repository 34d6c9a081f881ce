"""The engine's kernel for each kind of instruction. `docs/engine.md` describes the kernels."""

from __future__ import annotations

import math
from functools import partial

from popxl import dtypes, ops
from popxl._ir import OpKind, View
from popxl.backends.cpu.batch_norm import BATCH_NORM_EXPANSIONS, BATCH_NORM_KERNELS
from popxl.backends.cpu.kernel_call import (
    VECTOR_FLOATS,
    Kernel,
    KernelCall,
    MapCall,
    epilogue_call,
    kernel_reads,
    sum_attributes,
)
from popxl.backends.cpu.map_steps import MAP, MapProgram
from popxl.backends.cpu.sliding_windows import WINDOW_EXPANSIONS, WINDOW_KERNELS
from popxl.compiler import Instruction
from popxl.compiler.emitter import temporary
from popxl.compiler.program import COPY, READ, WRITE, copy_instruction
from popxl.compiler.target import OpQuery
from popxl.ops.activations import softmax_grad
from popxl.ops.index_checks import any_outside
from popxl.ops.indexing import put_along_axis_, take_or_zero, with_size
from popxl.ops.linear_algebra import matrix_shapes
from popxl.ops.norms import group_norm_grad, rms_norm_grad
from popxl.ops.partials import half_matmul
from popxl.ops.reductions import reduced_shape
from popxl.ops.standardise import standardise, standardise_grad

# One thread takes a whole row of a softmax or a norm, and cannot be interrupted. Longer ones are decomposed.
LONGEST_ROW = 2**24

MATMULS = (ops.matmul.kind, half_matmul.kind)
GATHERS = (ops.take_along_axis.kind, take_or_zero.kind)

# Its operands are those that the matmul reads, then those of a map whose input 0, the product, is left out.
MATMUL_MAP = OpKind("matmul+map", elementwise=True)
# Its result is the third operand of a matmul that has the attribute `panels`.
PACK_PANELS = OpKind("pack_panels")
# Its operands are a matrix, then those of a map as for `MATMUL_MAP`.
SOFTMAX_MAP = OpKind("softmax+map", elementwise=True)
# Its operands are a matrix and a column of indices, then those of a map likewise.
GATHER_MAP = OpKind("gather+map", elementwise=True)
# Its operands are a matrix, a table, a column of indices into that, and their product.
MATMUL_GATHERED = OpKind("matmul_gathered")
# These two have the operands of the engine's kernels. Attention's map has its inputs before the results.
EXP_SUMS, ATTENTION = OpKind("exp_sums"), OpKind("attention")


# A compute set that `popxl.backends.llvm` has compiled. What it reads comes first.
NATIVE = OpKind("native")


def _native(instruction: Instruction) -> KernelCall:
    operands, reads = instruction.operands, instruction.modes.count(READ)
    return KernelCall("native", operands[:reads], operands[reads:], instruction.attributes["settings"])


def _axis_last(view: View, axis: int) -> View:
    return view.transpose([*range(axis), *range(axis + 1, len(view.shape)), axis])


def _map(instruction: Instruction) -> KernelCall:
    program: MapProgram = instruction.attributes["program"]
    operands = instruction.operands
    return KernelCall("map", map=MapCall(program, operands[: program.inputs], operands[program.inputs :]))


def _reduce(op: str, instruction: Instruction) -> KernelCall:
    x, y = instruction.operands
    kept = reduced_shape(x.shape, instruction.attributes["axis"], keepdims=True)
    return KernelCall("reduce", [x], [y.reshape(kept)], {"op": op})


def _arg_reduce(op: str, instruction: Instruction) -> KernelCall:
    (x, y), axis = instruction.operands, instruction.attributes["dim"]
    y = y.reshape(with_size(x.shape, axis, 1))
    return KernelCall("arg_reduce", [_axis_last(x, axis)], [_axis_last(y, axis)], {"op": op})


def _scan(instruction: Instruction) -> KernelCall:
    x, y = (_axis_last(view, instruction.attributes["dim"]) for view in instruction.operands)
    return KernelCall("scan", [x], [y])


def _argsort(instruction: Instruction) -> KernelCall:
    x, y = (_axis_last(view, instruction.attributes["axis"]) for view in instruction.operands)
    return KernelCall("argsort", [x], [y], {"descending": instruction.attributes["descending"]})


def _gather(instruction: Instruction) -> KernelCall:
    (x, indices, y), axis = instruction.operands, instruction.attributes["axis"]
    reads = [x.broadcast(with_size(y.shape, axis, x.shape[axis])), indices.broadcast(y.shape)]
    return KernelCall("gather", reads, [y], {"axis": axis})


def gathers_rows(gather: Instruction) -> bool:
    """Whether a gather takes whole rows of a float32 matrix."""
    x, indices, y = gather.operands
    is_by_row = gather.attributes["axis"] == 0 and indices.shape == (y.shape[0], 1)
    return is_by_row and x.dtype is dtypes.float32


def _gather_map(instruction: Instruction) -> KernelCall:
    x, indices = instruction.operands[:2]
    reads = [x, indices.broadcast(instruction.operands[-1].shape)]
    return KernelCall("gather", reads, (), {"axis": 0}, epilogue_call(instruction))


def _scatter(instruction: Instruction) -> KernelCall:
    y, indices, values = instruction.operands
    attributes = {"axis": instruction.attributes["axis"], "op": instruction.attributes["combine"]}
    return KernelCall("scatter", [values, indices.broadcast(values.shape)], [y], attributes)


def _any_outside(instruction: Instruction) -> KernelCall:
    allowed = instruction.attributes["allowed"]._asdict()
    signed = {name: bits - 2**64 * (bits >= 2**63) for name, bits in allowed.items()}
    return KernelCall("any_outside", instruction.operands[:1], instruction.operands[1:], signed)


def transposed(stack: View) -> View:
    """Each matrix of a stack, transposed."""
    return _axis_last(stack, len(stack.shape) - 2)


def matrices(matmul: Instruction) -> tuple[View, View, View]:
    """A matmul's operands as stacks of matrices with the same batch axes."""
    lhs, rhs, *_, product = matmul.operands
    left, right, shape = matrix_shapes(lhs.shape, rhs.shape)
    a = lhs.reshape(left).broadcast(shape[:-2] + left[-2:])
    b = rhs.reshape(right).broadcast(shape[:-2] + right[-2:])
    return a, b, product.reshape(shape)


def _product_attributes(instruction: Instruction) -> dict[str, int]:
    return {"panels": 1} if "panels" in instruction.attributes else sum_attributes(instruction)


def _matmul(instruction: Instruction) -> KernelCall:
    a, b, c = matrices(instruction)
    return KernelCall("matmul", [a, b, *instruction.operands[2:-1]], [c], _product_attributes(instruction))


def _matmul_map(instruction: Instruction) -> KernelCall:
    return KernelCall(
        "matmul", kernel_reads(instruction), (), _product_attributes(instruction), epilogue_call(instruction)
    )


def softmax_rows(instruction: Instruction) -> list[View]:
    """The operands of a softmax or its gradient, as matrices with a row for each softmax."""
    shape, axis = instruction.operands[0].shape, instruction.attributes["axis"]
    return [view.reshape((math.prod(shape[:axis]), math.prod(shape[axis:]))) for view in instruction.operands]


def _softmax(name: str, instruction: Instruction) -> KernelCall:
    *reads, y = softmax_rows(instruction)
    return KernelCall(name, reads, [y])


def _attention(instruction: Instruction) -> KernelCall:
    attributes, operands, count = (
        dict(instruction.attributes),
        instruction.operands,
        instruction.modes.count(READ),
    )
    program, sources, shape = (attributes.pop(name) for name in ("program", "sources", "scores"))
    own = count - program.inputs + len(sources)
    stages = MapCall(program, [*sources, *operands[own:count]], (), shape)
    return KernelCall("attention", operands[:own], operands[count:], attributes, stages)


def _is_vectorised(query: OpQuery) -> bool:
    result = query.results[0]
    row = math.prod(result.shape[query.attributes.get("axis", -1) :])
    return result.dtype in VECTOR_FLOATS and row <= LONGEST_ROW


def _row_norm(instruction: Instruction) -> KernelCall:
    attributes, is_rms = instruction.attributes, instruction.kind in (ops.rms_norm.kind, rms_norm_grad.kind)
    named = dict(zip(instruction.names, instruction.operands, strict=False))
    shape = named["t"].shape
    rows = (math.prod(shape[:-1]), shape[-1])
    reads = [named[name].reshape(rows) for name in ("t", "dy") if name in named]
    reads += [named[name] for name in ("weight", "bias") if name in named]
    first, *parameter_gradients = instruction.results
    return KernelCall(
        "row_norm_grad" if "dy" in named else "row_norm",
        reads,
        [first.reshape(rows), *parameter_gradients],
        {"eps": attributes["eps"], "centred": attributes.get("centred", not is_rms)},
    )


def _groups_are_rows(query: OpQuery) -> bool:
    return _is_vectorised(query) and len(query.results[0].shape) == 2 and query.attributes["num_groups"] == 1


_ROW_NORM = Kernel(_row_norm, _is_vectorised, contiguous=True)
_GROUP_NORM = Kernel(_row_norm, _groups_are_rows, contiguous=True)

KERNELS = {
    COPY: Kernel(lambda instruction: KernelCall("copy", instruction.operands[:1], instruction.operands[1:])),
    MAP: Kernel(_map),
    NATIVE: Kernel(_native),
    ops.sum.kind: Kernel(partial(_reduce, "sum")),
    ops.prod.kind: Kernel(partial(_reduce, "prod")),
    ops.max.kind: Kernel(partial(_reduce, "max")),
    ops.min.kind: Kernel(partial(_reduce, "min")),
    ops.argmax.kind: Kernel(partial(_arg_reduce, "max")),
    ops.argmin.kind: Kernel(partial(_arg_reduce, "min")),
    ops.cumsum.kind: Kernel(_scan),
    ops.argsort.kind: Kernel(_argsort),
    **dict.fromkeys(GATHERS, Kernel(_gather)),
    GATHER_MAP: Kernel(_gather_map),
    put_along_axis_.kind: Kernel(_scatter),
    any_outside.kind: Kernel(_any_outside, contiguous=True),
    **dict.fromkeys(MATMULS, Kernel(_matmul)),
    MATMUL_MAP: Kernel(_matmul_map),
    MATMUL_GATHERED: Kernel(lambda i: KernelCall("matmul_gathered", i.operands[:3], i.operands[3:])),
    PACK_PANELS: Kernel(lambda i: KernelCall("pack_panels", i.operands[:1], i.operands[1:])),
    SOFTMAX_MAP: Kernel(lambda i: KernelCall("softmax", i.operands[:1], map=epilogue_call(i))),
    EXP_SUMS: Kernel(lambda i: KernelCall("exp_sums", i.operands[:1], i.operands[1:]), contiguous=True),
    ATTENTION: Kernel(_attention),
    ops.softmax.kind: Kernel(partial(_softmax, "softmax"), _is_vectorised, contiguous=True),
    softmax_grad.kind: Kernel(partial(_softmax, "softmax_grad"), _is_vectorised, contiguous=True),
    **{op.kind: _ROW_NORM for op in (standardise, standardise_grad, ops.rms_norm, rms_norm_grad)},
    **{op.kind: _GROUP_NORM for op in (ops.layer_norm, ops.group_norm, group_norm_grad)},
    **BATCH_NORM_KERNELS,
    **WINDOW_KERNELS,
}
EXPANSIONS = BATCH_NORM_EXPANSIONS | WINDOW_EXPANSIONS


def stage_contiguous(body: list[Instruction]) -> list[Instruction]:
    """Put strided operands through contiguous copies, for transfers and the kernels that need that."""
    staged = []
    for instruction in body:
        kernel = KERNELS.get(instruction.kind)
        if not (kernel.contiguous if kernel else not instruction.kind.elementwise):
            staged.append(instruction)
            continue
        operands, after, where = list(instruction.operands), [], (instruction.origin, instruction.placement)
        for index, (view, mode) in enumerate(zip(instruction.operands, instruction.modes, strict=True)):
            if not view.contiguous:
                operands[index] = temporary(view.dtype, view.shape)
                if mode != WRITE:
                    staged.append(copy_instruction(operands[index], view, *where))
                if mode != READ:
                    after.append(copy_instruction(view, operands[index], *where))
        staged += [instruction.with_operands(operands), *after]
    return staged
