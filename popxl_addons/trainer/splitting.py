"""Proposes the IPUs of a PyTorch module's layers, from whole steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import popxl
from popxl.importers import ImportedModel
from popxl.importers.torch.splitting import Layers, ProposedSplit
from popxl_addons.trainer.micro_batch import MicroBatch
from popxl_addons.trainer.plan import StepPlan
from popxl_addons.trainer.step import Step


def propose_split(
    module: Any,
    example_inputs: Any,
    plan: StepPlan,
    ipus: int,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    new_ir: Callable[[], popxl.Ir] = popxl.Ir,
    chip: str | popxl.Chip | None = None,
    **search: Any,
) -> ProposedSplit:
    """Find the fastest split of a PyTorch module that fits, and print it as `from_torch`'s `ipus`.

    Each trial is the plan's whole step, with its stashes, gradients and optimiser state. The module is traced once,
    and no weight is read. Submodules that share a weight stay on one IPU.

    Args:
        module: As for `popxl.from_torch`.
        example_inputs: Likewise: one micro-batch.
        plan: The step.
        ipus: How many IPUs to use.
        example_kwargs: As for `popxl.from_torch`.
        new_ir: Makes the Ir of each trial, for a step that needs options to be set.
        chip: As for `popxl.estimate`.
        search: `max_trials`, `fit_proportions` and `allow_marginal`, as for `popxl.tune`.
    """
    from popxl.importers.torch.translation.model_graph import ModuleTrace, check_module
    from popxl.importers.torch.translation.submodule_ipus import WithoutData

    if not isinstance(plan, StepPlan):
        raise TypeError(f"the plan must be a StepPlan, not {plan!r}")
    if plan.stages is not None:
        raise ValueError("the proposal decides each stage's IPU, so leave `stages` out of the plan")
    check_module(module)
    trace = ModuleTrace(module, example_inputs, example_kwargs, WithoutData(module, None))

    def build(by_path: dict[str, int]) -> popxl.Ir:
        model = trace.convert(WithoutData(module, by_path), new_ir())
        # The model's own `variables` would tie the module's checkpoints to this trial.
        return Step(MicroBatch.from_model(model, ImportedModel.variables(model)), plan).ir

    whole = trace.convert(WithoutData(module, None), new_ir())
    by_path, result = Layers(whole, module, trace.callers, ipus, chip).tuned(build, **search)
    proportions = dict(sorted({**result.proportions, **plan.memory_proportions}.items()))
    lines = [f"ipus={by_path}"] + [f"memory_proportions={proportions}"] * bool(result.proportions)
    print(proposal := ProposedSplit(by_path, proportions, tuple(lines), result))
    return proposal
