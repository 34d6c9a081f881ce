"""Saving an executor, and going on from the file."""

import functools
import json
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import poptorch

SAMPLE = Path(__file__).parent / "samples" / "executor-v1.poptorch"
X = torch.linspace(-1, 2, 24).reshape(8, 3)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))

    def forward(self, batch, power=1):
        return poptorch.identity_loss(self.body(batch["x"]) ** power, "mean")


class Counter(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.register_buffer("total", torch.zeros(1))
        self.step = nn.Parameter(torch.tensor(step))

    def forward(self, x):
        self.total += self.step
        return x + self.total


def sample_model():
    """Of torch's own classes, so that the stored file needs none of this one's."""
    model = nn.Sequential(nn.Linear(3, 1), nn.Identity())
    model[1].forward = functools.partial(poptorch.identity_loss, reduction="mean")
    for parameter in model.parameters():
        nn.init.constant_(parameter, 0.5)
    return model


def write_sample(path):
    """How the stored file was made."""
    model = sample_model()
    optimizer = poptorch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, loss_scaling=4)
    executor = poptorch.trainingModel(model, poptorch.Options().deviceIterations(2).randomSeed(7), optimizer)
    executor(X)
    executor.save(path)


@pytest.mark.parametrize("kind", [poptorch.optim.LAMB, torch.optim.Adam])
def test_training_resumes_exactly(kind, tmp_path):
    model, options = Noisy(), poptorch.Options().replicationFactor(2).randomSeed(3)
    optimizer = kind(model.parameters(), lr=0.1)
    executor = poptorch.trainingModel(model, options, optimizer)
    with pytest.raises(poptorch.Error, match="save needs a compiled model"):
        executor.save(tmp_path)
    for _ in range(2):
        executor({"x": X}, power=2)
    model.eval()  # neither this nor the rate reaches the device
    optimizer.param_groups[0]["lr"] = 0.5
    executor.save(path := tmp_path / "new" / "folders" / "file")
    assert not model.body.training
    loaded = poptorch.load(path)
    assert loaded.isAttachedToDevice()
    assert loaded.rng_state == executor.rng_state
    for _ in range(3):
        assert torch.equal(loaded({"x": X}, power=2), executor({"x": X}, power=2))
        for each in (loaded, executor):
            each.setOptimizer(each._optimizer)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_an_offline_export_runs_and_keeps_written_buffers(tmp_path):
    offline = poptorch.inferenceModel(model := Counter(1.0), poptorch.Options().useOfflineIpuTarget())
    offline.compileAndExport(tmp_path, torch.ones(2))
    assert [path.name for path in tmp_path.iterdir()] == ["model.poptorch"]
    loaded = poptorch.load(tmp_path, lambda options: options.modelName("edited"))
    assert loaded.options.model_name == "edited"
    assert loaded(torch.zeros(2)).tolist() == [1, 1]
    loaded.save(tmp_path, save_rng_state=False)
    assert loaded.model.total == model.total == 0
    assert poptorch.load(tmp_path / "model.poptorch")(torch.zeros(2)).tolist() == [2, 2]


def test_a_file_without_its_model(tmp_path):
    model, path = Counter(1.0), tmp_path / "file"
    model.register_forward_hook(lambda *_: None)
    executor = poptorch.inferenceModel(model)
    executor.compileAndExport(path, torch.ones(2), export_model=False)
    before = path.read_bytes()
    with pytest.raises(poptorch.Error, match="export_model=False"):
        executor.save(path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)
    with pytest.raises(AssertionError, match="loadExecutable"):
        poptorch.load(path)
    with pytest.raises(poptorch.Error, match="saved with device_iterations=1, but this executor has"):
        poptorch.inferenceModel(model, poptorch.Options().deviceIterations(2)).loadExecutable(path)
    fresh = poptorch.inferenceModel(Counter(5.0))
    fresh.loadExecutable(path)
    assert fresh.isCompiled()
    assert fresh(torch.zeros(2)).tolist() == [5, 5]


def test_foreign_damaged_and_newer_files(tmp_path):
    path, whole = tmp_path / "file", SAMPLE.read_bytes()
    middle = len(whole) // 2
    for content in (b"", b"text", whole[:middle], whole[:middle] + b"changed" + whole[middle + 7 :], None):
        torch.save({}, path) if content is None else path.write_bytes(content)
        with pytest.raises(poptorch.Error, match="is damaged, or is not a file"):
            poptorch.load(path)
    with zipfile.ZipFile(SAMPLE) as old, zipfile.ZipFile(path, "w") as new:
        new.writestr("manifest.json", json.dumps(json.loads(old.read("manifest.json")) | {"version": 2}))
    with pytest.raises(poptorch.Error, match="has version 2"):
        poptorch.load(path)


def test_version_1_opens():
    executor, model = poptorch.load(SAMPLE), sample_model()
    assert executor.rng_state[0] == 7
    executor(X)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for x in X.repeat(2, 1).split(4):
        optimizer.zero_grad()
        model(x).backward()
        optimizer.step()
    torch.testing.assert_close(executor.state_dict(), model.state_dict())
