"""Small models and helpers that the tests of poptorch share."""

import copy

import torch
from torch import nn


class Regressor(nn.Module):
    """Two layers, which return their loss too when they are given a target."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(3, 4), nn.Tanh())
        self.head = nn.Linear(4, 2)

    def forward(self, x, target=None):
        y = self.head(self.body(x))
        return y if target is None else (y, nn.functional.mse_loss(y, target))


class Function(nn.Module):
    """A module whose `forward` is this function."""

    def __init__(self, function):
        super().__init__()
        self.forward = function


def regression_data(samples=4):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(samples, 3, generator=generator), torch.randn(samples, 2, generator=generator)


class EagerTwin:
    """Trains a copy of a module with PyTorch's SGD. The module's last result is its loss."""

    def __init__(self, module, **settings):
        self.module = copy.deepcopy(module)
        self.optimizer = torch.optim.SGD(self.module.parameters(), **{"lr": 0.01} | settings)

    def step(self, *inputs):
        self.optimizer.zero_grad()
        results = self.module(*inputs)
        results[-1].backward()
        self.optimizer.step()
        return results

    def assert_matches(self, module):
        torch.testing.assert_close(module.state_dict(), self.module.state_dict())


def logged(caplog, text):
    """How many of poptorch's warnings have this text."""
    return sum(text in record.getMessage() for record in caplog.records if record.name == "poptorch::python")
