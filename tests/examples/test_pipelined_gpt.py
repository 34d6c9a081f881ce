import re

import numpy as np
import pytest

from examples.pipelined_gpt import TEXT, Config, main


@pytest.mark.slow
def test_the_model_learns_and_a_resumed_run_ends_with_the_same_bits(capsys):
    main(Config(width=32, length=16, learning_rate=6e-3), steps=50)
    printed = capsys.readouterr().out
    first, last, resumed = map(float, re.findall(r"\d\.\d+", printed))
    frequencies = np.unique(TEXT, return_counts=True)[1] / len(TEXT)
    without_context = -(frequencies * np.log(frequencies)).sum()
    assert first > 4.5 and 1.5 < last < without_context - 0.2  # far lower would mean that it sees the future
    assert resumed == last and "the last 25 steps" in printed
    assert re.search(r"^([1-9]\d\d) of \1 variables are bit-identical", printed, re.M)
