"""Decides how the stages that the blocks have given a model's ops run."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

from poptorch.errors import Error
from poptorch.options import Options
from poptorch.options.translation import numbered_choice
from popxl import Op, editing
from popxl_addons.trainer import MicroBatch
from popxl_addons.trainer.micro_batch import CHECKPOINT_TAG

_PHASES_NOTE = (
    "Phased execution is estimated as sharded execution. One stage works at a time, and fetches what is off the chip "
    "when it needs it. So parallel phases do not overlap, and the liveness and a separate backward phase do not count."
)


def place(batch: MicroBatch, options: Options, training: bool) -> dict[str, Any]:
    """The fields of a `StepPlan` that follow from the strategy. Raises Error for a pipeline that cannot run."""
    ops, strategy = batch.graph.ops, options._execution_strategy
    pipelined = strategy.is_pipelined and len({op.ipu for op in ops}) > 1
    stages = _pipeline_stages(ops) if pipelined else {}
    if pipelined:  # the order of the ops would count too many: a renewed view goes with its source
        _check_depth(len(set(stages.values())), options, training)
    for op in ops:  # outside a pipeline one IPU works at a time, so their order does not matter
        op.tags[editing.STAGE_TAG] = stages.get(op.stage or 0, op.ipu)
    if strategy.is_phased:
        batch.graph.ir.notes.append(_PHASES_NOTE)
    # Recomputing a whole model at once would save nothing.
    everything = "stage" if pipelined or any(op.tag(CHECKPOINT_TAG) for op in ops) else "segments"
    choices = None, "segments", "norms", everything, everything
    recompute = numbered_choice(options, "autoRecomputation", choices, "stage" if pipelined else None)
    return {"pipelined": pipelined, "recompute": recompute}


def _pipeline_stages(ops: Iterable[Op]) -> dict[int, int]:
    """A new number for each stage. Neighbours on one IPU become one, since they could never work at once."""
    first: dict[int, Op] = {}
    for op in ops:
        if (other := first.setdefault(op.stage or 0, op)).ipu != op.ipu:
            raise Error(
                f"stage {op.stage} of the pipeline must be on one IPU, but this op is on IPU {op.ipu}, and the one "
                f"at {other.source} on IPU {other.ipu}",
                op.source,
            )
    runs = itertools.groupby(sorted(first), lambda stage: first[stage].ipu)
    return {stage: number for number, (_, run) in enumerate(runs) for stage in run}


def _check_depth(stages: int, options: Options, training: bool) -> None:
    if training and (depth := options.Training.gradient_accumulation) < 2 * stages - 1:
        raise Error(
            f"the pipeline has {stages} forward and {stages - 1} backward stages, so gradientAccumulation must be "
            f"at least {2 * stages - 1}, not {depth}. ShardedExecution has no such rule"
        )
    if not training and options.device_iterations < stages:
        raise Error(
            f"the pipeline has {stages} stages, so deviceIterations must be at least {stages}, not "
            f"{options.device_iterations}. ShardedExecution has no such rule"
        )
