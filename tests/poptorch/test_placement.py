"""Strategies, recomputation and the memory settings move the estimate, and no value."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch
from poptorch import TensorLocationSettings
from tests.poptorch.models import Function

X = torch.randn(2 * 3 * 64, 32, generator=torch.Generator().manual_seed(0))


class TwoBlocks(nn.Module):
    def __init__(self, checkpoint=False, overlap=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(32, 256, bias=False), nn.Linear(256, 32, bias=False)
        self.checkpoint, self.overlap = checkpoint, overlap

    def forward(self, x):
        if self.overlap:
            x = poptorch.set_overlap_for_input(x, poptorch.OverlapMode.OverlapAccumulationLoop)
        with poptorch.Block("first", ipu_id=0):
            h = self.first(x).tanh().sin()
            h = (poptorch.recomputationCheckpoint(h) if self.checkpoint else h).exp().cos()
        with poptorch.Block("second", ipu_id=1):
            return poptorch.identity_loss(self.second(h).square(), "mean")


def options(strategy=None, accumulation=3):
    opts = poptorch.Options().useIpuModel(True).replicationFactor(2).outputMode(poptorch.OutputMode.All)
    opts.Training.gradientAccumulation(accumulation)
    return opts.setExecutionStrategy(strategy or poptorch.ShardedExecution())


def trained(opts, **marks):
    """The profile, once the weights are seen to be eager PyTorch's."""
    module = TwoBlocks(**marks)
    eager = copy.deepcopy(module)
    executor = poptorch.trainingModel(
        module, opts, poptorch.optim.SGD(module.parameters(), 0.01, momentum=0.9)
    )
    reference = torch.optim.SGD(eager.parameters(), 0.01, momentum=0.9)
    for _ in range(2):
        executor(X)
        reference.zero_grad()
        eager(X).backward()
        reference.step()
    assert_close(module.state_dict(), eager.state_dict())
    return executor.profile()


@pytest.fixture(scope="module")
def sharded():
    return trained(options())


def data_bytes(profile, kind="peak_bytes"):
    return getattr(profile.ipus[0], kind) - profile.ipus[0].code_bytes


def test_a_pipeline_is_faster_and_recomputes_unless_told_not_to(sharded):
    keeping = options(poptorch.PipelinedExecution())
    keeping._Popart.set("autoRecomputation", 0)
    kept, recomputed = trained(keeping), trained(options(poptorch.PipelinedExecution()))
    checkpointed = trained(options(poptorch.PipelinedExecution()), checkpoint=True)
    assert kept.cycles < sharded.cycles
    assert kept.ipus[0].flops == sharded.ipus[0].flops < recomputed.ipus[0].flops
    assert data_bytes(recomputed) < data_bytes(kept)
    assert data_bytes(checkpointed) != data_bytes(recomputed)


@pytest.mark.parametrize("kind", ["Weight", "Optimizer", "Accumulator", "Activation"])
def test_a_tensor_off_the_chip_is_fetched(kind, sharded):
    opts = options()
    getattr(opts.TensorLocations, f"set{kind}Location")(TensorLocationSettings().useOnChipStorage(False))
    profile = trained(opts)
    assert profile.ipus[0].remote_cycles > 0 == sharded.ipus[0].remote_cycles
    assert kind == "Activation" or data_bytes(profile) < data_bytes(sharded)  # those are all live at the peak


def test_sharded_optimiser_state_takes_half_on_two_replicas(sharded):
    opts = options()
    opts.TensorLocations.setOptimizerLocation(TensorLocationSettings().useReplicatedTensorSharding(True))
    saved = data_bytes(sharded, "always_live_bytes") - data_bytes(trained(opts), "always_live_bytes")
    assert saved == pytest.approx(32 * 256 * 4 / 2, rel=0.1)


def test_phases_start_off_the_chip_and_the_estimate_says_how_they_run():
    strategy = poptorch.SerialPhasedExecution("first", "second")
    profile = trained(options(strategy))
    assert all(ipu.remote_cycles for ipu in profile.ipus)
    assert "estimated as sharded" in " ".join(profile.summary().split())


def test_overlapped_inputs_come_through_the_io_tiles(sharded):
    opts = options()
    opts.TensorLocations.numIOTiles(32)
    profile = trained(opts, overlap=True)
    assert (profile.io_tiles, sharded.io_tiles) == (32, 0)
    assert profile.ipus[0].io_cycles > 0
    assert profile.ipus[0].host_cycles < sharded.ipus[0].host_cycles


def test_an_offline_target_is_estimated_by_its_memory_proportion_without_weights():
    with torch.device("meta"):
        module = nn.Linear(2048, 2048, bias=False)
    profiles = []
    for proportion in (0.01, 0.6):
        opts = poptorch.Options().useOfflineIpuTarget(21).setAvailableMemoryProportion({"IPU0": proportion})
        executor = poptorch.inferenceModel(module, opts)
        executor.compile(torch.empty(2048, 2048))
        profiles.append(executor.profile())
    assert profiles[0].ipus[0].peak_bytes < profiles[1].ipus[0].peak_bytes
    assert profiles[0].cycles > profiles[1].cycles
    assert (profiles[1].chip.name.lower(), executor.profile("bow").chip.name.lower()) == ("c600", "bow")
    assert executor.ir.main_graph.ops


def test_a_model_that_cannot_fit_is_an_error():
    with torch.device("meta"):
        module = nn.Linear(2**15, 2**15, bias=False)
    with pytest.raises(poptorch.Error, match="popxl profile") as caught:
        poptorch.inferenceModel(module, poptorch.Options().useOfflineIpuTarget()).compile(
            torch.empty(1, 2**15)
        )
    assert caught.value.type == "OutOfMemoryError"


def with_io_tiles(opts):
    opts.TensorLocations.numIOTiles(32)
    return opts


@pytest.mark.parametrize(
    ("opts", "message"),
    [
        (options(poptorch.PipelinedExecution(), 2), "gradientAccumulation must be at least 3, not 2"),
        (options(poptorch.PipelinedExecution(), 1), "deviceIterations must be at least 2, not 1"),
        (
            options(poptorch.PipelinedExecution(["first", "second"])),
            "stage 0 of the pipeline must be on one IPU",
        ),
        (options(), "overlapped IO needs IO tiles"),
        (with_io_tiles(options(poptorch.PipelinedExecution())), "overlapped IO does not work with Pipelined"),
        (
            with_io_tiles(options()).outputMode(poptorch.OutputMode.Final),
            "overlapped IO needs OutputMode.All",
        ),
    ],
)
def test_a_strategy_that_cannot_run_is_an_error(opts, message):
    wrap = poptorch.trainingModel if opts.Training.gradient_accumulation > 1 else poptorch.inferenceModel
    with pytest.raises(poptorch.Error, match=message):
        wrap(TwoBlocks(overlap="overlapped" in message), opts).compile(X)


def test_a_view_of_an_overwritten_tensor_adds_no_stage():
    def forward(x):
        h = (x + 1).relu_()
        poptorch.Block.start(ipu_id=1)
        return x.sin().view(-1, 4, 8) + h.view(-1, 4, 8)

    executor = poptorch.inferenceModel(
        Function(forward), poptorch.Options().useIpuModel(True).deviceIterations(2)
    )
    assert_close(executor(X), forward(X))
