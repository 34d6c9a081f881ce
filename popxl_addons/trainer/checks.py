"""What can be refused before a step changes anything."""

from __future__ import annotations

from popxl.errors import CoreError
from popxl_addons._shared import abridged
from popxl_addons.trainer.micro_batch import MicroBatch
from popxl_addons.trainer.plan import StepPlan


def check_plan(batch: MicroBatch, plan: StepPlan) -> None:
    """Raise CoreError unless the plan fits the model and its Ir."""
    ir, outputs = batch.graph.ir, plan.outputs_for(batch.results)
    if any(op.called_graphs or op.has_effect for op in ir.main_graph.ops):
        raise CoreError("the Ir's main graph holds a program already. Import or build the model in a new Ir")
    if batch.graph not in ir.graphs:
        raise CoreError("an earlier Step has used this MicroBatch up. Make another")
    for name, output in outputs.items():
        if output.state_of is None:
            t = batch.tensor(output.gradient_of or output.value_of or name)
            if output.after_update and not any(t is weight for weight in batch.weights.values()):
                raise CoreError(f"the output {name!r} is not a weight, so it has no value after the update")
    if plan.loss is None and not outputs:
        raise CoreError("inference needs at least one output, or it would compute nothing")
    loss = None if plan.loss is None else batch.tensor(plan.loss)
    if loss is not None and (loss.nelms != 1 or not loss.dtype.is_floating_point):
        raise CoreError(
            f"the loss {plan.loss!r} must be a floating-point scalar, but is {loss.spec}. Take its mean or sum"
        )
    if unknown := [name for name in plan.overlapped_inputs if name not in batch.inputs]:
        raise CoreError(f"{unknown[0]!r} cannot be overlapped, since the inputs are {abridged(batch.inputs)}")
    for key in plan.locations.overrides:
        if isinstance(key, str):
            batch.tensor(key)
        elif key[0] not in batch.weights:
            raise CoreError(f"a location is given for {key!r}, but the weights are {abridged(batch.weights)}")
    _check_replicas(batch, plan.replicas)


def _check_replicas(batch: MicroBatch, replicas: int | None) -> None:
    ir = batch.graph.ir
    if replicas in (None, own := ir.instance_replication_factor):
        return
    if ir.replication_factor != own:
        raise CoreError(f"the plan has {replicas} replicas, but the launcher gives this instance {own}")
    for name, variable in batch.variables.items():
        if variable.replica_grouping.num_groups > 1:
            raise CoreError(f"the plan has {replicas} replicas, but {name} is grouped over {own}")
