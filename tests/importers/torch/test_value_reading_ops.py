"""Ops whose PyTorch code reads values, to size a result or to check an operand, and ops that change state."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization

import popxl
from popxl.errors import BadValueError, CoreError
from tests.importers.torch.oracle import Net, assert_same, both_ways, check, run


def result_of(function, x):
    model = popxl.from_torch(Net(lambda _, x: function(x)), x)
    with model.ir.main_graph:
        return run({"y": model(x)})["y"]


@pytest.mark.parametrize(
    ("function", "match"),
    [
        (lambda x: x.bincount(minlength=3), "from 0 to 2, but got 3.*minlength"),
        (lambda x: torch.repeat_interleave(x, output_size=5), "sum of repeats from 5 to 5, but got 4"),
        (lambda x: F.gaussian_nll_loss(x * 1.0, x * 2.0, x - 0.5), "negative elements in `var`"),
    ],
)
def test_a_value_that_does_not_fit_stops_the_run(function, match):
    with pytest.raises(BadValueError, match=match):
        result_of(function, torch.tensor([1, 0, 3]))


def test_bincount_needs_its_length():
    with pytest.raises(CoreError, match="needs `minlength`"):
        result_of(torch.bincount, torch.tensor([1]))


def test_an_embedding_with_max_norm_shrinks_the_rows_that_it_reads():
    module, ids = nn.Embedding(4, 3, max_norm=1, norm_type=3), torch.tensor([[2, 0], [2, 1]])
    module.weight.data = torch.tensor([[0.1, 0.2, 0], [3, 0, -4], [1, 2, 2], [9, 9, 9]])
    model = check(module, ids)
    with popxl.Session(model.ir) as session:
        session.run()
        model.copy_weights_to_module(session)
    assert module.weight.norm(3, 1).tolist() == pytest.approx([0.208, 1, 1, 12.98], abs=1e-3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")
def test_the_observers_of_quantisation_aware_training_follow_pytorch():
    config = quantization.get_default_qat_qconfig("fbgemm")
    parts = {"a": config.activation(), "b": config.weight(), "c": quantization.default_fused_wt_fake_quant()}
    module = Net(lambda m, x: [m.a(x * m.w), m.b(x * m.v), m.c(x + m.w)], **parts)
    x = torch.tensor([[0.31, -1.2, 2.07], [-0.53, 0.11, 0.9], [0, 0, 0]])
    module(x * 0.7)  # an observer of channels sizes its buffers in its first call
    assert_same(*both_ways(module, (x,))[1:])


def test_random_ops_keep_to_their_ranges():
    def draws(x):
        small = x.to(torch.int8).random_()
        return torch.stack(
            [F.rrelu(x, 0.1, 0.3, True), x.clone().random_(3), x.clone().random_(-2, 1), small]
        )

    slopes, below, between, small = result_of(draws, -torch.ones(2000))
    assert (slopes.min(), slopes.mean(), slopes.max()) == pytest.approx((-0.3, -0.2, -0.1), abs=0.01)
    assert (set(below), set(between), set(small)) == ({0, 1, 2}, {-2, -1, 0}, set(range(128)))
