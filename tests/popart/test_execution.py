"""Accumulation, replicas, virtual graphs and pipelines."""

import itertools

import numpy as np
import pytest
import torch

import popart
from tests.importers.onnx.running import normal
from tests.popart.models import (
    MANUAL,
    PIPELINED,
    Classifier,
    accumulating,
    assert_close,
    new_session,
    read,
    ready,
    refused,
    replicated,
    run,
)

AUTO = {"virtualGraphMode": popart.VirtualGraphMode.Auto}
MEAN = {"accumulationAndReplicationReductionType": popart.ReductionType.Mean}
RUNNING = {"meanAccumulationAndReplicationReductionStrategy": popart.MeanReductionStrategy.Running}


def recomputing(name):
    return {"autoRecomputation": popart.RecomputationType[name]}


def sgd(lr):
    return popart.SGD(
        {"defaultLearningRate": (lr, False), "defaultMomentum": (0.9, True), "lossScaling": (1 / lr, False)}
    )


SCHEMES = {
    "pipeline of 2, accumulation, 2 replicas": (
        (0, 1),
        4,
        {**PIPELINED, **accumulating(4), **replicated(2), **MEAN},
    ),
    "one IPU": ((0, 0), 1, {}),
    "summed": ((0, 0), 3, {**accumulating(2), **replicated(3)}),
    "running mean": ((0, 0), 2, {**accumulating(2), **replicated(2), **MEAN, **RUNNING}),
    "sharded there and back": ((1, 0, 1), 2, MANUAL),
    "pipeline that returns to its first IPU": ((0, 1, 0), 2, {**PIPELINED, **accumulating(5), **MEAN}),
    "recomputing pipeline": (
        (0, 1, 2),
        3,
        {**PIPELINED, **accumulating(6), **MEAN, **recomputing("Pipeline")},
    ),
    "recomputing": ((0, 0, 0), 1, recomputing("Standard")),
    "automatic": ((0, 0, 0), 4, {**AUTO, **replicated(2)}),
    "automatic pipeline": ((0, 0, 0), 2, {**AUTO, "enablePipelining": True, **accumulating(3)}),
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_training_follows_pytorch_step_for_step_across_a_change_of_learning_rate(scheme):
    layers, ipus, options = SCHEMES[scheme]
    model = Classifier(layers)
    leading = (2, options.get("accumulationFactor", 1), options.get("replicatedGraphCount", 1))
    session = model.training(sgd(0.1), batches=2, ipus=ipus, **options)
    parameters = model.parameters()
    reference = torch.optim.SGD(parameters.values(), lr=0.1, momentum=0.9)
    for step, lr in enumerate([0.1, 0.1, 0.02, 0.02]):
        session.updateOptimizerFromHost(sgd(lr))
        reference.param_groups[0]["lr"] = lr
        data, expected = model.data(*leading, seed=step), np.empty(leading)
        for batch in range(2):
            reference.zero_grad()
            for index in np.ndindex(leading[1:]):
                loss = model.torch_loss(parameters, data["x"][batch][index], data["labels"][batch][index])
                (loss / (expected[batch].size if MEAN.keys() <= options.keys() else 1)).backward()
                expected[batch][index] = loss.item()
            reference.step()
        assert_close(run(session, data)[model.loss], expected.squeeze())
        assert_close(
            read(session, model.weights), {name: p.detach().numpy() for name, p in parameters.items()}
        )
    busy = [ipu.index for ipu in session.profile().ipus if ipu.flops]
    assert busy == list(range(ipus // leading[2]))


def overlap(profile):
    """The cycles in which IPUs 0 and 1 both compute."""
    first, second = ([s for s in profile.timeline if s.ipu == ipu and s.kind == "compute"] for ipu in (0, 1))
    pairs = itertools.product(first, second)
    return sum(max(0, min(a.start + a.cycles, b.start + b.cycles) - max(a.start, b.start)) for a, b in pairs)


@pytest.mark.parametrize("training", [True, False])
def test_the_stages_of_a_pipeline_overlap(training):
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [1024, 4])
    for layer in range(5):
        w = builder.addInitializedInputTensor(np.zeros((builder.getTensorShape(x)[1], 1024), np.float32))
        with builder.virtualGraph(layer // 3):
            x = builder.aiOnnx.matmul([x, w])
    with builder.virtualGraph(1):
        loss = builder.aiGraphcore.identityloss([x])
    settings = {"loss": loss, **accumulating(12)} if training else {"batches": 12}
    sharded, pipelined = (
        new_session(builder, [loss], ipus=2, **settings, **o).profile() for o in (MANUAL, PIPELINED)
    )
    assert overlap(pipelined) > 20 * overlap(sharded)
    assert pipelined.cycles < 0.85 * sharded.cycles
    assert not [finding for finding in pipelined.findings if finding.severity == "warning"]


@pytest.mark.parametrize("options", [MANUAL, PIPELINED, {**AUTO, "enablePipelining": True}])
@pytest.mark.parametrize("constant", [True, False])
def test_inference_over_three_ipus(options, constant):
    model = Classifier((0, 1, 2))
    session = ready(model.builder, [model.probs], 3, 6, constantWeights=constant, **options, **replicated(2))
    x = model.data(3, 2)["x"]
    assert_close(run(session, {"x": x})[model.probs], model.forward(x))


def tied_model():
    """One weight is used on all three IPUs, and the first layer's result skips to the last."""
    builder = popart.Builder()
    x, w = builder.addInputTensor("FLOAT", [2, 4], "x"), builder.addInitializedInputTensor(normal(4, 4), "w")
    layers = [x]
    for ipu in range(3):
        with builder.virtualGraph(ipu):
            layers.append(
                builder.aiOnnx.tanh([builder.aiOnnx.matmul([layers[-1], builder.aiOnnx.transpose([w])])])
            )
    with builder.virtualGraph(2):
        return builder, builder.aiGraphcore.l1loss([builder.aiOnnx.mul([layers[1], layers[3]])], 0.5)


@pytest.mark.parametrize("options", [MANUAL, PIPELINED])
def test_a_tied_weight_and_a_skip_connection(options):
    builder, loss = tied_model()
    session = ready(builder, [], 2, 3, loss, popart.ConstSGD(0.1), **options, **accumulating(5))
    x, w = normal(2, 5, 2, 4), torch.tensor(normal(4, 4), requires_grad=True)
    run(session, {"x": x})
    for batch in torch.tensor(x):
        first = torch.tanh(batch @ w.T)
        total = (0.5 * (first * torch.tanh(torch.tanh(first @ w.T) @ w.T)).abs()).mean((1, 2)).sum()
        w = w - 0.1 * torch.autograd.grad(total, w)[0]
    assert_close(read(session, {"w": normal(4, 4)})["w"], w.detach().numpy())


@pytest.mark.parametrize("clipping", [[], [popart.ClipNormSettings.clipAllWeights(1.0)]])
def test_a_pipeline_without_accumulation_has_no_stale_weights(clipping):
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [], "x")
    for stage, name in enumerate("abc"):
        with builder.virtualGraph(stage % 2), builder.pipelineStage(stage):
            x = builder.aiOnnx.mul([x, builder.addInitializedInputTensor(np.float32(stage + 1), name)])
    session, data = ready(builder, [x], 6, 2, x, popart.SGD({}, clipping), **PIPELINED), normal(6)
    found = run(session, {"x": data})[x]
    weights, losses = np.float64([1, 2, 3]), []
    for item in data:
        losses.append(item * weights.prod())
        gradients = losses[-1] / weights
        weights -= 0.1 * gradients / (max(np.linalg.norm(gradients), 1) if clipping else 1)
    assert_close(found, np.array(losses))
    trained = read(session, dict.fromkeys("abc", np.zeros((), np.float32)))
    assert_close(trained, dict(zip("abc", weights, strict=True)))


@pytest.mark.parametrize("mode", ["Standard", "Pipeline", "by hand"])
def test_recomputation_saves_memory(mode):
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [2048, 1024])
    w, results = builder.addInitializedInputTensor(np.ones(1024, np.float32)), []
    for layer in range(24):
        with builder.virtualGraph(layer // 12):
            x = builder.aiOnnx.tanh([builder.aiOnnx.add([x, w]) if layer == 0 else x])
            results.append(x)
    with builder.virtualGraph(1):
        loss = builder.aiGraphcore.identityloss([x])

    def peak(**options):
        options |= {**PIPELINED, **accumulating(4)} if mode != "Standard" else {}
        session = new_session(builder, [loss], ipus=1 + (mode != "Standard"), loss=loss, **options)
        return session.profile().ipus[0].peak_bytes

    whole = peak()
    if mode == "by hand":
        builder.recomputeOutputInBackwardPass(results[1:11])
    assert peak(**recomputing("NoRecompute" if mode == "by hand" else mode)) < 0.7 * whole


def chain(*marks, shared_input=False):
    """A node for each (IPU, stage), either of which may be None."""
    builder = popart.Builder()
    x = first = builder.addInputTensor("FLOAT", [], "x")
    for ipu, stage in marks:
        x = builder.aiOnnx.add([x, first if shared_input else x])
        if ipu is not None:
            builder.virtualGraph(x, ipu)
        if stage is not None:
            builder.pipelineStage(x, stage)
    return builder, [x]


TWO = ((0, None), (1, None))


@pytest.mark.parametrize(
    ("marks", "settings", "message"),
    [
        ([(0, None), (None, None)], {"ipus": 2, **MANUAL}, "'Add:0/1' has no virtual graph"),
        (
            TWO,
            {"ipus": 2, **MANUAL, **replicated(2)},
            "virtual graph 1, but the number of IPUs for each replica is 1",
        ),
        (TWO, {"enablePipelining": True}, "needs virtual graphs"),
        ([(0, 0), (0, 1)], {"ipus": 2, "batches": 4, **PIPELINED}, "at least 2 IPUs"),
        ([(0, 0), (1, 2)], {"ipus": 2, "batches": 4, **PIPELINED}, r"without gaps, but are \[0, 2\]"),
        ([(0, 0), (1, 0)], {"ipus": 2, "batches": 4, **PIPELINED}, "stage 0 must be on one IPU"),
        ([(0, 0), (1, 1), (1, None)], {"ipus": 2, "batches": 4, **PIPELINED}, "has no pipeline stage"),
        ([(1, 1), (0, 0)], {"ipus": 2, "batches": 4, **PIPELINED}, "from the later stage 1"),
        (TWO, {"ipus": 2, **PIPELINED}, "batchesPerStep, must be at least 2, not 1"),
        (TWO, {"ipus": 2, "batches": 2, "loss": "Add:0/1", **PIPELINED}, "at least 3, not 2"),
        (
            TWO,
            {"ipus": 2, "batches": 9, "loss": "Add:0/1", **PIPELINED, **accumulating(2)},
            "accumulationFactor, must be at least 3",
        ),
        (TWO, accumulating(2), "training only"),
        (TWO, {"loss": "Add:0", "accumulationFactor": 2}, "needs enableGradientAccumulation"),
        (TWO, {"loss": "Add:0", **accumulating(0)}, "at least 1"),
        (TWO, {"ipus": 4, **replicated(3)}, "must divide"),
        (TWO, {"ipus": 4, **replicated(2)}, "without virtual graphs only 2"),
    ],
)
def test_options_that_cannot_work_are_refused(marks, settings, message):
    with refused(message):
        new_session(*chain(*marks), **settings)


def test_a_pipeline_passes_an_input_on_to_later_stages():
    builder, anchors = chain(*TWO, shared_input=True)
    pipeline = ready(builder, anchors, 3, 2, **PIPELINED)
    assert run(pipeline, {"x": np.float32([1, 2, 5])})[anchors[0]].tolist() == [3, 6, 15]
    assert run(ready(builder, anchors, 1, 2, **MANUAL), {"x": np.float32(2)})[anchors[0]] == 6


@pytest.mark.parametrize("settings", [{"replicatedGraphCount": 4}, {"ipus": 2, **MANUAL}])
def test_marks_and_counts_are_ignored_without_their_switches(settings):
    builder, anchors = chain((1, 7), (0, 3))
    assert run(ready(builder, anchors, **settings), {"x": np.float32(2)})[anchors[0]].tolist() == 8


def test_a_cpu_device_holds_any_number_of_ipus():
    builder, anchors = chain(*TWO)
    device = {"deviceInfo": popart.DeviceManager().createCpuDevice()}
    session = ready(builder, anchors, 2, arguments=device, **PIPELINED, **replicated(2))
    assert_close(run(session, {"x": normal(2, 2)})[anchors[0]], 4 * normal(2, 2))


@pytest.mark.parametrize("settings", [{}, {"ipus": 2, **AUTO}])
def test_prepare_device_refuses_a_model_that_does_not_fit(settings):
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [2**15, 2**14], "huge")
    session = new_session(builder, [builder.aiOnnx.softmax([builder.aiOnnx.relu([x])])], **settings)
    with refused("(?s)out of memory.*createCpuDevice", popart.OutOfMemoryException) as caught:
        session.prepareDevice()
    assert "out of memory" in caught.value.getSummaryReport()
    assert caught.value.getProfilePath() == ""
    assert not session.profile().fits


@pytest.mark.parametrize("options", [MANUAL, PIPELINED])
def test_running_statistics_that_two_stages_share_see_every_micro_batch_in_turn(options):
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [4, 2], "x")
    parameters = [builder.addInitializedInputTensor(np.ones(2, np.float32), name) for name in "abmv"]
    for ipu in range(2):
        with builder.virtualGraph(ipu):
            x = builder.aiOnnx.batchnormalization([x, *parameters], 5)[0]
            loss = builder.aiGraphcore.identityloss([x])
    session, mean = ready(builder, [], 1, 2, loss, **options, **accumulating(4)), np.ones(2, np.float32)
    run(session, {"x": normal(4, 4, 2)})
    found = read(session, {"m": mean})["m"]
    for batch in normal(4, 4, 2):
        mean = 0.9 * (0.9 * mean + 0.1 * batch.mean(0)) + 0.1  # the first norm's result has its bias as mean
    assert_close(found, mean)
