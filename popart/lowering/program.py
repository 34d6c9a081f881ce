"""Translates a session's model, anchors, loss and options for the trainer, which builds its Ir."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from popart.dataflow import DataFlow
from popart.lowering.forward import Forward, weight_name
from popart.lowering.ids import Ids
from popart.lowering.settings import Settings, trainer_location
from popart.lowering.updates import Updates, accumulator_dtype, automatic_loss_scaling, state_prefixes
from popart.model_files import OVERLAP_KEY
from popart.optimizers import Optimizer
from popart.reserved import reservedGradientPrefix
from popart.tensor_info import InputShapeInfo
from popxl.errors import CoreError
from popxl.importers.onnx import OnnxModel
from popxl_addons.trainer import Step, StepPlan
from popxl_addons.trainer.locations import Locations
from popxl_addons.transforms import enable_fc_pass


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
        owners: The weight that each part of its state belongs to, by id.
        has_own_seeds: Whether a random node has the attribute `seed`.
    """

    def __init__(
        self,
        model: OnnxModel,
        shapes: InputShapeInfo,
        flow: DataFlow,
        objective: Objective | None,
        settings: Settings,
    ) -> None:
        loss, optimizer = objective or (None, None)
        options, ids = settings.options, Ids(model, state_prefixes(optimizer) if optimizer else None)
        if objective is not None:
            _check_objective(objective, model, ids)
        elif not flow.anchors():
            raise CoreError(
                "inference needs at least one anchor in its DataFlow, or it would compute nothing"
            )
        scaling = automatic_loss_scaling(options, optimizer)
        differentiated = list(scaling.names if scaling else ())
        for name in differentiated:
            ids.check("the tracked tensor", name)
        outputs = {name: ids.output(name, flow.art(name)) for name in flow.anchors()}
        differentiated += [o.gradient_of for o in outputs.values() if o.gradient_of]
        values = [o.value_of or name for name, o in outputs.items() if not (o.gradient_of or o.state_of)]
        forward = Forward(model, settings)
        batch = forward.micro_batch(
            shapes, [*filter(None, [loss]), *values, *differentiated], differentiated, loss
        )
        if settings.training and settings.accumulation == 1:  # PopART sends a weight at the end of its loop
            for name in outputs.keys() & forward.weights.keys() & set(values):
                outputs[name] = dataclasses.replace(outputs[name], after_update=True)
        self.updates = Updates(optimizer, forward.weights) if optimizer else None
        stages, marks = forward.placement.stage_ipus(batch.graph), {e.key for e in model.proto.metadata_props}
        plan = StepPlan(
            loss=forward.loss,
            optimizer=self.updates.create if self.updates else None,
            accumulator_dtype=accumulator_dtype(optimizer) if optimizer else None,
            loss_scaling=scaling,
            stages=stages,
            pipelined=options.enablePipelining and len(stages) > 1,
            outputs=outputs,
            locations=_locations(settings, ids, forward),
            overlapped_inputs=[id for id in model.inputs if OVERLAP_KEY + id in marks],
            **settings.plan_options(),
        )
        self.step, self.specs = Step(batch, plan), forward.specs
        if optimizer and options.enableFullyConnectedPass:
            enable_fc_pass(self.step.ir)
        self.has_own_seeds = forward.converter.has_own_seeds
        state = self.updates.state if self.updates else {}
        self.variables = {id: batch.variables[weight_name(id)] for id in forward.weights} | state
        self.owners = {id: ids.parse(id)[1] for id in state}
        self.specs |= {id: variable.spec for id, variable in state.items()}
        for id, variable in self.updates.trained.items() if self.updates else ():
            self.specs[reservedGradientPrefix() + id] = variable.spec
        for name, output in outputs.items():
            if output.gradient_of or output.value_of:
                self.specs[name] = self.step.outputs[name].spec


def _locations(settings: Settings, ids: Ids, forward: Forward) -> Locations:
    """The overrides for nodes' outputs are left to `Placement`, which makes them tags."""
    options = settings.options
    return Locations(
        weights=settings.location_of(options.weightTensorLocationSettings),
        optimizer_state=settings.location_of(options.optimizerStateTensorLocationSettings),
        accumulators=settings.location_of(options.accumulatorTensorLocationSettings),
        activations=settings.location_of(options.activationTensorLocationSettings),
        overrides={
            key: trainer_location(location, settings.all_replicas)
            for id, location in options.tensorLocationSettingsOverride.items()
            if (key := ids.location_key(id, forward.weights))
        },
    )


def _check_objective(objective: Objective, model: OnnxModel, ids: Ids) -> None:
    ids.check("the loss", objective.loss)
    optimizer = objective.optimizer
    clipped = [name for clip in optimizer.clip_norm_settings for name in clip.weightIds or ()]
    for name in (*optimizer.specifics, *clipped):
        if name not in model.initializers:
            raise CoreError(f"the optimiser names {name!r}, which is not a weight of the model")
