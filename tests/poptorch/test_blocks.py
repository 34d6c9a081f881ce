"""Blocks and name scopes."""

import copy
import itertools
import pickle

import pytest
import torch
from torch import nn

import poptorch
from poptorch import AutoStage, BeginBlock, Block, PipelinedExecution, ShardedExecution, Stage
from tests.poptorch.test_tracing import Model, line_in, traced

X = torch.ones(2, 2)


def using(strategy):
    return poptorch.Options().setExecutionStrategy(strategy)


def places(found):
    """The stage and IPU of each named tensor."""
    return {name: (t.producer.stage, t.producer.ipu) for name, t in found.tensors.items()}


def test_blocks_follow_execution_order():
    @poptorch.BlockFunction("last", ipu_id=0)
    def last(x):
        return x.tanh()

    def forward(self, x):
        x = x.exp()
        row = x[0]
        with poptorch.NameScope("outer"):
            x = self.first(x) + x.add_(1)
        x = BeginBlock(torch.sin, ipu_id=2)(x + row)
        Block.useAutoId()
        Block.start()  # "0" again
        Block.start(ipu_id=2)
        with torch.no_grad():
            x = x.cos()
        return last(x).float()

    def inner(self, x):
        with poptorch.NameScope("inner"):
            return self.linear(x)

    first = Model(inner, linear=nn.Linear(2, 2))
    first.register_forward_pre_hook(lambda _, args: args[0].abs())
    module = Model(forward, first=BeginBlock(first, ipu_id=1))
    found = traced(module, X, options=using(PipelinedExecution(AutoStage.AutoIncrement)))
    assert {
        "exp:0": (0, 0),
        "outer/first/abs:0": (0, 0),
        "outer/first/inner/linear/linear:0": (1, 1),
        "outer/add:0": (1, 1),
        "add:0": (1, 1),
        "sin:0": (2, 2),
        "cos:0": (2, 2),
        "tanh:0": (3, 0),
    }.items() <= places(found).items()
    assert str(found.tensors["outer/first/inner/linear/linear:0"].producer.source) == line_in(inner, 2)
    assert [stage for stage, _ in itertools.groupby(op.stage for op in found.model.graph.ops)] == [0, 1, 2, 3]
    options = using(ShardedExecution(Stage("0", "1").ipu(3), "last")).disableModuleNamescope()
    assert places(traced(module, X, options=options))["outer/inner/linear:0"] == (0, 3)
    assert module(X.clone()).shape == X.shape


def test_what_a_pipeline_cannot_do():
    def returns(self, x):
        with Block(ipu_id=1):
            x = x.exp()
        with Block(ipu_id=0):
            return x.sin()

    def shares(self, x):
        x = self.linear(x)
        Block.start(ipu_id=1)
        return self.linear(x)

    def strays(self, x):
        with Block(ipu_id=0):
            x = x.exp()
        return x.sin()

    for function, text, offset in (
        (returns, "backward", 4),
        (shares, "linear.weight", 3),
        (strays, "no block", 3),
    ):
        with pytest.raises(poptorch.Error, match=text) as raised:
            traced(Model(function, linear=nn.Linear(2, 2)), X)
        assert raised.value.location == line_in(function, offset)
    assert places(traced(Model(returns), X, options=using(ShardedExecution()))) == {
        "exp:0": (1, 1),
        "sin:0": (0, 0),
    }
    with pytest.raises(AssertionError, match="ipu_id"):
        traced(BeginBlock(nn.ReLU()), X)


def test_an_annotation_is_part_of_the_module():
    layer = nn.Linear(2, 2)
    assert BeginBlock(layer, "a", ipu_id=1) is layer
    module = nn.Sequential(nn.ReLU(), layer)
    text = "Sequential(\n  (0): ReLU()\n  (1): BeginBlock(user_id=a, ipu_id=1) " + f"{layer!r}\n)"
    for each in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert poptorch.module_repr(each) == text
        assert (type(each[1]), list(each.state_dict())) == (nn.Linear, ["1.weight", "1.bias"])
        with pytest.raises(poptorch.Error, match="already"):
            BeginBlock(each[1], ipu_id=0)
        poptorch.removeBlocks(each)
        assert poptorch.module_repr(each) == repr(each)
    assert poptorch.module_repr(module) == text
    for call in (lambda: BeginBlock(3), lambda: Block(ipu_id=-1), lambda: poptorch.removeBlocks(3)):
        with pytest.raises(poptorch.Error):
            call()
