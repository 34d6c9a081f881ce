"""Runs the map that consumes a product, a window, a softmax or gathered rows on each block, while that is in cache."""

from __future__ import annotations

from popxl import ops
from popxl._ir import View
from popxl._ir.storage.overlap import may_overlap
from popxl.backends.cpu.fusion import reshaped
from popxl.backends.cpu.kernel_call import VECTOR_FLOATS
from popxl.backends.cpu.kernels import (
    GATHER_MAP,
    GATHERS,
    MATMUL_MAP,
    MATMULS,
    SOFTMAX_MAP,
    gathers_rows,
    matrices,
    softmax_rows,
    transposed,
)
from popxl.backends.cpu.map_steps import MAP, MapProgram
from popxl.backends.cpu.sliding_windows import WINDOWS_WITH_MAP, channels_moved_last, takes_epilogue
from popxl.compiler import Instruction
from popxl.compiler.memory import lifetimes
from popxl.compiler.program import READ, WRITE

_LOOKAHEAD = 16  # instructions that a product may be delayed past, to meet its consumer
_WITH_MAP = {**dict.fromkeys(MATMULS, MATMUL_MAP), ops.softmax.kind: SOFTMAX_MAP, **WINDOWS_WITH_MAP}
_WITH_MAP |= dict.fromkeys(GATHERS, GATHER_MAP)
_SHORTEST_ROW = 16  # of a gather. The plain kernel has quicker loops for shorter ones


def attach_epilogues(body: list[Instruction]) -> list[Instruction]:
    """Merge each such kernel into its first consumer, if that is a map over the whole product."""
    lives, body, merged = lifetimes(body), list(body), set()
    for position, instruction in enumerate(body):
        product = instruction.operands[-1] if instruction.kind in _WITH_MAP else None
        if product is None or product.dtype not in VECTOR_FLOATS:
            continue
        if not (product.size == product.buffer.size and product.buffer in lives and product.size):
            continue
        consumer = _reachable_consumer(body, position)
        if consumer is not None and body[consumer].kind is MAP:
            used_later = lives[product.buffer][1] > consumer
            if fused := _with_epilogue(instruction, body[consumer], used_later):
                body[consumer] = fused
                merged.add(position)
    return [instruction for position, instruction in enumerate(body) if position not in merged]


def _overwrites(instruction: Instruction, views: tuple[View, ...]) -> bool:
    return any(may_overlap(written, view) for written in instruction.written for view in views)


def _reachable_consumer(body: list[Instruction], position: int) -> int | None:
    """The product's first user, unless a factor is overwritten on the way or by that user."""
    *factors, product = body[position].operands
    for later in range(position + 1, min(position + 1 + _LOOKAHEAD, len(body))):
        if _overwrites(body[later], tuple(factors)):
            return None
        if any(view.buffer is product.buffer for view in body[later].operands):
            return later
    return None


def _with_epilogue(kernel: Instruction, consumer: Instruction, used_later: bool) -> Instruction | None:
    program: MapProgram = consumer.attributes["program"]
    if kernel.kind in MATMULS:
        *factors, product = matrices(kernel)
        factors += kernel.operands[2:-1]  # the offsets of noise, which tells the rows from the columns
        is_transposed = product not in consumer.operands and transposed(product) in consumer.operands
        if is_transposed and not used_later and len(factors) == 2:
            factors, product = [transposed(factor) for factor in reversed(factors)], transposed(product)
        attributes = {name: value for name, value in kernel.attributes.items() if name == "sums"}
    elif kernel.kind is ops.softmax.kind:
        (*factors, product), attributes = softmax_rows(kernel), {}
    elif kernel.kind in GATHERS:
        (*factors, product), attributes = kernel.operands, {}
        if not gathers_rows(kernel) or product.shape[1] < _SHORTEST_ROW:
            return None
    else:  # the map takes the engine's order of axes, which has the channels last
        *factors, product = kernel.operands
        if product in consumer.operands:
            consumer = consumer.with_operands(map(channels_moved_last, consumer.operands))
        product, attributes = channels_moved_last(product), dict(kernel.attributes)
    shaped = reshaped(consumer, product.shape) if consumer.operands[-1].size == product.size else None
    if shaped is None or any(view.buffer is product.buffer and view != product for view in shaped.operands):
        return None
    if kernel.kind in WINDOWS_WITH_MAP and not takes_epilogue(kernel, shaped.operands):
        return None
    inputs, outputs = list(shaped.operands[: program.inputs]), list(shaped.operands[program.inputs :])
    if inputs.count(product) != 1:
        return None
    program = program.with_input_first(inputs.index(product))
    inputs.remove(product)
    if used_later and product not in outputs:
        outputs.append(product)
        program = program._replace(results=(*program.results, 0))
    return kernel._replace(
        kind=_WITH_MAP[kernel.kind],
        operands=(*factors, *inputs, *outputs),
        modes=READ * (len(factors) + len(inputs)) + WRITE * len(outputs),
        names=(),
        attributes={**attributes, "program": program, "product": product.dtype},
    )
