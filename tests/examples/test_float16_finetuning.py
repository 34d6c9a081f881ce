import numpy as np
import pytest
import torch
from torch import nn

from examples.float16_finetuning import compare, main


class Bigrams(nn.Module):
    """A language model with Hugging Face's arguments, and far quicker to trace than one of theirs."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(40, 64), nn.Linear(64, 40, bias=False)
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.25)  # as large as a trained model's, so that small updates are lost

    def forward(self, input_ids, labels, use_cache):
        logits = self.head(self.embedding(input_ids[0, :-1]))
        return {"loss": nn.functional.cross_entropy(logits.float(), labels[0, 1:])}


def test_only_rounding_to_nearest_falls_behind_float32(capsys):
    torch.manual_seed(0)
    module, tokens = Bigrams(), torch.randperm(40)[None]
    compare(module, tokens, steps=200, lr=2e-5)
    header, *rows = capsys.readouterr().out.splitlines()
    losses = dict(zip(header.split(), np.loadtxt(rows).T, strict=True))

    assert losses["float32"][0] == pytest.approx(module(tokens, tokens, False)["loss"].item(), abs=1e-3)
    fall = losses["float32"][0] - losses["float32"][-1]
    assert fall > 0.05
    for name in ("stochastic", "master"):
        np.testing.assert_allclose(losses[name], losses["float32"], rtol=0, atol=fall / 10, err_msg=name)
    assert losses["nearest"][-1] > losses["float32"][-1] + fall / 2


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(SystemExit, match=f"cannot use .*{tmp_path.name}"):
        main(["--model", str(tmp_path)])
