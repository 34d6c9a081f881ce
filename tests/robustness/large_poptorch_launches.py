"""PopTorch scripts under `popxl run` and `popxl profile`. Each process spends seconds importing PyTorch."""

import sys

import numpy as np

import poptorch
from tests.distributed import torch_model
from tests.distributed.launching import finish, popxl_run, reports


def test_two_instances_train_as_one_does(tmp_path):
    job = popxl_run(2, torch_model.REPLICAS, torch_model.__file__, tmp_path)
    assert job.returncode == 0, job.stderr
    one, two = (
        torch_model.train(poptorch.Options().replicationFactor(torch_model.REPLICAS)),
        reports(tmp_path),
    )
    np.testing.assert_allclose(np.hstack([report["losses"] for report in two]), one["losses"], rtol=1e-5)
    assert two[0]["weights"] == two[1]["weights"]
    for found, expected in zip(two[0]["weights"], one["weights"], strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


SCRIPT = """\
import torch, poptorch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(64, 256), poptorch.BeginBlock(torch.nn.Linear(256, 4), ipu_id=1)
    def forward(self, x, labels):
        h = self.body(x).relu()
        return torch.nn.functional.cross_entropy(self.head(h), labels)
options, batch = poptorch.Options(), (torch.ones(12, 64), torch.zeros(12, dtype=torch.long))
options.Training.gradientAccumulation(3)
poptorch.trainingModel(Net(), options.clone().useOfflineIpuTarget(21)).compile(*batch)
print("loss", poptorch.trainingModel(Net(), options)(*batch).isfinite().item())
"""


def test_popxl_profile_reports_each_executor_by_module_path_and_source_line(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = "-m", "popxl", "profile", "--json", tmp_path / "report.json", tmp_path / "train.py"
    job = finish([sys.executable, *command])
    assert job.returncode == 0, job.stderr
    printed = job.stdout + job.stderr
    assert all(
        text in printed for text in ("Session 1, made at train.py:11", "train.py:12", "c600", "loss True")
    )
    found = reports(tmp_path)
    assert len(found) == 2
    for report in found:
        assert {"body", "head"} <= {share["name"] for share in report["by_scope"]}
        assert {f"{tmp_path}/train.py:{line}" for line in (7, 8)} <= {
            share["name"] for share in report["by_line"]
        }
