import re

import numpy as np
import pytest
import torch

from examples import data_parallel


@pytest.mark.parametrize("steps", [1, 5])
def test_four_replicas_match_pytorch_on_the_whole_batch(steps):
    rng = np.random.default_rng(0)
    weights = [rng.normal(0, 0.2, shape).astype(np.float32) for shape in [(37, 41), (41, 3)]]
    inputs, labels = rng.normal(size=(steps, 12, 37)).astype(np.float32), rng.integers(0, 3, (steps, 12))
    losses, trained = data_parallel.train(weights, inputs, labels)

    w1, w2 = parameters = [torch.tensor(weight, requires_grad=True) for weight in weights]
    for x, y, found in zip(torch.tensor(inputs), torch.tensor(labels), losses, strict=True):
        loss = torch.nn.functional.cross_entropy((x @ w1).relu() @ w2, y)
        assert found == pytest.approx(loss.item(), rel=1e-4)
        for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            parameter.data -= data_parallel.LEARNING_RATE * gradient
    for found, parameter in zip(trained, parameters, strict=True):
        np.testing.assert_allclose(found, parameter.detach(), atol=1e-5)


def test_four_replicas_learn_as_one_does(capsys):
    data_parallel.main()
    four, one = np.array(re.findall(r"from ([\d.]+) to ([\d.]+)", capsys.readouterr().out), float)
    assert four == pytest.approx(one, abs=2e-3)
    assert four[1] < four[0] / 5
