"""The back end that runs on the native engine."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from popxl import ops
from popxl._ir import Rule
from popxl.backends.cpu import environment  # first, since it explains a missing engine
from popxl.backends.cpu.attention import fuse_attention
from popxl.backends.cpu.broadcasts import narrow_broadcasts
from popxl.backends.cpu.epilogues import attach_epilogues
from popxl.backends.cpu.executable import EngineExecutable
from popxl.backends.cpu.exp_sums import fuse_exp_sums
from popxl.backends.cpu.fusion import fuse
from popxl.backends.cpu.gathered_products import multiply_before_gathering
from popxl.backends.cpu.index_checks import hoist_index_checks
from popxl.backends.cpu.inlining import inline_calls
from popxl.backends.cpu.kernels import EXPANSIONS, KERNELS, stage_contiguous
from popxl.backends.cpu.layout import keep_channels_last, multiply_in_place, stage_channels_last
from popxl.backends.cpu.loop_packing import LoopPacker
from popxl.backends.cpu.loop_rows import RowStepper
from popxl.backends.cpu.map_steps import runs_in_map
from popxl.backends.cpu.plan import TRANSFERS
from popxl.backends.cpu.reuse import overwrite_dying, recompute_images, recompute_steps
from popxl.backends.cpu.siblings import merge_siblings
from popxl.compiler import CompilationOptions, Function, Instruction, Program
from popxl.compiler.passes import run_passes
from popxl.compiler.passes.schedule import schedule
from popxl.compiler.program import rewrite_functions
from popxl.compiler.target import Backend, Executable, OpQuery, Unsupported

environment.configure_engine()


class CpuBackend(Backend):
    """Inlines, fuses and schedules for the host's caches, then plans memory and loads the engine."""

    name = "cpu"
    borrows_entries = True
    runs_while_loops = True
    expanded_kinds = frozenset(EXPANSIONS)

    def cost(self, query: OpQuery) -> float | Unsupported:
        """The number of elements that the op touches, if the engine has a kernel for it."""
        kernel = KERNELS.get(query.definition)
        if runs_in_map(query) or query.definition in TRANSFERS or (kernel and kernel.accepts(query)):
            return query.elements
        return Unsupported("the engine has no kernel for it")

    def expansion(self, query: OpQuery) -> Rule | None:
        """Batch norm and the gradient of a pool that breaks ties become kernels of the engine's own."""
        own = EXPANSIONS[query.definition]
        return own.rule if own.suits(query) else None

    def group_cost(self, queries: Sequence[OpQuery]) -> float | Unsupported:
        """Fusion saves storing and loading what a matmul or an elementwise op passes to an elementwise op."""
        total = super().group_cost(queries)
        if isinstance(total, Unsupported):
            return total
        for first, second in itertools.pairwise(queries):
            fuses = runs_in_map(second) and (runs_in_map(first) or first.definition is ops.matmul.kind)
            if fuses and first.results[0].shape == second.results[0].shape:
                total -= 2 * math.prod(first.results[0].shape)
        return total

    def optimise(self, program: Program, options: CompilationOptions) -> Function:
        """The entry function as the engine will run it."""
        main = inline_calls(program.main, options) if options.enables("inline") else program.main
        stepper, packer = RowStepper(options), LoopPacker()
        main = rewrite_functions(main, lambda body: run_passes(body, options, loop_rows=stepper))
        return rewrite_functions(
            main, lambda body: run_passes(_optimise_body(body, options), options, pack_once=packer)
        )

    def load(self, program: Program, options: CompilationOptions) -> Executable:
        """Optimise the Program and hand it to the engine."""
        return EngineExecutable(program, self.optimise(program, options), options)


def _only_computes(instruction: Instruction) -> bool:
    return not instruction.callees and instruction.kind not in TRANSFERS


def _optimise_body(body: list[Instruction], options: CompilationOptions) -> list[Instruction]:
    body = run_passes(
        hoist_index_checks(body),
        options,
        coalesce_copies=multiply_in_place,
        gather_products=multiply_before_gathering,
        narrow_broadcasts=narrow_broadcasts,
        attention=fuse_attention,
        fuse=fuse_exp_sums,
        channels_last=keep_channels_last,
    )
    body = run_passes(
        stage_contiguous(stage_channels_last(body)),
        options,
        recompute=recompute_steps,
        fuse=lambda body: merge_siblings(fuse(body)),
    )
    return run_passes(
        body,
        options,
        recompute=recompute_images,
        schedule=lambda body: schedule(body, _only_computes),
        epilogues=attach_epilogues,
        reuse_memory=overwrite_dying,
    )
