import pytest

from examples import torch_resnet


@pytest.mark.slow
def test_resnet_50_matches_pytorch(capsys):
    torch_resnet.main()
    ours, theirs, difference = (line.split(": ")[1] for line in capsys.readouterr().out.splitlines())
    assert ours == theirs
    assert float(difference) < 1e-4
