"""One call proposes a split, for the trainer and for PopTorch, and its lines give the estimate that it promised."""

import dataclasses

import pytest
import torch
from torch import nn

import poptorch
import popxl
from popxl_addons.optimizers import SGD
from popxl_addons.trainer import Step, StepPlan, propose_split


class Tied(nn.Module):
    """Its first layer is the heavy one, and its head reads the embedding's table."""

    def __init__(self):
        super().__init__()
        self.embedding, self.act = nn.Embedding(64, 256), nn.ReLU()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(256, n, bias=False), self.act, nn.Linear(n, 256, bias=False))
            for n in (4096, 512, 512)
        )
        self.head = nn.Linear(256, 64, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        print("# traced")
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x)
        return poptorch.identity_loss(self.head(x).square(), "mean")


TOKENS = torch.zeros(512, dtype=torch.long)


def figures(profile):
    return profile.cycles, [ipu.max_tile_bytes for ipu in profile.ipus]


def test_the_trainers_lines_give_the_promised_estimate(capsys):
    module, plan = (
        Tied(),
        StepPlan(loss="output", optimizer=lambda w: SGD(w, 0.1), accumulation=8, pipelined=True),
    )
    state = torch.get_rng_state()
    proposal = propose_split(module, TOKENS, plan, 2)
    assert torch.equal(torch.get_rng_state(), state)
    pasted = {}
    exec(capsys.readouterr().out, pasted)
    assert pasted["ipus"] == proposal.ipus == {"layers.1": 1, "head": 0}
    plan = dataclasses.replace(plan, memory_proportions=pasted.get("memory_proportions", {}))
    step = Step(popxl.from_torch(module, TOKENS, ipus=pasted["ipus"]), plan)
    assert proposal.fits and figures(popxl.estimate(step.ir)) == figures(proposal.profile)


def test_poptorchs_lines_give_the_promised_estimate_from_one_trace(capsys):
    model, options = Tied(), poptorch.Options()
    options.Training.gradientAccumulation(8)
    poptorch.BeginBlock(model.layers[2], ipu_id=1)
    executor, tokens = poptorch.trainingModel(model, options.clone()), TOKENS.repeat(8)
    before = repr(executor)
    proposal = executor.proposeSplit(2, tokens)
    printed = capsys.readouterr().out
    assert printed.count("# traced") == 1 and repr(executor) == before and not executor.isCompiled()
    assert "poptorch.BeginBlock(model.layers[1], ipu_id=1)" in proposal.lines
    executor.destroy()
    exec(printed, {"poptorch": poptorch, "model": model, "options": options})
    executor = poptorch.trainingModel(model, options)
    executor.compile(tokens)
    assert figures(executor.profile()) == figures(proposal.profile)
    executor.destroy()


def test_what_cannot_be_split_is_refused():
    class Blocks(nn.Linear):
        def forward(self, x):
            with poptorch.Block(ipu_id=1):
                return super().forward(x)

    x = torch.zeros(1, 2)
    with pytest.raises(poptorch.Error, match="opens blocks of its own"):
        poptorch.inferenceModel(Blocks(2, 2)).proposeSplit(2, x)
    with pytest.raises(ValueError, match=r"cannot be split over 3 IPUs.* at most 2"):
        propose_split(nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2)), x, StepPlan(), 3)
