"""Writes poplin's matmuls and convolutions, with their options, plans and layouts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from popxl import dtypes, ops
from popxl._base.arguments import Shape
from popxl._ir import OpKind, View
from popxl.backends.poplar.cpp import TYPES, braces, option_flags
from popxl.backends.poplar.layouts import Layout
from popxl.backends.poplar.writer import Writer
from popxl.compiler import Instruction
from popxl.compiler.program import for_ops
from popxl.ops.conv import conv_input_grad, conv_weight_grad
from popxl.ops.linear_algebra import matrix_shapes

# The pass of a product whose first or second operand is a gradient.
_BACKWARD_PASSES = ("TRAINING_BWD", "TRAINING_WU")
_CONVOLUTION_PASSES = dict(zip((conv_input_grad.kind, conv_weight_grad.kind), _BACKWARD_PASSES, strict=True))


def _options(w: Writer, instruction: Instruction, backward_pass: str | None) -> str:
    """The Ir's options for the planner, and then the op's own."""
    given, numerics, options = instruction.attributes, w.program.numerics, w.program.options
    if instruction.kind is ops.matmul.kind:
        shared, partials = options.matmulOptions, numerics.matmul_partials
        pass_key = "fullyConnectedPass" if instruction.origin.is_fully_connected else None
    else:
        shared, partials, pass_key = options.convolutionOptions, numerics.conv_partials, "pass"
    is_half = (given["partials_type"] or partials) is instruction.operands[0].dtype is dtypes.float16
    flags: dict[str, object] = {"partialsType": None, **shared, "planConstraints": None}  # those are empty
    flags["partialsType"] = "half" if is_half else "float"
    if given["available_memory_proportion"] is not None:
        flags["availableMemoryProportion"] = given["available_memory_proportion"]
    if pass_key:
        flags.setdefault(pass_key, backward_pass or ("TRAINING_FWD" if w.is_training else "INFERENCE_FWD"))
    return option_flags(flags)


def _layout(view: View, shape: Shape, creator: str, params: str, options: str) -> Layout:
    return Layout(
        view,
        shape,
        lambda graph, debug: f"poplin::{creator}({graph}, {params}, {debug}, {options}, m.plans())",
    )


class Matmul(NamedTuple):
    """A matmul as groups of matrices."""

    lhs: Layout
    rhs: Layout
    dtype: dtypes.dtype  # of what poplin gives
    params: str
    options: str

    @staticmethod
    def of(w: Writer, instruction: Instruction) -> Matmul:
        """How poplin is given an instruction."""
        lhs, rhs, result = instruction.operands
        left, right, (*batch, rows, columns) = matrix_shapes(lhs.shape, rhs.shape)
        groups, inner = math.prod(batch), left[-1]
        lhs, rhs = lhs.reshape(left), rhs.reshape(right)
        if math.prod(right[:-2]) == 1:  # one product over all rows
            groups, rows = 1, groups * rows
        else:
            lhs, rhs = lhs.broadcast((*batch, rows, inner)), rhs.broadcast((*batch, inner, columns))
        a, b = (groups, rows, inner), (groups, inner, columns)
        dtype = dtypes.float32 if lhs.dtype is dtypes.float32 else result.dtype
        params = f"{TYPES[lhs.dtype]}, {TYPES[dtype]}, {braces(a)}, {braces(b)}"
        gradient = instruction.origin.gradient_operand
        options = _options(w, instruction, None if gradient is None else _BACKWARD_PASSES[gradient > 0])
        return Matmul(
            _layout(lhs, a, "createMatMulGroupedInputLHS", params, options),
            _layout(rhs, b, "createMatMulGroupedInputRHS", params, options),
            dtype,
            params,
            options,
        )


class Convolution(NamedTuple):
    """A convolution or one of its gradients. The layouts and the params are those of the forward pass."""

    t: Layout
    weight: Layout
    params: str
    options: str

    @staticmethod
    def of(w: Writer, instruction: Instruction, types: str = "") -> Convolution:
        """`types` is the C++ for those of the input and the output, if they are not the operands'."""
        given, result = instruction.attributes, instruction.results[0]
        t, weight = (instruction.named.get(name, result) for name in ("t", "weight"))
        (batch, _, *sizes), (filters, channels, *kernel), groups = t.shape, weight.shape, given["groups"]
        grouped = (groups, filters // groups, channels, *kernel)
        types = types or TYPES[t.dtype]
        shape = f"{types}, {batch}, {braces(sizes)}, {braces(kernel)}, {channels}, {grouped[1]}, {groups}"
        window = ", ".join(braces(given[name]) for name in ("stride", "padding", "dilation"))
        params, forward = f"windowed(poplin::ConvParams({shape}), {window})", _options(w, instruction, None)
        return Convolution(
            _layout(t, t.shape, "createInput", params, forward),
            _layout(weight, grouped, "createWeights", params, forward),
            f"poplin::getGradientParams({params})" if instruction.kind is conv_input_grad.kind else params,
            _options(w, instruction, _CONVOLUTION_PASSES.get(instruction.kind)),
        )


def _matmul(w: Writer, instruction: Instruction) -> None:
    (lhs, rhs, dtype, _, options), result = Matmul.of(w, instruction), instruction.results[0]
    operands = f"{w.tensor(lhs.view, lhs.shape)}, {w.tensor(rhs.view, rhs.shape)}"
    call = (
        f"poplin::matMulGrouped({w.graph}, {operands}, prog, {TYPES[dtype]}, {w.debug}, {options}, m.plans())"
    )
    w.assign(result, w.cast(call, dtype, result.dtype), (*lhs.shape[:2], rhs.shape[2]))


def _convolution(w: Writer, instruction: Instruction) -> None:
    (t, weight, params, options), result = Convolution.of(w, instruction), instruction.results[0]
    first, tail = w.tensor(instruction.named.get("dy", t.view)), f"prog, {w.debug}, {options}, m.plans()"
    if instruction.kind is conv_weight_grad.kind:
        call = f"poplin::calculateWeightDeltas({w.graph}, {first}, {w.tensor(t.view)}, {params}, {tail})"
        return w.assign(result, call, weight.shape)
    flips = "false" if instruction.kind is ops.conv.kind else "true"
    operands = f"{first}, {w.tensor(weight.view, weight.shape)}, {params}, {flips}"
    w.assign(result, f"poplin::convolution({w.graph}, {operands}, {tail})", result.shape)


PRODUCT_CALLS: dict[OpKind, Callable[[Writer, Instruction], None]] = {
    ops.matmul.kind: _matmul,
    **for_ops(_convolution, ops.conv, conv_input_grad, conv_weight_grad),
}


def product_wishes(w: Writer, instructions: Iterable[Instruction]) -> Iterator[Layout]:
    """The layouts that the products want for their operands, those of the forward pass first."""
    products = (i for i in instructions if i.kind in PRODUCT_CALLS)
    for instruction in sorted(products, key=lambda i: i.origin.gradient_operand is not None):
        product = (Matmul if instruction.kind is ops.matmul.kind else Convolution).of(w, instruction)
        yield from (layout for layout in product[:2] if layout.view not in instruction.results)


def write_preplanning(w: Writer, instructions: Iterable[Instruction]) -> None:
    """Have poplin make its plans all at once, which it does in parallel."""
    matmuls, convolutions = dict[str, None](), dict[str, None]()
    for instruction in instructions:
        if instruction.kind is ops.matmul.kind or instruction.kind in (ops.conv.kind, conv_input_grad.kind):
            is_matmul = instruction.kind is ops.matmul.kind
            product = (Matmul if is_matmul else Convolution).of(w, instruction)
            graph = w.graph_at(w.placement.actual(instruction.placement))
            (matmuls if is_matmul else convolutions)[braces((graph, product.params, product.options))] = None
    if matmuls or convolutions:
        w.headers.add("preplan.h")
        w.line("preplan(m.plans(), {")
        for rows, end in ((matmuls, "}, {"), (convolutions, "});")):
            for row in rows:
                w.line(f"    {row},")
            w.line(end)
