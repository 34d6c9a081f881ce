"""The CPU back end, with kernels compiled to native code. It imports llvmlite only when it meets one."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from popxl import dtypes, ops
from popxl._ir import Family, OpKind
from popxl.backends.cpu import CpuBackend
from popxl.backends.cpu.inlining import inline_calls
from popxl.backends.cpu.kernels import NATIVE
from popxl.backends.cpu.map_steps import STEPS, runs_in_map
from popxl.compiler import CompilationOptions, Function, Instruction, Program
from popxl.compiler.kernels import instructions_under
from popxl.compiler.program import functions_under, rewrite_functions
from popxl.compiler.target import OpQuery, Unsupported
from popxl.loop_ir.target import LoopTarget
from popxl.ops.tiles import COMPUTE_SET, tile_map

if TYPE_CHECKING:
    from popxl.backends.llvm.operations import Builder
    from popxl.loop_ir.nodes import Apply

_MOST_INSTRUCTIONS = 5000  # in a kernel, once its calls are inlined. Each takes some milliseconds to compile
_LARGE_PRODUCT, _LONG_SORT = 2**19, 2048  # multiplications, and elements


@functools.cache
def _has_llvm() -> bool:
    try:
        import llvmlite.binding
    except (ImportError, OSError):
        return False
    return bool(llvmlite.binding.llvm_version_info >= (20,))  # another package may have brought an older one


def _is_faster_on_the_engine(instruction: Instruction) -> bool:
    first, result = instruction.operands[0], instruction.operands[-1]
    if instruction.kind is ops.argsort.kind:
        return first.shape[int(instruction.attributes["axis"])] >= _LONG_SORT
    is_product = instruction.kind is ops.matmul.kind and result.dtype.compute_dtype is dtypes.float32
    return is_product and result.size * first.shape[-1] >= _LARGE_PRODUCT


def _reason_to_leave(kernel: Function) -> str | None:
    """Why the engine should run a kernel that could be compiled."""
    sizes: dict[Function, int] = {}
    for function in functions_under(kernel):
        sizes[function] = sum(1 + sum(sizes[callee] for callee in i.callees) for i in function.body)
    if sizes[kernel] > _MOST_INSTRUCTIONS:
        return "the kernel is too long to compile"
    instructions = instructions_under(kernel)
    if any(i.kind.family is Family.REPEAT for i in instructions):
        return None
    has_large_op = any(_is_faster_on_the_engine(i) for i in instructions if i.operands)
    return "the engine has a faster kernel for its largest op" if has_large_op else None


class LlvmBackend(CpuBackend):
    """Compiles the kernels of `popxl.tiles` with LLVM, for the engine to call. It leaves all else to the engine.

    A back end that derives from it lists its own elementwise ops in `instructions`, and overrides `emit` for them.
    Without llvmlite, it is the same as `CpuBackend`.

    Attributes:
        instructions: The ops that `emit` takes besides the engine's, inside kernels and outside them.
    """

    instructions: frozenset[OpKind] = frozenset()

    def __init__(self) -> None:
        if others := [kind.name for kind in self.instructions if not kind.elementwise or kind.writes]:
            raise TypeError(
                f"`instructions` must be elementwise ops that return a new tensor, but has {sorted(others)}"
            )
        self.kernel_backend: LoopTarget = LoopTarget(self._applies, dtypes.float64, has_vectors=True)

    def _applies(self, query: OpQuery) -> bool:
        return query.definition in self.instructions or (query.definition in STEPS and runs_in_map(query))

    def emit(self, builder: Builder, operation: Apply, arguments: Sequence[Any]) -> Any:
        """Add the LLVM instructions of an elementwise op, and return its value.

        The arguments are llvmlite's values: all scalars, or all vectors of one length. 16-bit floats come widened.
        """
        return builder.operation(operation, arguments)

    def cost(self, query: OpQuery) -> float | Unsupported:
        """As for the engine, and the number of elements in a map's operands if LLVM takes its kernel."""
        kind = query.definition
        if kind not in (tile_map.kind, COMPUTE_SET) and kind not in self.instructions:
            return super().cost(query)
        if not _has_llvm():
            return Unsupported("llvmlite is not installed")
        if kind in self.instructions:
            return self.kernel_backend.cost(query)
        if kind is COMPUTE_SET:
            if obstacle := self.kernel_backend.obstacle(query.attributes["function"]):
                return obstacle[1]
            if reason := _reason_to_leave(query.attributes["function"]):
                return Unsupported(reason)
        return query.elements

    def optimise(self, program: Program, options: CompilationOptions) -> Function:
        """The entry function as the engine will run it, with native code for each compute set."""
        kinds = {instruction.kind for function in program.functions for instruction in function.body}
        if kinds.isdisjoint({COMPUTE_SET, *self.instructions}):
            return super().optimise(program, options)
        from popxl.backends.llvm.compute_sets import prepare_compute_sets
        from popxl.backends.llvm.native import with_native_code

        def compiled(body: list[Instruction]) -> list[Instruction]:
            return [with_native_code(i, self, options) if i.kind is NATIVE else i for i in body]

        main = inline_calls(program.main, options) if options.enables("inline") else program.main
        main = prepare_compute_sets(main, self.instructions, options)
        # The engine's passes may still change an operand's strides, so the loops are made last.
        return rewrite_functions(super().optimise(dataclasses.replace(program, main=main), options), compiled)
