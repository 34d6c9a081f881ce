"""Recurrent layers become loops."""

import numpy as np
import pytest
import torch
from torch import nn

import popxl
from popxl import editing, ops
from popxl.importers.torch.tracing.fingerprints import Fingerprints
from tests.importers.torch.oracle import Net, check, run


def count_ops(model):
    return sum(len(graph.ops) for graph in editing.callees_first(model.graph))


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True, proj_size=2)
        self.gru, self.rnn = nn.GRU(3, 2, bidirectional=True), nn.RNN(3, 2, nonlinearity="relu", bias=False)
        self.hidden, self.memory = nn.Parameter(torch.randn(4, 5, 2)), nn.Parameter(torch.randn(4, 5, 4))

    def forward(self, x):
        return self.lstm(x, (self.hidden, self.memory)), self.gru(x[:, 0]), self.rnn(x[:1])


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_values_and_gradients_with_initial_states_no_batch_and_one_step():
    torch.manual_seed(0)
    check(Layers(), torch.randn(5, 4, 3))


def test_float16():
    torch.manual_seed(0)
    check(nn.LSTM(3, 4).half(), torch.randn(6, 2, 3).half(), tolerance=5e-3)


def test_neither_the_graph_nor_the_trace_grows_with_the_length(monkeypatch):
    dispatched, dispatch = [], Fingerprints.__torch_dispatch__
    monkeypatch.setattr(Fingerprints, "__torch_dispatch__", lambda *a: dispatched.append(1) or dispatch(*a))
    sizes = []
    for length in (2, 300):
        dispatched.clear()
        model = popxl.from_torch(nn.GRU(3, 2), torch.zeros(length, 1, 3))
        sizes.append((count_ops(model), len(dispatched)))
    assert sizes[0] == sizes[1]


def test_dropout_comes_between_layers_with_a_new_mask_at_each_step():
    rnn = nn.RNN(1, 1, 2, nonlinearity="relu", bias=False, dropout=0.5)
    for name, weight in rnn.named_parameters():
        nn.init.constant_(weight, "ih" in name)
    x = torch.ones(200, 1, 1)
    model = popxl.from_torch(Net(lambda net, x: net.rnn(x)[0], rnn=rnn), x)
    with model.ir.main_graph:
        y = run({"y": ops.identity(model(x))})["y"]
    assert np.unique(y).tolist() == [0, 2]
    assert 0.7 < y.mean() < 1.3
