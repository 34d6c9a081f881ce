import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from examples.poptorch_finetuning import COMPLAINT, PRAISE, TRAINED_WORDS, fine_tune, main, place

WORDS = COMPLAINT.split() + PRAISE.split()


def tokenizer(texts, **_):
    ids = torch.tensor([[i for i, word in enumerate(WORDS) if word in re.findall(r"\w+", t)] for t in texts])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


class Tiny(nn.Module):
    """A classifier with DistilBERT's arguments and names. Its embeddings know the words, and its head does not."""

    def __init__(self):
        super().__init__()
        praise = (torch.arange(len(WORDS)) >= len(COMPLAINT.split()))[:, None]
        self.embedding = nn.Embedding.from_pretrained(praise * 2 - 1 + torch.randn(len(WORDS), 4) / 10)
        layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
        self.distilbert = nn.ModuleDict({"transformer": nn.ModuleDict({"layer": layers})})
        self.head = nn.Linear(4, 2)
        nn.init.zeros_(self.head.weight)

    def forward(self, input_ids, attention_mask, labels=None):
        logits = self.head(self.distilbert.transformer.layer(self.embedding(input_ids[:, 0])))
        loss = None if labels is None else nn.functional.cross_entropy(logits, labels)
        return SimpleNamespace(loss=loss, logits=logits)


def test_it_learns_words_that_it_never_trains_on_and_writes_the_report(tmp_path, capsys):
    assert len(set(WORDS)) == len(WORDS) == 2 * len(PRAISE.split()) > 2 * TRAINED_WORDS
    torch.manual_seed(0)
    place(model := Tiny())
    fine_tune(model, tokenizer, epochs=2, lr=0.05, report=str(tmp_path / "report.html"))
    printed = capsys.readouterr().out
    assert "before: 50.0% of 112" in printed and "epoch 2: 100.0%" in printed and "on 4 IPUs" in printed
    assert "distilbert/transformer/layer/2" in (tmp_path / "report.html").read_text()


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(SystemExit, match=f"cannot use .*{tmp_path.name}"):
        main(["--model", str(tmp_path)])
