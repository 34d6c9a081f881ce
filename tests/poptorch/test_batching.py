"""How a call's tensors are cut into micro-batches, and what comes back: results, buffers and anchors."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch
from poptorch import CommGroupType, OutputMode, VariableRetrievalMode


def options(iterations=1, accumulation=1, replicas=1):
    opts = poptorch.Options().useIpuModel(True).deviceIterations(iterations).replicationFactor(replicas)
    opts.Training.gradientAccumulation(accumulation)
    return opts


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.tensor([0.5, -1.0]))

    def forward(self, x, counts):
        counts[0] += 1
        y = x * self.w
        return y, y.argmax(), torch.arange(3), poptorch.identity_loss(y * y, "sum")


def test_results_anchors_and_written_inputs_follow_their_modes():
    opts = options(4, 3, 2).outputMode(OutputMode.EveryN, 2)
    opts.anchorTensor("last", "input", OutputMode.Final).anchorTensor("total", "input", OutputMode.Sum)
    opts.anchorTensor("used", "w", OutputMode.All).anchorTensor("gradient", "Gradient___w", OutputMode.All)
    opts.anchorTensor("updated", "UpdatedVar___w").anchorTensor("slope", "Gradient___mul:0")
    module = Regression()
    executor = poptorch.trainingModel(module, opts, poptorch.optim.SGD(module.parameters(), lr=0.1))
    x, counts = torch.randn(4, 3, 2, 3, 2), torch.zeros(24 * 2, dtype=torch.int64)

    with pytest.raises(AssertionError, match=r"multiple of 24: deviceIterations \(4\).*\(3\).*\(2\)"):
        executor(torch.zeros(25, 2), counts)
    y, largest, constant, loss = executor(x.reshape(-1, 2).double(), counts)

    weights = [torch.tensor([0.5, -1.0])]
    for batch in x:
        weights.append(weights[-1] - 0.1 * (2 * batch**2 * weights[-1]).sum(2).mean((0, 1)))
    used, updated = (
        torch.stack(each)[:, None, None].expand(4, 3, 2, 2) for each in (weights[:-1], weights[1:])
    )
    expected = (x * used[..., None, :]).reshape(12, 2, 3, 2)[1::2]
    assert_close(y, expected.reshape(-1, 2))
    assert_close(largest, expected.reshape(12, -1).argmax(1).int())
    assert_close(loss, expected.square().sum((2, 3)).flatten())
    assert_close(constant, torch.arange(3, dtype=torch.int32))
    assert counts.tolist() == [1, 0] * 24
    anchored = executor.getAnchoredTensor
    assert_close(anchored("last"), x[-1, -1].reshape(-1, 2))
    assert_close(anchored("total"), x.sum((0, 1)).reshape(-1, 2))
    assert_close(anchored("used"), used.flatten())
    assert_close(anchored("gradient"), (2 * (x**2).sum(3) * used).flatten())
    assert_close(anchored("updated"), updated.reshape(12, 4)[1::2].flatten())
    assert_close(anchored("slope"), 2 * y)
    names = set(executor.getTensorNames())
    assert {"input", "input/1", "w", "Gradient___w", "UpdatedVar___w", "argmax:0"} < names
    assert not names & {"Gradient___argmax:0", "Gradient___input", "UpdatedVar___mul:0"}
    with pytest.raises(AssertionError, match="'w'"):
        anchored("w")
    with pytest.raises(poptorch.Error, match="holds 4294967296, which does not fit int32"):
        executor(x.reshape(-1, 2).double(), counts * 2**32)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1))

    def forward(self, x):
        self.total += x
        x.neg_()
        return self.total.clone(), x.long()[0] * 2**28


@pytest.mark.parametrize(
    ("kind", "slices"), [(CommGroupType.Consecutive, [0, 0, 1, 1]), (CommGroupType.Orthogonal, [0, 1, 0, 1])]
)
def test_replicas_read_their_groups_slice_and_keep_their_own_buffers(kind, slices):
    opts, module = options(2, 1, 4).inputReplicaGrouping(2, kind).broadcastBuffers(False), Counting()
    executor, x = poptorch.inferenceModel(module, opts), torch.tensor([1.0, 2, 3, 5])
    seen = x.reshape(2, 2)[:, slices]
    assert_close(executor(x)[0], seen.cumsum(0).flatten())
    assert x.tolist() == [-1, -2, -3, -5]
    assert_close(executor(-x)[0], (seen.cumsum(0) + seen.sum(0)).flatten())
    executor.copyWeightsToHost()
    assert module.total.item() == 8
    with pytest.raises(poptorch.Error, match="does not fit int32") as caught:
        executor(x * 100)
    assert "test_batching.py" in caught.value.location


@pytest.mark.parametrize(
    ("opts", "message"),
    [
        (options(replicas=2), r"writes the buffer total.*broadcastBuffers\(False\)"),
        (options(2).outputMode(OutputMode.EveryN, 3), "3, must divide deviceIterations, 2"),
        (options(2).anchorTensor("g", "Gradient___total"), "no tensor 'Gradient___total'"),
        (options(2).updatableNamedBuffers(["sum"]), "'sum', which is not a buffer"),
    ],
)
def test_options_that_do_not_fit_the_model_are_errors(opts, message):
    with pytest.raises(poptorch.Error, match=message):
        poptorch.inferenceModel(Counting(), opts).compile(torch.ones(2))


def test_weights_differ_between_groups_of_replicas():
    class Grouped(nn.Module):
        def __init__(self):
            super().__init__()
            self.near, self.far, self.one = (nn.Parameter(torch.randn(groups, 3)) for groups in (2, 2, 1))

        def forward(self, x):
            return poptorch.identity_loss(x[0] * self.near * self.far * self.one, "sum")

    module, x = Grouped(), torch.randn(4, 3)
    near, far, one = (p.detach().clone().requires_grad_() for p in module.parameters())
    executor = poptorch.trainingModel(
        module, options(replicas=4), poptorch.optim.SGD(module.parameters(), lr=1)
    )
    executor.near.replicaGrouping(CommGroupType.Consecutive, 2, VariableRetrievalMode.OnePerGroup)
    executor.far.replicaGrouping(CommGroupType.Orthogonal, 2, VariableRetrievalMode.AllReplicas)
    executor.one.replicaGrouping(CommGroupType.All, 0, VariableRetrievalMode.OnePerGroup)

    for _ in range(2):
        losses = (x * near[[0, 0, 1, 1]] * far[[0, 1, 0, 1]] * one).sum(1)
        assert_close(executor(x), losses)
        gradients = torch.autograd.grad(losses.mean(), (near, far, one))
        near, far, one = (w - g for w, g in zip((near, far, one), gradients, strict=True))
        assert_close(list(module.parameters()), [near, far[[0, 1, 0, 1]], one])
        executor.detachFromDevice()


def test_a_call_may_have_scalars_empty_tensors_or_no_results():
    class Odd(nn.Module):
        def forward(self, x, empty, silent=False):
            return None if silent else (x + 1, empty * 2)

    x, empty = torch.tensor(2.0), torch.zeros(0, 3)
    assert_close(poptorch.inferenceModel(Odd(), options())(x, empty), (x + 1, empty))
    assert poptorch.inferenceModel(Odd(), options())(x, empty, silent=True) is None
