import re

import numpy as np
import torch

from examples import float8_inference


def through_float8(t, scale):
    return (t.float() * 2.0**scale).clamp(-240, 240).to(torch.float8_e4m3fnuz).double() / 2.0**scale


def test_logits_match_pytorch_with_the_same_roundings():
    rng = np.random.default_rng(0)
    weights = [rng.normal(0, 0.2, shape).astype(np.float32) for shape in [(20, 33), (33, 7)]]
    biases = [rng.normal(size=weight.shape[1]) for weight in weights]
    layers = float8_inference.quantise(weights, biases, rng.normal(size=(100, 20)))
    inputs = rng.normal(size=(9, 20))
    inputs[0, 0] = 500  # far beyond the samples

    x = torch.tensor(inputs).half()
    for weight, bias, layer in zip(weights, biases, layers, strict=True):
        product = through_float8(x, layer.input_scale) @ through_float8(
            torch.tensor(weight), layer.weight_scale
        )
        logits = product.half() + torch.tensor(bias).half()
        x = logits.relu()
    found = float8_inference.infer(layers, inputs)
    np.testing.assert_allclose(found, logits.numpy(), rtol=1e-3, atol=1e-3, equal_nan=False)


def test_float8_keeps_the_accuracy(capsys):
    float8_inference.main()
    wide, narrow = map(float, re.findall(r"accuracy: ([\d.]+)%", capsys.readouterr().out))
    assert wide > 95 and narrow > wide - 1.5
