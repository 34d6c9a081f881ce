"""Trains a PopTorch model with dropout on the launcher's replicas, and reports its losses and weights."""

import json
import sys
from pathlib import Path

import torch
from torch import nn

import popdist.poptorch
import poptorch

ACCUMULATION, REPLICAS = 2, 4


class Model(nn.Sequential):
    def forward(self, x):
        return poptorch.identity_loss(super().forward(x).square(), "mean")


def train(options):
    options.useIpuModel(True).randomSeed(3).Training.gradientAccumulation(ACCUMULATION)
    sharded = poptorch.TensorLocationSettings().useReplicatedTensorSharding(True)
    options.TensorLocations.setOptimizerLocation(sharded.minElementsForReplicatedTensorSharding(1))
    module = Model(nn.Linear(3, 8), nn.Dropout(0.25), nn.Linear(8, 2))
    executor = poptorch.trainingModel(module, options, poptorch.optim.AdamW(module.parameters(), lr=0.05))
    losses, processes = [], options.Distributed
    for batch in torch.randn(3, ACCUMULATION, REPLICAS, 5, 3):
        own = batch.chunk(processes.numProcesses, 1)[processes.processId]
        losses.append(executor(own.reshape(-1, 3).contiguous()).tolist())
        if processes.processId == 0:  # as for validation, which the others take no part in
            executor.detachFromDevice()
    return {"losses": losses, "weights": [p.tolist() for p in module.parameters()]}


if __name__ == "__main__":
    Path(sys.argv[1], f"{popdist.getInstanceIndex()}.json").write_text(
        json.dumps(train(popdist.poptorch.Options()))
    )
