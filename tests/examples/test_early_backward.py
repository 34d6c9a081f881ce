import itertools
import re

import numpy as np
import pytest

import popxl
from examples import early_backward

TOKENS = np.random.default_rng(1).integers(0, 7, (5, 3))


def loss_of(embedding, head, recurrent):
    hidden, losses = np.zeros((3, 4)), []
    for current, following in itertools.pairwise(TOKENS):
        hidden = np.tanh(embedding[current] + hidden @ recurrent)
        logits = hidden @ head
        losses.append(np.log(np.exp(logits).sum(1)) - logits[np.arange(3), following])
    return np.mean(losses)


@pytest.mark.parametrize("early", [False, True])
def test_gradients_match_finite_differences(early):
    ir, variables, streams = early_backward.program(TOKENS, 7, 4, early)
    with popxl.Session(ir) as session:
        loss, *gradients = map(session.run().get, streams)
    weights = [session.get_tensor_data(v).astype(np.float64) for v in variables.values()]
    base = loss_of(*weights)
    assert loss == pytest.approx(base, rel=1e-5)
    for weight, gradient in zip(weights, gradients, strict=True):
        for index in np.ndindex(weight.shape):
            weight[index] += 1e-6
            assert gradient[index] == pytest.approx((loss_of(*weights) - base) / 1e-6, abs=1e-5)
            weight[index] -= 1e-6


def test_the_peak_falls(capsys):
    early_backward.main()
    late, early = map(int, re.findall(r"(\d+) MiB", capsys.readouterr().out))
    assert early < late / 3
