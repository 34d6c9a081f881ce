"""Proposes where a model's blocks begin, from whole steps."""

from __future__ import annotations

import copy
import keyword
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

import popxl
from poptorch.blocks import blocks_removed
from poptorch.errors import Error
from poptorch.lowering.program import Program
from poptorch.lowering.weights import Grouping
from poptorch.options import Options
from poptorch.tracing.front_end import Tracer
from popxl.importers.torch.splitting import Layers, ProposedSplit

if TYPE_CHECKING:
    from poptorch.lowering.updates import Updates


def propose_split(
    module: torch.nn.Module,
    call: Callable[[torch.nn.Module, list[torch.Tensor]], list[torch.Tensor]],
    inputs: Mapping[str, torch.Tensor],
    options: Options,
    updates: Updates | None,
    groupings: Mapping[str, Grouping],
    ipus: int,
) -> ProposedSplit:
    """The arguments are those of `Program`, which each trial builds from the one trace."""
    strategy, tracer = options._execution_strategy, Tracer()
    if strategy.is_phased:
        raise Error("a split is proposed for PipelinedExecution or ShardedExecution, not for phases")

    def program() -> Program:
        # A copy, since the optimiser remembers the last program that was built with it.
        return Program(module, call, inputs, options, copy.copy(updates), groupings, tracer, is_estimate=True)

    def build(by_path: dict[str, int]) -> popxl.Ir:
        tracer.begin_blocks(by_path)
        return program().ir

    with blocks_removed(module) as had_blocks:
        try:
            whole = program()
            tracer.begin_blocks({})
            by_path, result = Layers(whole.model, module, tracer.callers, ipus, whole.chip).tuned(build)
        finally:
            tracer.undo()
    lines = ["poptorch.removeBlocks(model)"] * had_blocks
    starts = {module.get_submodule(path): (path, ipu) for path, ipu in reversed(by_path.items())}
    for path, ipu in sorted(starts.values(), key=list(by_path.items()).index):
        lines.append(f"poptorch.BeginBlock({_expression(module, path)}, ipu_id={ipu})")
    if strategy.lists_stages or list(by_path.values()) != list(range(1, ipus)):
        kind = "PipelinedExecution" if strategy.is_pipelined else "ShardedExecution"
        lines.append(f"options.setExecutionStrategy(poptorch.{kind}(poptorch.AutoStage.AutoIncrement))")
    proportions = dict(sorted({**result.proportions, **options.available_memory_proportion}.items()))
    if result.proportions:
        lines.append(
            f"options.setAvailableMemoryProportion({ {f'IPU{i}': p for i, p in proportions.items()} })"
        )
    return ProposedSplit(by_path, proportions, tuple(lines), result)


def _expression(module: Any, path: str) -> str:
    """The code that gives a submodule of `model`."""
    code = "model"
    for name in path.split("."):
        child = module.get_submodule(name)
        is_list = isinstance(module, torch.nn.ModuleList | torch.nn.Sequential)
        if is_list and name.isdecimal() and int(name) < len(module) and module[int(name)] is child:
            code += f"[{int(name)}]"
        else:
            code += (
                f".{name}"
                if name.isidentifier() and not keyword.iskeyword(name)
                else f".get_submodule({name!r})"
            )
        module = child
    return code
