"""The options that act on values: seeds, rounding, partials, exceptions, groups of channels and synthetic data."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def options():
    return poptorch.Options().useIpuModel(True)


def test_random_numbers_and_rounding_follow_the_seed_and_the_random_state():
    def draw(x):
        return torch.rand(1, 4), x + 2**-12

    def executor(seed):
        opts = options().deviceIterations(2).replicationFactor(2).randomSeed(seed)
        opts.Precision.enableStochasticRounding(True)
        return poptorch.inferenceModel(Function(draw), opts)

    x, first, second = torch.ones(4, 512).half(), executor(1), executor(2)
    runs = [first(x), first(x)]
    state = first.rng_state
    first.detachFromDevice()
    runs.append(first(x))
    assert len(torch.cat([drawn for drawn, _ in runs]).unique()) == 3 * 4 * 4
    assert (runs[0][1] > 1).float().mean().item() == pytest.approx(0.25, abs=0.05)
    assert state[0] == 1
    assert not any(map(torch.equal, second(x), runs[0]))
    for resumed, expected in ((state, runs[2]), ([1, 0], runs[0])):
        second.rng_state = resumed
        assert_close(second(x), expected, rtol=0, atol=0)
    with pytest.raises(poptorch.Error, match="rng_state must be"):
        second.rng_state = [1.5]


def test_half_partials_overflow_where_float_ones_do_not():
    a, b = torch.full((1, 64), 256.0).half(), torch.full((64, 1), 256.0).half()
    b[32:] *= -1
    results, cycles = [], []
    for dtype in (torch.float, torch.half):
        opts = options()
        opts.Precision.setPartialsType(dtype)
        executor = poptorch.inferenceModel(Function(lambda a, b: a @ b), opts)
        results.append(executor(a, b))
        cycles.append(executor.profile().cycles)
    assert cycles[1] < cycles[0]
    assert results[0].item() == 0
    assert not results[1].isfinite()


def test_a_floating_point_exception_names_its_line_and_leaves_the_executor_usable():
    def invert(x):
        return 1 / x

    opts = options()
    opts.Precision.enableFloatingPointExceptions(True)
    executor = poptorch.inferenceModel(Function(invert), opts)
    with pytest.raises(poptorch.Error) as caught:
        executor(torch.zeros(2))
    assert caught.value.location == f"{__file__}:{invert.__code__.co_firstlineno + 1}"
    assert executor(torch.ones(2) * 2).tolist() == [0.5, 0.5]


def test_strided_groups_take_every_other_channel():
    opts, x, norm = options(), torch.randn(2, 4, 3), nn.GroupNorm(2, 4)
    opts._Popart.set("groupNormStridedChannelGrouping", True)
    assert_close(poptorch.inferenceModel(norm, opts)(x), norm(x[:, [0, 2, 1, 3]])[:, [0, 2, 1, 3]])


def test_synthetic_data_trains_without_transfers_and_returns_zeros():
    class Model(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y, poptorch.identity_loss(y, "sum")

    module, x = Model(2, 3), torch.full((8, 2), torch.nan)
    before = module.weight.detach().clone()
    executor = poptorch.trainingModel(module, options().deviceIterations(2).enableSyntheticData(True))
    assert_close(executor(x), (torch.zeros(4, 3), torch.tensor(0.0)))
    assert module.weight.isfinite().all()
    assert not torch.equal(module.weight, before)
    assert executor.profile().ipus[0].host_cycles == 0
