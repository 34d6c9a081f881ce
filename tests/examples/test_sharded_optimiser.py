import re

import numpy as np
import pytest
import torch

from examples.sharded_optimiser import BETA1, BETA2, EPSILON, LEARNING_RATE, main, train


def test_sharded_adam_matches_pytorch_on_the_whole_batch():
    rng = np.random.default_rng(0)
    padded_shapes = [(7, 9), (9, 3)]
    weights = [rng.normal(0, 0.3, shape).astype(np.float32) for shape in padded_shapes]
    inputs, labels = rng.normal(size=(6, 12, 7)).astype(np.float32), rng.integers(0, 3, (6, 12))
    losses, trained, moments = train(weights, inputs, labels)

    w1, w2 = parameters = [torch.tensor(weight, requires_grad=True) for weight in weights]
    first, second = ([torch.zeros_like(p) for p in parameters] for _ in range(2))
    for step, (x, y) in enumerate(zip(torch.tensor(inputs), torch.tensor(labels), strict=True), start=1):
        loss = torch.nn.functional.cross_entropy(torch.nn.functional.gelu(x @ w1, approximate="tanh") @ w2, y)
        assert losses[step - 1] == pytest.approx(loss.item(), rel=1e-4)
        # Adam is written out, because torch.optim takes many seconds to load.
        for p, g, m, v in zip(parameters, torch.autograd.grad(loss, parameters), first, second, strict=True):
            m.lerp_(g, 1 - BETA1)
            v.lerp_(g * g, 1 - BETA2)
            p.data -= LEARNING_RATE * m / (1 - BETA1**step) / ((v / (1 - BETA2**step)).sqrt() + EPSILON)
    for weight, moment, parameter, m in zip(trained, moments, parameters, first, strict=True):
        np.testing.assert_allclose(weight, parameter.detach(), atol=1e-5)
        np.testing.assert_allclose(moment, m, atol=1e-6)


def test_the_example_learns(capsys):
    main()
    first, last = map(float, re.findall(r"\d\.\d+", capsys.readouterr().out))
    assert last < first / 5
