"""Anchors, step IO, callbacks, synthetic data and random numbers."""

import numpy as np
import pytest
import torch

import popart
from popart import AnchorReturnType, SyntheticDataMode
from popxl.backends.cpu.executable import EngineExecutable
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

RUNTIME = popart.popart_runtime_error


@pytest.mark.parametrize(
    ("batches", "factor", "replicas", "options"),
    [(1, 1, 1, {}), (4, 1, 1, {}), (2, 3, 2, {}), (4, 3, 2, PIPELINED), (4, 1, 1, PIPELINED)],
)
def test_every_anchor_type(batches, factor, replicas, options):
    builder, period = popart.Builder(), min(batches, 2)
    x = builder.addInputTensor("FLOAT", [1, 2], "x")
    with builder.virtualGraph(0):
        square = builder.aiOnnx.mul([x, x])
    with builder.virtualGraph(1):
        loss = builder.aiGraphcore.identityloss([square], popart.ReductionType.Sum)
    arts = {
        x: AnchorReturnType("ALL"),
        square: AnchorReturnType("EveryN", period),
        loss: AnchorReturnType("final"),
        "Gradient___x": AnchorReturnType("Sum"),
    }
    options = {**options, **replicated(replicas), **(accumulating(factor) if factor > 1 else {})}
    session = ready(builder, arts, batches, replicas * (1 + ("enablePipelining" in options)), loss, **options)

    def shaped(array, *leading):
        return array.reshape([size for size in (*leading, replicas) if size > 1] + [1, 2])

    for seed in range(2):
        data = normal(batches * factor, replicas, 1, 2, seed=seed)
        expected = {
            x: shaped(data, batches, factor),
            square: shaped(data[period - 1 :: period] ** 2, batches // period, factor),
            loss: (data[-1] ** 2).sum((1, 2)).squeeze(),
            "Gradient___x": shaped(2 * data.sum(0)),
        }
        assert_close(run(session, {x: data.ravel()}), expected)


def test_the_gradient_of_every_tensor():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [3], "x")
    same = builder.aiOnnx.identity([x])
    gate = builder.aiOnnx.sigmoid([same])
    swish = builder.aiOnnx.mul([same, gate])
    total = builder.aiOnnx.sum([swish, x, builder.aiGraphcore.detach([swish])])
    loss = builder.aiGraphcore.identityloss([total], popart.ReductionType.Sum)
    names = [popart.reservedGradientPrefix() + name for name in (x, same, gate, total, loss)]
    session = ready(builder, names, loss=loss, optimizer=popart.ConstSGD(1, loss_scaling=2))
    data = normal(3)
    s = 1 / (1 + np.exp(-data))
    slope = s + data * s * (1 - s)
    assert_close(
        run(session, {x: data}),
        dict(zip(names, [2 * slope + 2, 2 * slope, 2 * data, [2] * 3, 2], strict=True)),
    )
    assert session.getInfo(names[0]) == session.getInfo(swish) == popart.TensorInfo("FLOAT", [3])


def test_data_flow():
    flow = popart.DataFlow(4, {"a": AnchorReturnType("EveryN", 2), "b": AnchorReturnType("FINAL")})
    assert (flow.batchesPerStep(), flow.anchors(), flow.nAnchors()) == (4, ["a", "b"], 2)
    assert (flow.isAnchored("a"), flow.isAnchored("c"), flow.art("a").rp()) == (True, False, 2)
    assert flow.art("b").id() is popart.AnchorReturnTypeId.Final
    assert popart.DataFlow(1, ["a"]).art("a").id() is popart.AnchorReturnTypeId.All
    named = popart.DataFlow(1, anchorIds=["a"], anchorReturnType=AnchorReturnType("Sum"))
    assert named.art("a") == AnchorReturnType("SUM")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: AnchorReturnType("Last"), "not 'Last'"),
        (lambda: AnchorReturnType("EveryN"), "needs a return period"),
        (lambda: AnchorReturnType("All", 2), "only EveryN takes"),
        (lambda: AnchorReturnType("EveryN", 0), "above 0"),
        (lambda: AnchorReturnType("All").rp(), "only EveryN has"),
        (lambda: popart.DataFlow(4, ["a"], AnchorReturnType("EveryN", 3)), "must divide"),
        (lambda: popart.DataFlow(0, ["a"]), "above 0"),
        (lambda: popart.DataFlow(1, ["a"]).art("b"), "not an anchor"),
    ],
)
def test_bad_data_flows(make, message):
    with refused(message):
        make()


def adder(dtype="FLOAT", **settings):
    """x + y, where all replicas share y."""
    builder = popart.Builder()
    x = builder.addInputTensor(dtype, [2], "x")
    y = builder.addInputTensor(dtype, [2], popart.InputSettings(popart.ReplicatedStreamMode.Broadcast), "y")
    return ready(builder, [builder.aiOnnx.add([x, y])], **settings)


def test_arrays_may_have_any_shape_and_layout():
    session, x, y = adder(batches=3, ipus=2, **replicated(2)), normal(3, 2, 2), normal(3, 2)
    out = np.zeros((2, 2, 3), np.float32).T
    session.run(
        popart.PyStepIO({"x": np.asfortranarray(x.reshape(2, 6)), "y": torch.tensor(y)}, {"Add:0": out})
    )
    assert_close(out, x + y[:, None])


def test_bad_steps_are_refused():
    session, x = adder(batches=2), normal(2, 2)
    frozen = np.broadcast_to(x, x.shape)
    for inputs, outputs, message in [
        ({"x": x}, {"Add:0": x}, "no array for the input 'y'"),
        ({"x": x, "y": x, "z": x}, {"Add:0": x}, "an array for 'z'"),
        ({"x": x, "y": x[0]}, {"Add:0": x}, "'y' needs 4 elements"),
        ({"x": x, "y": x.astype(float)}, {"Add:0": x}, "is float32, but its array is float64"),
        ({"x": x, "y": x}, {}, "no array for the anchor"),
        ({"x": x, "y": x}, {"Add:0": x[0]}, "'Add:0' needs 4 elements"),
        ({"x": x, "y": x}, {"Add:0": x.astype(int)}, "its array is int64"),
        ({"x": x, "y": x}, {"Add:0": frozen}, "writable"),
    ]:
        with refused(message, RUNTIME):
            session.run(popart.PyStepIO(inputs, outputs))
    out = np.zeros(5, np.float32)
    step = popart.PyStepIO({"x": np.vstack([x, x + 1]), "y": x[0]}, {"Add:0": out})
    step.enableRuntimeAsserts(False)
    session.run(step)
    assert_close(out, [*(x + x[0]).ravel(), 0])


def test_64_bit_integers_are_narrowed():
    session, small = adder("INT64"), np.array([1, 2], np.int32)
    assert session.getInfo("x").data_type() == "INT32"
    with pytest.warns(RuntimeWarning, match="narrowed"):
        assert run(session, {"x": np.array([3, 4]), "y": small})["Add:0"].tolist() == [4, 6]
    with refused("cannot hold 1099511627776", RUNTIME):
        run(session, {"x": np.array([3, 2**40]), "y": small})
    wide = adder("INT64", enableSupportedDataTypeCasting=False)
    assert run(wide, dict.fromkeys("xy", np.array([3, 2**40])))["Add:0"].tolist() == [6, 2**41]


def test_callbacks_run_at_each_transfer_so_an_output_can_feed_the_next_input():
    session = adder(batches=3, ipus=2, **replicated(2))
    queue, calls, out = [np.float32([1, 2]), np.float32([10, 20])], [], np.zeros(2, np.float32)

    def give(name, prefetch):
        calls.append(name)
        return queue[0] if name == "x" else np.float32([100, 200])

    def taken(name):
        if name == "x":
            queue.pop(0)

    session.run(popart.PyStepIOCallback(give, taken, lambda name: out, lambda name: queue.append(out.copy())))
    assert np.array(queue).tolist() == [[301, 602], [310, 620]]
    assert (calls.count("x"), calls.count("y")) == (6, 3)
    with refused("returned None for 'x'", RUNTIME):
        session.run(popart.PyStepIOCallback(lambda *_: None, print, print, print))
    with pytest.raises(ZeroDivisionError):
        session.run(popart.PyStepIOCallback(lambda *_: 1 / 0, print, print, print))
    assert_close(run(session, {"x": normal(3, 2, 2), "y": 0 * normal(3, 2)})["Add:0"], normal(3, 2, 2))


def run_by_callbacks(session, data):
    rows, anchors = {name: iter(array) for name, array in data.items()}, session.initAnchorArrays()
    session.run(popart.PyStepIOCallback(lambda name, _: next(rows[name]), str, anchors.get, str))
    return anchors


def test_training_can_alternate_between_arrays_and_callbacks():
    model = Classifier((0, 1))
    anchors = {model.loss: AnchorReturnType("Final")}
    plain, mixed = (
        model.training(popart.Adam(), anchors, ipus=2, **PIPELINED, **accumulating(3)) for _ in range(2)
    )
    for step, way in enumerate([run, run_by_callbacks] * 2):
        data = model.data(3, seed=step)
        assert_close(way(mixed, data), run(plain, data), 0)
    assert_close(read(mixed, model.weights), read(plain, model.weights), 0)


def fail_at_the_anchor(session, data):
    rows = {name: iter(array) for name, array in data.items()}
    with pytest.raises(ZeroDivisionError):
        session.run(popart.PyStepIOCallback(lambda name, _: next(rows[name]), str, lambda _: 1 / 0, str))


def final_loss_session(model):
    return model.training(popart.Adam(), {model.loss: AnchorReturnType("Final")}, batches=3)


def test_a_callback_that_raises_leaves_the_weights_of_the_last_step():
    model = Classifier()
    plain, harmed = final_loss_session(model), final_loss_session(model)
    for step in range(2):
        data = model.data(3, seed=step)
        assert_close(run(harmed, data), run(plain, data), 0)
        fail_at_the_anchor(harmed, data)
    assert_close(read(harmed, model.weights), read(plain, model.weights), 0)


@pytest.mark.parametrize("accepts", [False, True])
def test_half_an_update_is_refused_until_a_way_out_is_taken(accepts, monkeypatch, tmp_path):
    monkeypatch.setattr(EngineExecutable, "recover", lambda self: None)  # as on a device that cannot undo
    model = Classifier()
    session, data = final_loss_session(model), model.data(3)
    first = run_by_callbacks(session, data)
    fail_at_the_anchor(session, data)
    for action in (
        session.weightsToHost,
        lambda: session.modelToHost(tmp_path / "m"),
        lambda: run(session, data),
    ):
        with refused("ZeroDivisionError.*weightsFromHost.*acceptPartial", RUNTIME):
            action()
    session.weightsToHost(acceptPartial=True) if accepts else session.weightsFromHost()
    assert (run(session, data)[model.loss] == first[model.loss]) != accepts


@pytest.mark.parametrize(
    ("mode", "variance"),
    [
        (SyntheticDataMode.Zeros, 0),
        (SyntheticDataMode.RandomNormal, 1),
        (SyntheticDataMode.RandomUniform, 1 / 3),
    ],
)
def test_synthetic_data_is_made_on_the_device(mode, variance, capfd):
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [20000])
    shown = builder.aiGraphcore.printtensor(
        [builder.aiGraphcore.identityloss([builder.aiOnnx.mul([x, x])])], title="v"
    )
    anchors = {shown: np.full(2, 7, np.float32)}
    ready(builder, [shown], 2, syntheticDataMode=mode).run(popart.PyStepIO({}, anchors))
    printed = [float(word) for word in capfd.readouterr().err.replace("v:", "").split()]
    assert_close(printed, [variance] * 2, 0.05)
    assert anchors[shown].tolist() == [7, 7]


def test_synthetic_data_keeps_the_work_but_not_the_transfers():
    model, synthetic = Classifier((0, 1)), {"syntheticDataMode": SyntheticDataMode.RandomNormal}
    real, made_up = (
        ready(model.builder, [model.loss], 2, 2, **PIPELINED, **o).profile() for o in ({}, synthetic)
    )
    assert [ipu.flops for ipu in made_up.ipus] == [ipu.flops for ipu in real.ipus]
    assert [bool(sum(ipu.host_cycles for ipu in profile.ipus)) for profile in (real, made_up)] == [
        True,
        False,
    ]
    session = model.training(**synthetic)
    run(session, {})
    assert_close(read(session, model.weights), model.weights, 0)


def test_dropout_follows_the_seed_and_its_gradient_follows_the_mask():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [200], "x")
    with builder.virtualGraph(0):
        (first,) = builder.aiOnnx.dropout([x], 1, 0.5)
    with builder.virtualGraph(1):
        (second,) = builder.aiOnnx.dropout([first], 1, 0.5)
        loss = builder.aiGraphcore.identityloss([second], popart.ReductionType.Sum)
    data, settings = {x: np.ones((3, 2, 200), np.float32)}, {**accumulating(3), **replicated(2)}
    sharded, pipelined = (
        ready(builder, [second, "Gradient___x"], 1, 4, loss, **settings, **o) for o in (MANUAL, PIPELINED)
    )
    assert (run(sharded, data)[second] != run(pipelined, data)[second]).any()
    masks = []
    for session in (sharded, pipelined):
        session.setRandomSeed(2**64 - 1)
        steps = [run(session, data) for _ in range(2)]
        assert_close(steps[1]["Gradient___x"], steps[1][second], 0)
        masks.append(np.reshape([step[second] for step in steps], (12, 200)))
    assert_close(*masks, 0)
    assert len(np.unique(masks[0], axis=0)) == 12
    assert 0.2 < (masks[0] == 4).mean() < 0.3
    with refused("must lie in", ValueError):
        sharded.setRandomSeed(2**64)
    with refused("call prepareDevice before setRandomSeed", RUNTIME):
        new_session(builder, [second], loss=loss).setRandomSeed(1)
    inference = ready(builder, [second])
    with pytest.warns(RuntimeWarning, match="nothing in the session is random"):
        inference.setRandomSeed(1)
    assert run(inference, {x: data[x][0, 0]})[second].all()
