"""Compiles a kernel for this processor, and describes it to the engine."""

from __future__ import annotations

import functools
import platform
from typing import TYPE_CHECKING

import _popxl_engine
from llvmlite import binding

from popxl.backends.llvm.printer import ENTRY, print_module
from popxl.compiler import CompilationOptions, Instruction
from popxl.compiler.program import READ
from popxl.loop_ir import nodes
from popxl.loop_ir.lowering import lower_compute_set

if TYPE_CHECKING:
    from popxl.backends.llvm import LlvmBackend

_TASK_WORK = 2**16  # enough to repay handing a task to another thread
_UNEVEN_TASKS = 64  # the fewest for rows whose work depends on their data, so that no thread waits long
_LONG_WORK = 2**32


@functools.cache
def _features() -> str:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    try:
        return str(binding.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot tell on some systems, and then the processor's name decides
        return ""


@functools.lru_cache(maxsize=64)
def _compiled(text: str) -> _popxl_engine.NativeCode:
    """No flag lets LLVM reorder or contract float arithmetic. The printer has chosen the vectors already."""
    features, target = _features(), binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(binding.get_host_cpu_name(), features, opt=2, jit=True)
    module = binding.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_interleaving = False
    tuning.loop_unrolling = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return _popxl_engine.NativeCode(engine.get_function_address(ENTRY), engine)


def with_native_code(
    instruction: Instruction, backend: LlvmBackend, options: CompilationOptions
) -> Instruction:
    """A NATIVE instruction with its loops, its code, and the attributes of the engine's kernel."""
    kernel, operands = lower_compute_set(instruction, backend.kernel_backend, options)
    converts_halves = "+f16c" in _features().split(",") or platform.machine() in ("aarch64", "arm64")
    sources = instruction.attributes.get("sources", {})
    text, scratch_bytes = print_module(kernel, sources, backend.emit, converts_halves)
    code, rows, work = _compiled(text), len(instruction.attributes["tiles"]), 1 + nodes.work_of(kernel.body)
    is_unbounded = any(
        isinstance(statement, nodes.While) for statement in nodes.statements_under(kernel.body)
    )
    tasks = max(rows * work // _TASK_WORK, _UNEVEN_TASKS if is_unbounded else 1)
    rows_per_task = -(
        -rows // (1 << (tasks - 1).bit_length())
    )  # a power of two divides evenly among most pools
    settings = {
        "code": code.number,
        "rows": rows,
        "rows_per_task": rows_per_task,
        "scratch_bytes": scratch_bytes,
    }
    settings |= {f"sources{index}": table for index, table in sources.items()}
    if is_unbounded or rows * work >= _LONG_WORK:
        settings["may_run_long"] = 1
    modes = instruction.modes.lstrip(READ).rjust(len(operands), READ)
    attributes = {"loops": kernel, "code": code, "settings": settings}
    return instruction._replace(operands=tuple(operands), modes=modes, names=(), attributes=attributes)
