import re

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import popxl
from popxl import cli
from popxl.examples import digits


def unpipelined_losses_and_weights(weights, batches):
    parameters = [torch.tensor(w, dtype=torch.float64, requires_grad=True) for w in weights]
    betas = digits.BETA1, digits.BETA2
    optimiser = torch.optim.Adam(parameters, digits.LEARNING_RATE, betas, digits.EPSILON)
    losses = []
    for images, labels in batches:
        x = torch.tensor(images, dtype=torch.float64)
        for layer, (matrix, bias) in enumerate(zip(parameters[::2], parameters[1::2], strict=True)):
            x = (F.gelu(x, approximate="tanh") if layer else x) @ matrix + bias
        loss = F.cross_entropy(x, torch.tensor(labels).long())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses, [p.detach().numpy() for p in parameters]


def test_pipelined_training_gives_the_weights_of_unpipelined_pytorch():
    rng = np.random.default_rng(1)
    size = digits.MICRO_BATCH * digits.MICRO_BATCHES
    batches = [
        (rng.random((size, 64), np.float32), rng.integers(10, size=size, dtype=np.int32)) for _ in range(5)
    ]
    initial = digits.initial_weights(rng)
    trainer = digits.Trainer(initial)
    with popxl.Session(trainer.ir, "ipu_model") as session:
        losses = [trainer.step(session, *batch) for batch in batches]

    expected_losses, expected_weights = unpipelined_losses_and_weights(initial, batches)
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-5)
    for variable, start, expected in zip(trainer.weights, initial, expected_weights, strict=True):
        assert np.abs(expected - start).max() > 5e-3
        np.testing.assert_allclose(session.get_tensor_data(variable), expected, atol=5e-5)


def test_the_program_is_a_pipeline_over_two_ipus():
    trainer = digits.Trainer(digits.initial_weights(np.random.default_rng(0)))
    assert [w.ipu for w in trainer.weights] == [0] * 4 + [1] * 4
    (loop,) = (op for op in trainer.ir.main_graph.ops if op.kind == "repeat")
    stages = trainer.forward_stage, trainer.middle_stage, trainer.backward_stage
    assert loop.called_graphs[0].called_graphs == stages


def test_the_demo_reaches_96_percent_and_writes_its_report(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli.main(["demo"])
    printed, report = capsys.readouterr().out, tmp_path / "popxl_report.html"
    assert float(re.search(r"^test accuracy: (\d+\.\d)%$", printed, re.M)[1]) >= 96
    assert "on 2 IPUs (gc200)" in printed and f"Report: {report}" in printed
    assert "middle_stage" in report.read_text(encoding="utf-8")


def test_the_demo_refuses_a_bad_epoch_count(capsys):
    with pytest.raises(SystemExit):
        cli.main(["demo", "--epochs", "0"])
    assert "positive integer" in capsys.readouterr().err
