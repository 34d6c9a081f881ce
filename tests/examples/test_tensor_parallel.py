import re

import numpy as np
import pytest
import torch

from examples import tensor_parallel


def test_eight_replicas_match_pytorch_on_the_whole_model():
    rng = np.random.default_rng(0)
    blocks = [(rng.normal(0, 0.3, (5, 12)), rng.normal(0, 0.3, (12, 5))) for _ in range(3)]
    inputs, targets = rng.normal(size=(2, 4, 6, 5)).astype(np.float32)
    losses, trained = tensor_parallel.train(blocks, inputs, targets)

    parameters = [
        torch.tensor(weight, dtype=torch.float32, requires_grad=True) for block in blocks for weight in block
    ]
    for x, target, found in zip(torch.tensor(inputs), torch.tensor(targets), losses, strict=True):
        for up, down in zip(parameters[::2], parameters[1::2], strict=True):
            x = x + torch.nn.functional.gelu(x @ up, approximate="tanh") @ down
        loss = torch.nn.functional.mse_loss(x, target)
        assert found == pytest.approx(loss.item(), rel=1e-4)
        for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            parameter.data -= tensor_parallel.LEARNING_RATE * gradient
    for found, parameter in zip([weight for block in trained for weight in block], parameters, strict=True):
        np.testing.assert_allclose(found, parameter.detach(), atol=1e-5)


def test_the_loss_falls(capsys):
    tensor_parallel.main()
    first, last = map(float, re.findall(r"\d+\.\d+", capsys.readouterr().out))
    assert last < first / 10
