"""An imported float16 transformer trains on "ipu_hw" as on the CPU engine. Name this file to run it."""

import numpy as np
import pytest
import torch
from torch import nn

import popxl
from popxl_addons.optimizers import AdamW, DynamicLossScaling
from popxl_addons.trainer import Location, Locations, Step, StepPlan, StepSession

pytestmark = pytest.mark.usefixtures("sdk")

WORDS, WIDTH, LENGTH = 11, 8, 4


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(WORDS, WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.head = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WORDS)
        self.dropout = nn.Dropout(0.25)

    def forward(self, tokens, labels):
        x = self.words(tokens % WORDS)
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        mask = torch.where(tokens > 0, 1, 0)[:, None].float()
        scores = (q @ k.mT).float() + (1 - mask) * -1e9
        x = x + self.dropout(nn.functional.gelu(scores.softmax(-1).half() @ v))
        return {"loss": nn.functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())}


def train(device, is_portable):
    """Two replicas, int64 indices, state in remote shards, and a loss scale whose first step overflows."""
    torch.manual_seed(0)
    tokens, labels = torch.randint(1, 10**6, (8, LENGTH)), torch.randint(WORDS, (8, LENGTH))
    tokens[:, -1], labels[0, 0] = 0, -100
    model = popxl.from_torch(Transformer().half(), (tokens[:2], labels[:2]))
    options = model.graph.ir.options
    options.portableRandomNumbers, options.enableStochasticRounding = is_portable, not is_portable
    plan = StepPlan(
        loss="loss",
        optimizer=lambda weights: AdamW(weights, lr=0.03),
        replicas=2,
        accumulation=2,
        master_weights=is_portable,
        loss_scaling=DynamicLossScaling(2.0**16, backoff_factor=2.0**-6),
        locations=Locations(optimizer_state=Location(off_chip=True, sharded=True)),
    )
    step = Step(model, plan)
    with StepSession(step, device) as session:
        losses = np.array([session(tokens, labels)["loss"] for _ in range(12)], np.float32)
        scaling = step.optimizer.loss_scaling, step.optimizer.skipped_steps
        return losses, [session.get_tensor_data(t).item() for t in scaling]


def test_with_the_engines_masks_it_gives_the_engines_losses():
    (losses, scaling), (expected, expected_scaling) = (train(device, True) for device in ("ipu_hw", "cpu"))
    assert scaling == expected_scaling == [2**10, 1]
    np.testing.assert_allclose(losses, expected, rtol=0.02)


def test_with_poprand_and_stochastic_rounding_it_learns():
    losses, scaling = train("ipu_hw", False)
    assert scaling == [2**10, 1]
    assert losses[-1].mean() < 0.8 * losses[0].mean()
