"""Translates a session's model, anchors, loss and options for the trainer, which builds its Ir."""

from __future__ import annotations

import difflib
import time
from collections.abc import Collection
from typing import NamedTuple

from popart.dataflow import DataFlow
from popart.enums import AnchorReturnTypeId
from popart.lowering.forward import Forward, weight_name
from popart.lowering.settings import Settings
from popart.lowering.updates import STATE_PREFIXES, Updates, accumulator_dtype
from popart.optimizers import Optimizer
from popart.reserved import reservedGradientPrefix
from popart.tensor_info import InputShapeInfo
from popxl.errors import CoreError
from popxl.importers.onnx import OnnxModel
from popxl_addons.trainer import Output, Step, StepPlan

_MODES = {AnchorReturnTypeId.Final: "final", AnchorReturnTypeId.Sum: "sum"}


class Objective(NamedTuple):
    """What a TrainingSession minimises, and how."""

    loss: str
    optimizer: Optimizer


class Program:
    """What a session runs.

    Attributes:
        step: The Ir, with its inputs and anchors by id.
        specs: The type that the user sees for each tensor, by id. An anchor's stream may be wider.
        variables: The weights and the optimiser's state, by id.
        updates: The optimiser, in training.
    """

    def __init__(
        self,
        model: OnnxModel,
        shapes: InputShapeInfo,
        flow: DataFlow,
        objective: Objective | None,
        settings: Settings,
    ) -> None:
        made = (name for node in model.proto.graph.node for name in node.output if name)
        defined = {*model.inputs, *model.initializers, *made}
        if objective is not None:
            _check_objective(objective, model, defined)
        elif not flow.anchors():
            raise CoreError(
                "inference needs at least one anchor in its DataFlow, or it would compute nothing"
            )
        outputs = {name: _output(name, flow, defined, settings.training) for name in flow.anchors()}
        wanted = [o.gradient_of or name for name, o in outputs.items() if o.state_of is None]
        # A fused op would take the gradient past the steps that it replaces.
        fuse = {o.gradient_of for o in outputs.values()} <= {None, *model.initializers, *model.inputs}
        forward = Forward(model, settings)
        batch = forward.micro_batch(shapes, [objective.loss, *wanted] if objective else wanted, fuse)
        self.updates = Updates(objective.optimizer, forward.weights) if objective else None
        stages = forward.placement.stage_ipus(batch.graph)
        plan = StepPlan(
            loss=objective.loss if objective else None,
            optimizer=self.updates.create if self.updates else None,
            accumulator_dtype=accumulator_dtype(objective.optimizer) if objective else None,
            stages=stages,
            pipelined=settings.options.enablePipelining and len(stages) > 1,
            outputs=outputs,
            seed=0 if forward.converter.has_own_seeds else time.time_ns(),
            **settings.plan_options(),
        )
        self.step, self.specs = Step(batch, plan), forward.specs
        self.variables = {id: batch.variables[weight_name(id)] for id in forward.weights}
        if self.updates is not None:
            self.variables |= self.updates.state
            self.specs |= {id: variable.spec for id, variable in self.updates.state.items()}
            for id, variable in self.updates.trained.items():
                self.specs[reservedGradientPrefix() + id] = variable.spec
        self.specs |= {name: self.step.outputs[name].spec for name, o in outputs.items() if o.gradient_of}


def _output(name: str, flow: DataFlow, defined: Collection[str], training: bool) -> Output:
    """An anchor names a tensor of the model or, after a prefix, its gradient or a part of its optimiser state."""
    art = flow.art(name)
    mode, every = _MODES.get(art.id(), "all"), art.rp() if art.id() is AnchorReturnTypeId.EveryN else 1
    if name not in defined and name.startswith(prefix := reservedGradientPrefix()):
        if not training:
            raise CoreError(f"the anchor {name!r} is a gradient, which only a TrainingSession computes")
        _check_defined("the anchor", name.removeprefix(prefix), defined)
        return Output(mode, every, gradient_of=name.removeprefix(prefix))
    for slot, prefix in STATE_PREFIXES.items():
        if name not in defined and training and name.startswith(prefix):
            return Output(mode, every, state_of=(weight_name(name.removeprefix(prefix)), slot))
    _check_defined("the anchor", name, defined)
    return Output(mode, every)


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
