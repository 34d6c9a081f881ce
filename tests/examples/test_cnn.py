import re

import numpy as np
import torch
from torch.nn import functional

from examples import cnn


def test_training_follows_pytorch():
    rng = np.random.default_rng(1)
    weights = cnn.initial_weights(rng)
    images, labels = rng.random((3 * cnn.BATCH, 1, 8, 8), np.float32), rng.integers(0, 10, 3 * cnn.BATCH)
    trained = cnn.train(weights, images, labels, epochs=2)

    p = {name: torch.tensor(weight, requires_grad=True) for name, weight in weights.items()}
    velocities = dict.fromkeys(p, 0)
    batches = zip(torch.tensor(images).split(cnn.BATCH), torch.tensor(labels).split(cnn.BATCH), strict=True)
    for x, y in 2 * list(batches):
        for layer in "12":
            x = functional.conv2d(x, p[f"conv{layer}"], padding=1) + p[f"bias{layer}"]
            x = functional.max_pool2d(x.relu(), 2)
        loss = functional.cross_entropy(x.flatten(1) @ p["dense"], y)
        for name, gradient in zip(p, torch.autograd.grad(loss, list(p.values())), strict=True):
            velocities[name] = cnn.MOMENTUM * velocities[name] + gradient
            p[name].data -= cnn.LEARNING_RATE * velocities[name]
    for name, parameter in p.items():
        np.testing.assert_allclose(trained[name], parameter.detach(), atol=1e-5, err_msg=name)


def test_it_reads_digits_that_it_has_not_seen(capsys):
    cnn.main()
    assert float(re.search(r"test accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) > 96
