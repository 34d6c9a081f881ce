"""Works out a session's micro-batch, from its model, anchors and loss."""

from __future__ import annotations

import difflib
from collections.abc import Collection
from typing import NamedTuple

import popxl
from popart.lowering.backward import backward_pass
from popart.lowering.forward import forward_pass
from popart.lowering.micro_batch import MicroBatch
from popart.lowering.settings import Settings
from popart.lowering.updates import STATE_PREFIXES
from popart.optimizers import Optimizer
from popart.reserved import reservedGradientPrefix
from popart.tensor_info import InputShapeInfo
from popxl.errors import CoreError
from popxl.importers.onnx import OnnxModel


class Objective(NamedTuple):
    """What a TrainingSession minimises, and how."""

    loss: str
    optimizer: Optimizer


def _check_defined(role: str, name: str, defined: Collection[str]) -> None:
    if name not in defined:
        similar = difflib.get_close_matches(name, defined, 1)
        advice = f". Did you mean {similar[0]!r}?" if similar else ""
        raise CoreError(f"{role} {name!r} is not a tensor of the model{advice}")


def _check_objective(objective: Objective, model: OnnxModel, defined: Collection[str]) -> None:
    _check_defined("the loss", objective.loss, defined)
    optimizer = objective.optimizer
    clipped = [name for clip in optimizer.clip_norm_settings for name in clip.weightIds or ()]
    for name in (*optimizer.specifics, *clipped):
        if name not in model.initializers:
            raise CoreError(f"the optimiser names {name!r}, which is not a weight of the model")


def micro_batch(
    ir: popxl.Ir,
    model: OnnxModel,
    shapes: InputShapeInfo,
    anchors: Collection[str],
    objective: Objective | None,
    settings: Settings,
) -> MicroBatch:
    """Every anchor is among its results, apart from those that name an optimiser's state."""
    graph, prefix, state_prefixes = (
        model.proto.graph,
        reservedGradientPrefix(),
        tuple(STATE_PREFIXES.values()),
    )
    defined = {
        *model.inputs,
        *model.initializers,
        *(name for node in graph.node for name in node.output if name),
    }
    wanted, differentiated = dict[str, None](), list[str]()
    if objective is not None:
        _check_objective(objective, model, defined)
        wanted[objective.loss] = None
    elif not anchors:
        raise CoreError("inference needs at least one anchor in its DataFlow, or it would compute nothing")
    for name in anchors:
        if name not in defined and name.startswith(prefix):
            if objective is None:
                raise CoreError(f"the anchor {name!r} is a gradient, which only a TrainingSession computes")
            name = name.removeprefix(prefix)
            differentiated.append(name)
        elif name not in defined and objective is not None and name.startswith(state_prefixes):
            continue
        _check_defined("the anchor", name, defined)
        wanted[name] = None
    # A fused op would take the gradient past the steps that it replaces.
    fuse = all(name in model.initializers or name in model.inputs for name in differentiated)
    batch = forward_pass(ir, model, shapes, wanted, settings, fuse)
    if objective is not None:
        scaling = objective.optimizer.defaults["lossScaling"]
        backward_pass(batch, objective.loss, differentiated, scaling, settings.options.autoRecomputation)
    batch.move_ops(batch.ipus)
    return batch
