import re

import numpy as np

from examples.tune_llama import Config, main

TINY = Config(layers=2, width=64, hidden=64, heads=2, kv_heads=1, length=32, batch=8, ipus=2)


def test_it_beats_the_even_split_and_makes_no_weight(tmp_path, capsys, monkeypatch):
    monkeypatch.delattr(np.random, "uniform")  # from which the layers draw their weights
    main(TINY, tmp_path)
    printed = capsys.readouterr().out
    assert printed.startswith("Best: split=")
    assert float(re.search(r"It is (\S+) times as fast", printed)[1]) > 1
    assert "Llama, tuned" in (tmp_path / "llama.html").read_text()
    assert (tmp_path / "llama_comparison.html").exists()
