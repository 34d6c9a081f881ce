import numpy as np
import pytest
import torch

from examples import phased_execution


@pytest.mark.parametrize("layers", [1, 2, 5])
def test_a_layer_at_a_time_matches_pytorch(layers):
    rng = np.random.default_rng(0)
    weights = rng.normal(0, 0.3, (layers, 19, 19)).astype(np.float32)
    inputs = rng.normal(size=(3, 19)).astype(np.float32)
    x = torch.tensor(inputs)
    for weight in torch.tensor(weights):
        x = x + (x @ weight).tanh()
    np.testing.assert_allclose(phased_execution.infer(weights, inputs), x.softmax(1), atol=1e-5)


def test_the_example_agrees_with_numpy(capsys):
    phased_execution.main()
    assert float(capsys.readouterr().out.split()[-1]) < 1e-4
